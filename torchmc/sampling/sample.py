"""Many chains, from the start to the verdict."""

import warnings

import torch
from tqdm.auto import tqdm

from torchmc import arguments, kernels
from torchmc.draws.draws import Draws
from torchmc.draws.tally import Tally
from torchmc.errors import SamplingWarning
from torchmc.kernels import Kernel
from torchmc.sampling.chains import Chains
from torchmc.sampling.collector import Collector
from torchmc.sampling.starts import check_start, dispersed
from torchmc.targets.autograd import Term
from torchmc.targets.problem import Problem
from torchmc.targets.target import Target

_METHODS = {
    "nuts": kernels.NUTS,
    "hmc": kernels.HMC,
    "mala": kernels.MALA,
    "random_walk": kernels.RandomWalk,
}
_PLANNING_INTERVAL = 25
_FORESIGHT = 8
"""Early transitions can cost far more than later ones, so they vouch for few of those."""


def sample(
    target: Problem,
    method: str | Kernel | None = None,
    *,
    chains: int = 4,
    draws: int = 1000,
    warmup: int = 1000,
    thin: int = 1,
    seed: int | None = None,
    spread: float = 1.0,
    compile: bool | None = None,
    progress: bool = True,
) -> Draws:
    """Sample a `Density` or a `Posterior`, with all the chains at once. Ctrl-C keeps the draws.

    Args:
        method: "nuts", "hmc", "mala", "random_walk", or a kernel from `torchmc.kernels`. By
            default NUTS, or a random walk if the target has no gradient.
        draws: the number kept from each chain, one for every `thin` transitions.
        warmup: transitions before those, in which the method tunes itself.
        seed: fixes the result. None draws one from torch's global generator.
        spread: scales how far the chains start from `init` or from the model's weights.
        compile: whether to compile the gradient. By default, if the job is large enough.

    Warns:
        SamplingWarning: if `summary()` finds fault with the run.
    """
    if not isinstance(target, Problem):
        raise TypeError(
            f"sample takes a torchmc.Density or a torchmc.Posterior, got {type(target).__name__}"
        )
    if method is not None and not isinstance(method, Kernel):
        method = _METHODS[arguments.choice("method", method, _METHODS)]()
    if compile not in (None, True, False):
        raise TypeError(f"compile must be True, False or None, got {compile!r}")
    chains = arguments.whole("chains", chains, at_least=1)
    draws = arguments.whole("draws", draws, at_least=1)
    warmup = arguments.whole("warmup", warmup, at_least=0)
    thin = arguments.whole("thin", thin, at_least=1)
    spread = arguments.real("spread", spread, at_least=0)
    seed = arguments.seed(seed)

    collector = Collector(target, chains, draws, thin)
    evaluator = Target(target, chains, compile)
    kernel = method or _default_method(evaluator)
    check_start(evaluator, target.start()[0], kernel.uses_gradient)
    position = dispersed(evaluator, chains, spread, seed, kernel.uses_gradient)
    running = Chains(kernel, evaluator, position, seed, warmup)
    try:
        with torch.inference_mode(kernel.exact):
            _run(running, collector, warmup + draws * thin, progress)
    except KeyboardInterrupt:
        if not collector.count:
            raise
        message = f"interrupted: returning the {collector.count} draws a chain made so far"
        warnings.warn(message, SamplingWarning, stacklevel=2)
        return collector.draws(running)
    except Exception as error:
        if collector.count:
            vars(error)["draws"] = collector.draws(running)
            error.add_note(f"The {collector.count} draws so far are in this error's `draws`.")
        raise
    result = collector.draws(running)
    try:
        faults = result.summary().faults
    except (Exception, KeyboardInterrupt) as error:  # A finished run is never lost.
        faults = [f"They could not be judged, as summary() raised {error!r}."]
    if faults:
        message = "these draws should not be trusted. " + " ".join(faults)
        warnings.warn(message, SamplingWarning, stacklevel=2)
    return result


def _default_method(target: Target) -> Kernel:
    start = target.problem.start()[0]
    check_start(target, start, gradient=False)
    target.autograd(Term(0.0, 1.0, True), start[None], target.first_batch(), quietly=True)
    return kernels.NUTS() if target.autograd.found_gradient else kernels.RandomWalk()


def _run(chains: Chains, collector: Collector, total: int, progress: bool) -> None:
    warming = Tally()
    with tqdm(total=total, desc="Warm-up", unit="step", disable=not progress) as bar:
        while chains.steps < total:
            if chains.steps == chains.warmup_steps:
                bar.set_description_str("Sampling", refresh=False)
            stats = chains.advance()
            if chains.steps > chains.warmup_steps:
                collector.observe(chains, stats)
            elif progress:
                warming.observe(stats)
            if chains.steps % _PLANNING_INTERVAL == 0:
                ahead = min(total - chains.steps, _FORESIGHT * chains.steps)
                chains.target.expect(ahead / _PLANNING_INTERVAL)
            # Reading the figures waits for the device, so it is done only when they are shown.
            if (bar.update() or (progress and chains.steps == total)) and stats:
                tally = collector.tally if chains.steps > chains.warmup_steps else warming
                acceptance, divergences = tally.totals()
                bar.set_postfix_str(f"acceptance {acceptance:.2f}, {divergences} divergences")
