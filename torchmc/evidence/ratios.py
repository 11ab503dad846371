"""One integral over another: from two evidences, or from draws of the second density."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc.diagnostics import weights
from torchmc.draws.given import exact_positions, require_enough
from torchmc.dynamics import metropolis
from torchmc.dynamics.randomness import Randomness
from torchmc.evidence.chain_means import chain_mean
from torchmc.evidence.results import Evidence, Ratio, reported
from torchmc.models.rbm import RBM
from torchmc.sampling.methods import problem_of
from torchmc.sampling.starts import check_start
from torchmc.targets.chunks import Chunked
from torchmc.targets.edges import extremes
from torchmc.targets.field import MarkovField
from torchmc.targets.posterior import Posterior
from torchmc.targets.problem import Problem
from torchmc.targets.space import Space
from torchmc.tensors import by_row, full_precision


def bayes_factor(first: Evidence, second: Evidence) -> Ratio:
    """How far the data favours the first model, from independent estimates on the same data."""
    if not isinstance(first, Evidence) or not isinstance(second, Evidence):
        raise TypeError("bayes_factor takes two results of estimate_evidence")
    problems = first.weighted.problem, second.weighted.problem
    if len(sizes := {p.data.size for p in problems if isinstance(p, Posterior)}) > 1:
        raise ValueError(f"the two models must be of the same data, but have {sizes} rows")
    pairs = ("first", first), ("second", second)
    ratio = Ratio(
        log_ratio=first.log_evidence - second.log_evidence,
        stderr=math.hypot(first.stderr, second.stderr),
        faults=[f"The {name} evidence: {fault}" for name, own in pairs for fault in own.faults],
        basis="the log Bayes factor of the first model over the second",
        scope=first.scope or second.scope,
    )
    return reported(ratio)


def normalizer_ratio(target: Problem | RBM, other: Problem | RBM, draws: Any) -> Ratio:
    """Z_target / Z_other, as the mean of target / other over `draws` of the latter.

    This is free-energy perturbation. Neither need be normalised, but `other` must have mass
    wherever `target` does. The error allows for the draws' autocorrelation.
    """
    above, below = problem_of(target), problem_of(other)
    if above.space.shapes != below.space.shapes:
        raise ValueError(
            f"the two must have the same variables, got {above.space.shapes} and "
            f"{below.space.shapes}. For different models, use bayes_factor."
        )
    for far in extremes(above.space):
        if not below.space.unconstrain(far).isfinite().all():
            raise ValueError(
                "the constraints of `other` exclude values that the target may take, so its draws "
                "cannot show all of the target's mass"
            )
    position = require_enough(exact_positions(draws, below.space))
    values = {n: v[0] for n, v in below.space.constrain_all(position.flatten(0, 1)[None]).items()}
    heights = _heights(below, position.flatten(0, 1))
    if not heights.isfinite().all():
        raise ValueError("the density of `other` is zero at some of the draws: are they its own?")
    logs = _heights(above, above.space.unconstrain_all(values)) - heights
    log_ratio, stderr, faults = chain_mean(logs.view(position.shape[:2]))
    if fault := weights.collapse(logs):
        faults.append(f"{fault} The two are too unlike: use estimate_evidence on each.")
    basis = f"perturbation, with {len(logs)} draws whose weights are worth "
    basis += f"{weights.weight_ess(logs):.0f}"
    return reported(Ratio(log_ratio=log_ratio, stderr=stderr, faults=faults, basis=basis))


def _heights(problem: Problem, position: Tensor) -> Tensor:
    """The log density of the constrained values."""
    inside, position = position.isfinite().all(-1), position.nan_to_num()
    target = Chunked(problem)
    with full_precision(position.device):
        heights = target.evaluate(position, gradient=False).log_density
        if not isinstance(problem, MarkovField):
            check_start(target.inner, problem.start()[0], gradient=False)
            target.audit(position[: target.width], False, False, Randomness(0, position.device))
    heights = metropolis.admissible(heights - _log_jacobians(problem.space, position))
    return heights.where(inside, -math.inf).cpu()


def _log_jacobians(space: Space, position: Tensor) -> Tensor | float:
    if not space.transforms:
        return 0.0
    return by_row(lambda row: torch.as_tensor(space.constrain(row)[1]), position)
