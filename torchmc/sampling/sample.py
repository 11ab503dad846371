"""Many chains, from the start to the verdict."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchmc import arguments
from torchmc.draws.draws import Draws
from torchmc.draws.tally import Tally
from torchmc.errors import SamplingWarning
from torchmc.kernels import Kernel
from torchmc.kernels.tempering import ParallelTempering
from torchmc.models.rbm import RBM
from torchmc.sampling.chains import Chains
from torchmc.sampling.collector import Collector
from torchmc.sampling.methods import kernel_for, problem_of
from torchmc.sampling.starts import check_start, dispersed
from torchmc.targets.field import MarkovField
from torchmc.targets.path import path_for
from torchmc.targets.problem import Problem
from torchmc.targets.target import Target
from torchmc.tensors import full_precision

_PLANNING_INTERVAL = 25
_FORESIGHT = 8
"""Early transitions can cost far more than later ones, so they vouch for few of those."""


def sample(
    target: Problem | RBM,
    method: str | Kernel | None = None,
    *,
    chains: int = 4,
    draws: int = 1000,
    warmup: int = 1000,
    thin: int = 1,
    rungs: int | None = None,
    reference: Any = None,
    store: Iterable[str] | None = None,
    seed: int | None = None,
    spread: float = 1.0,
    compile: bool | None = None,
    progress: bool = True,
) -> Draws:
    """Sample a `Density`, `Posterior`, `RBM` or `Ising`, in many chains. Ctrl-C keeps the draws.

    Args:
        method: "nuts", "hmc", "mala", "random_walk", "slice", "elliptical_slice", "gibbs",
            "swendsen_wang", or a kernel from `torchmc.kernels`. By default NUTS, or a random walk
            if the target has no gradient, with Gibbs for discrete variables and prior precisions.
        draws: the number kept from each chain, one for every `thin` transitions.
        warmup: transitions before those, in which the method tunes itself.
        rungs: turns on parallel tempering, with so many replicas of each chain. 16 often serves.
        reference: what the hottest replica samples: a distribution, or a dict of them by name. By
            default the prior, or a broad Gaussian about `init`. For an RBM, it is some data.
        store: the names to keep draws of, or glob patterns. By default, all.
        seed: fixes the result. None draws one from torch's global generator.
        spread: scales how far the chains start from `init` or from the model's weights.
        compile: whether to compile the gradient. By default, if the job is large enough.

    Warns:
        SamplingWarning: if `summary()` finds fault with the run.
    """
    problem = problem_of(target)
    if compile not in (None, True, False):
        raise TypeError(f"compile must be True, False or None, got {compile!r}")
    chains = arguments.whole("chains", chains, at_least=1)
    draws = arguments.whole("draws", draws, at_least=1)
    warmup = arguments.whole("warmup", warmup, at_least=0)
    thin = arguments.whole("thin", thin, at_least=1)
    spread = arguments.real("spread", spread, at_least=0)
    seed = arguments.seed(seed)
    if rungs is not None:
        rungs = arguments.whole("rungs", rungs, at_least=2)
    elif reference is not None:
        raise ValueError("reference is for parallel tempering: give rungs= too")
    if isinstance(problem, MarkovField) and (spread != 1 or compile):
        raise ValueError("an RBM or a lattice has its own starts and code: drop spread and compile")

    collector = Collector(problem, chains, draws, thin, store)
    evaluator = Target(problem, chains * (rungs or 1), compile)
    with full_precision(problem.space.device):
        path = path_for(evaluator, reference, seed) if rungs else None
        kernel = kernel_for(method, evaluator)
        position = _starts(evaluator, chains, spread, seed, kernel.uses_gradient)
        if rungs and path:
            kernel = ParallelTempering(kernel, path, rungs)
        running = Chains(kernel, evaluator, position, seed, warmup)
    try:
        with torch.inference_mode(kernel.exact), full_precision(problem.space.device):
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


def _starts(target: Target, chains: int, spread: float, seed: int, gradient: bool) -> Tensor:
    problem = target.problem
    if isinstance(problem, MarkovField):
        return problem.starts(chains, seed)
    check_start(target, problem.start()[0], gradient)
    return dispersed(target, chains, spread, seed, gradient)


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
                bar.set_postfix_str(tally.headline())
