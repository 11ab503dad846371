"""Importance sampling from a fit to the pilot's particles, where that is shown to be safe."""

import copy
import dataclasses
from collections.abc import Callable

from torchmc.evidence.fits import fit_to
from torchmc.evidence.importance import Importance
from torchmc.evidence.job import Job
from torchmc.evidence.pilot import Pilot
from torchmc.evidence.population import Population
from torchmc.evidence.results import Evidence
from torchmc.targets.path import Geometric, Path

_LEAST_EFFICIENCY = 0.05
_UNSEEN = 2.0
"""A point whose log weight exceeds all the proposal's by this much lies where it does not reach."""
_NEGLIGIBLE = 7.0
"""A scout whose log weight is this far below the median is in a mode that has no mass."""


def shortcut(
    job: Job, path: Path, pilot: Pilot, scouts: Callable[[], Population]
) -> Evidence | None:
    """The fit must give even weights, and reach wherever an annealed particle has gone."""
    space, population = path.problem.space, copy.copy(pilot.population)
    if space.ranges or space.is_network:
        return None
    population.resample()
    fitted = Geometric(fit_to(path.end, population.position, population.has_gradient), path.end)
    trial = Importance(job.trial(), fitted)
    result = trial.estimate()
    if not result.reliable or result.ess < _LEAST_EFFICIENCY * len(result.log_weights):
        return None

    def reaches(found: Population) -> bool:
        alive = found.log_weights[found.log_weights.isfinite()]
        counted = found.position[found.log_weights > alive.nanmedian() - _NEGLIGIBLE]
        return not (trial.log_ratios(counted) > result.log_weights.max() + _UNSEEN).any()

    if not reaches(population) or not reaches(scouts()):
        return None
    if job.particles or result.stderr > job.tolerance:
        result = Importance(job, fitted).estimate()
    basis = result.basis.replace("sampling", "sampling from a fit to an annealed pilot run")
    return dataclasses.replace(result, basis=basis, scope=path.scope) if result.reliable else None
