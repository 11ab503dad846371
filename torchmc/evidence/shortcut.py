"""Importance sampling from a fit to what annealing has found, where that is shown to be safe."""

import copy
import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from torchmc.evidence.fits import Mode, about, climbed, fit_to
from torchmc.evidence.importance import Importance
from torchmc.evidence.job import Job
from torchmc.evidence.mixture import Mixture
from torchmc.evidence.pilot import Pilot
from torchmc.evidence.population import Population
from torchmc.evidence.results import Evidence
from torchmc.targets.path import Geometric, Path
from torchmc.targets.view import View

_LEAST_EFFICIENCY = 0.05
_UNSEEN = 2.0
"""A point whose log weight exceeds all the proposal's by this much lies where it does not reach."""
_NEGLIGIBLE = 7.0
"""In log weight: a particle this far below the median, or a mode below the whole, has no mass."""
_MOST_MODES, _NEWTON_STEPS, _MOST_CLIMBED = 32, 40, 256


def shortcut(
    job: Job, path: Path, pilot: Pilot, scouts: Callable[[], Population]
) -> Evidence | None:
    """First one fit to the pilot's particles, and then a mixture of fits at each mode."""
    target, population = path.end, copy.copy(pilot.population)
    if target.space.ranges or target.space.is_network:
        return None
    population.resample()
    found = torch.cat([population.position, _weighty(scouts())])
    climbs = population.has_gradient and target.space.dim <= _MOST_CLIMBED
    # The start may be in a mode so narrow that no annealed particle has met it.
    own = climbed(target, target.problem.start()[0], _NEWTON_STEPS) if climbs else None
    modes = [own] if own else []
    fit = fit_to(target, population.position, population.has_gradient)
    result = _if_safe(job, fit, found, modes)
    if not result and climbs and len(modes := _modes(target, found, modes)) > 1:
        result = _if_safe(job, about(modes, target.space), found, modes)
    if not result:
        return None
    basis = result.basis.replace("sampling", "sampling from a fit to an annealed pilot run")
    return dataclasses.replace(result, basis=basis, scope=path.scope)


def _if_safe(job: Job, fit: Mixture, found: Tensor, modes: list[Mode]) -> Evidence | None:
    """The weights must be even, and the fit must reach every particle and mode that was found."""
    path = Geometric(fit, job.target)
    trial = Importance(job.trial(), path)
    result = trial.estimate()
    peaks = [m.gaussian.center for m in modes if m.log_mass > result.log_evidence - _NEGLIGIBLE]
    found = torch.cat([found, *(peak.to(found).unsqueeze(0) for peak in peaks)])
    if (
        not result.reliable
        or result.ess < _LEAST_EFFICIENCY * len(result.log_weights)
        or trial.log_ratios(found).max() > result.log_weights.max() + _UNSEEN
    ):
        return None
    if job.particles or result.stderr > job.tolerance:
        result = Importance(job, path).estimate()
    return result if result.reliable else None


def _weighty(population: Population) -> Tensor:
    alive = population.log_weights[population.log_weights.isfinite()]
    return population.position[population.log_weights > alive.nanmedian() - _NEGLIGIBLE]


def _modes(target: View, found: Tensor, modes: list[Mode]) -> list[Mode]:
    """Each is climbed from the point that those before it fit worst, until none is new."""
    heights = target.evaluate(found, gradient=False).log_density.nan_to_num(-torch.inf)
    while len(modes) < _MOST_MODES:
        fitted = about(modes, target.space).evaluate(found, False).log_density if modes else 0
        mode = climbed(target, found[(heights - fitted).argmax()], _NEWTON_STEPS)
        if not mode or any(old.gaussian.distance(mode.gaussian.center) < 1 for old in modes):
            break
        modes = [*modes, mode]
    return modes
