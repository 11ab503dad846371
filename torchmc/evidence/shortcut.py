"""Importance sampling from a fit to the pilot's particles, where those show that it is safe."""

import copy
import dataclasses
import math

from torchmc.diagnostics import weights
from torchmc.evidence.fits import fit_to
from torchmc.evidence.importance import Importance
from torchmc.evidence.job import Job
from torchmc.evidence.pilot import Pilot
from torchmc.evidence.results import Evidence
from torchmc.targets.path import Geometric, Path

_FEWEST_FAMILIES = 8
"""With fewer, the pilot could have lost one of two equal modes."""
_LEAST_EFFICIENCY = 0.05
_MOST_UNSEEN = 0.01


def shortcut(job: Job, path: Path, pilot: Pilot, gradient: bool) -> Evidence | None:
    """The fit must reach all of the pilot's particles, give even weights, and agree with it."""
    space, population = path.problem.space, copy.copy(pilot.population)
    families = population.family_weights()
    if space.ranges or space.is_network or weights.weight_ess(families) < _FEWEST_FAMILIES:
        return None
    population.resample()
    fitted = Geometric(fit_to(path.end, population.position, gradient), path.end)
    size = len(population.position)
    trial = Importance(job.trial(), fitted, size, gradient)
    result = trial.estimate()
    if not result.reliable or result.ess < _LEAST_EFFICIENCY * len(result.log_weights):
        return None
    unseen = trial.log_ratios(population.position) > result.log_weights.max() + 0.1
    gap = abs(result.log_evidence - weights.log_mean(families))
    allowed = 4 * math.hypot(result.stderr, weights.relative_error(families))
    if unseen.double().mean() > _MOST_UNSEEN or gap > allowed:
        return None
    if job.particles or result.stderr > job.tolerance:
        result = Importance(job, fitted, size, gradient).estimate()
    basis = result.basis.replace("sampling", "sampling from a fit to an annealed pilot run")
    return dataclasses.replace(result, basis=basis, scope=path.scope) if result.reliable else None
