"""Many chains, from the start to the verdict."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchmc import arguments, ranks
from torchmc.draws.conclusion import concluded, summary_faults
from torchmc.draws.draws import Draws
from torchmc.draws.joined import joined
from torchmc.draws.tally import Tally
from torchmc.kernels import Kernel
from torchmc.kernels.composition import Composite
from torchmc.kernels.kernel import TunedKernel
from torchmc.kernels.tempering import ParallelTempering
from torchmc.models.rbm import RBM
from torchmc.sampling.chains import Chains
from torchmc.sampling.collector import Collector, draws_of
from torchmc.sampling.keepers import Journal, Reserve
from torchmc.sampling.likeness import Likeness
from torchmc.sampling.methods import is_network, kernel_for, problem_of
from torchmc.sampling.starts import check_start, dispersed, optimised
from torchmc.storage import manifest
from torchmc.storage.digests import digest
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
    warmup: int | None = None,
    thin: int = 1,
    rungs: int | None = None,
    reference: Any = None,
    store: Iterable[str] | None = None,
    path: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    spread: float = 1.0,
    compile: bool | None = None,
    distributed: bool = True,
    progress: bool = True,
) -> Draws:
    """Sample a `Density`, `Posterior`, `RBM` or `Ising`, in many chains. Ctrl-C keeps the draws.

    Args:
        method: "nuts", "hmc", "mams", "mclmc" (approximate), "mala", "random_walk", "slice",
            "elliptical_slice", "gibbs", "swendsen_wang", or a kernel from `torchmc.kernels`. By
            default MAMS for a network, a random walk if the target has no gradient, and else NUTS;
            with Gibbs for discrete variables and prior precisions.
        draws: the number kept from each chain, one for every `thin` transitions.
        warmup: transitions before those, in which the method tunes itself. By default 1000, or
            twenty epochs for a minibatch kernel that tunes its `lr`.
        rungs: turns on parallel tempering, with so many replicas of each chain. 16 often serves.
        reference: what the hottest replica samples: a distribution, or a dict of them by name. By
            default the prior, or a broad Gaussian about `init`. For an RBM, it is some data.
        store: the names to keep draws of, or glob patterns. By default, all.
        path: a folder to stream the draws to. A run that is there already is resumed, or made
            longer if `draws` is larger.
        seed: fixes the result. None takes a stored run's, or one from torch's global generator.
        spread: scales how far the chains start from `init` or from the model's weights. Unless it
            is 0, those of a network are then trained briefly, for a kernel on the full gradient.
        compile: whether to compile the gradient and the kernel. By default, where that repays.
        distributed: under `torch.distributed`, the ranks share out the chains, and each gets all
            the draws. False lets one rank work by itself.

    Warns:
        SamplingWarning: if `summary()` finds fault with the run.
    """
    problem = problem_of(target)
    if compile not in (None, True, False):
        raise TypeError(f"compile must be True, False or None, got {compile!r}")
    chains = arguments.whole("chains", chains, at_least=1)
    draws = arguments.whole("draws", draws, at_least=1)
    warmup = None if warmup is None else arguments.whole("warmup", warmup, at_least=0)
    thin = arguments.whole("thin", thin, at_least=1)
    spread = arguments.real("spread", spread, at_least=0)
    seed = seed if seed is None else arguments.seed(seed)
    root = None if path is None else manifest.folder_for(path)
    if rungs is not None:
        rungs = arguments.whole("rungs", rungs, at_least=2)
    elif reference is not None:
        raise ValueError("reference is for parallel tempering: give rungs= too")
    if isinstance(problem, MarkovField) and (spread != 1 or compile):
        raise ValueError("an RBM or a lattice has its own starts and code: drop spread and compile")

    settings: dict[str, Any] = {"chains": chains, "thin": thin}
    settings |= {"rungs": rungs, "spread": spread}
    team = ranks.meet(distributed)
    own = len(range(team.rank, chains, team.size))
    folder = root and manifest.folder_for(root, team.rank if team.size > 1 else None)
    with team.together(), full_precision(problem.space.device):
        seed = _agreed_seed(seed, folder, team)
        key, width = ranks.key_for(seed, team.rank), max(1, own)
        collector = Collector(problem, width, thin, store)
        settings |= {"seed": seed, "ranks": team.size, "store": digest(collector.names)}
        evaluator = Target(problem, width * (rungs or 1), compile)
        ladder = path_for(evaluator, reference, seed) if rungs else None
        kernel = kernel_for(method, evaluator)
        warmup = settings["warmup"] = kernel.usual_warmup(problem) if warmup is None else warmup
        position = _starts(evaluator, width, spread, key, kernel.uses_gradient)
        likeness = Likeness(evaluator, position, kernel, ladder, settings)
        likeness.require_shared(team, draws)
        if rungs and ladder:
            kernel = ParallelTempering(kernel, ladder, rungs)
        elif warmup and spread and is_network(problem) and _follows_full_gradients(kernel):
            position = optimised(evaluator, position, warmup)
        running = Chains(kernel, evaluator, position, key, warmup)
        keeper: Reserve | Journal = Reserve(running, collector, 0 if folder else draws)
        if folder and own:
            keeper = Journal(running, collector, draws, folder, likeness)

    def so_far() -> Draws | None:
        return draws_of(problem, kept) if (kept := keeper.store()) else None

    def run() -> Draws:
        total = (running.warmup_steps + draws * thin) * bool(own)
        with team.together(), full_precision(problem.space.device):
            with torch.inference_mode(kernel.exact):
                _run(running, collector, keeper, team, total, progress and not team.rank)
            kept = keeper.store()
        return draws_of(problem, joined([part for part in team.exchange(kept) if part]))

    with closing(keeper):
        return concluded(run, so_far, summary_faults)


def _agreed_seed(seed: int | None, folder: Path | None, team: ranks.Ranks) -> int:
    """The first rank's."""
    if seed is None and folder and (found := manifest.read(folder)):
        seed = found.identity.get("seed")
    known = [own for own in team.exchange(seed) if own is not None]
    return known[0] if known else team.exchange(arguments.seed(None))[0]


def _starts(target: Target, chains: int, spread: float, seed: int, gradient: bool) -> Tensor:
    problem = target.problem
    if isinstance(problem, MarkovField):
        return problem.starts(chains, seed)
    check_start(target, problem.start()[0], gradient)
    return dispersed(target, chains, spread, seed, gradient)


def _follows_full_gradients(kernel: Kernel) -> bool:
    if isinstance(kernel, Composite):
        return any(map(_follows_full_gradients, kernel.members))
    return isinstance(kernel, TunedKernel) and kernel.uses_gradient


def _run(
    chains: Chains,
    collector: Collector,
    keeper: Reserve | Journal,
    team: ranks.Ranks,
    total: int,
    progress: bool,
) -> None:
    warming, stage = Tally(), "Warm-up" if chains.steps < chains.warmup_steps else "Sampling"
    with tqdm(None, stage, total, unit="step", initial=chains.steps, disable=not progress) as bar:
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
            keeper.after_step()
            team.check_in()
            # Reading the figures waits for the device, so it is done only when they are shown.
            if (bar.update() or (progress and chains.steps == total)) and stats:
                tally = collector.tally if chains.steps > chains.warmup_steps else warming
                bar.set_postfix_str(tally.headline())
    keeper.finish()
