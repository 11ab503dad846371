"""Fits to what annealing has found: for importance sampling if that is safe, or to anneal from."""

import copy

import torch
from torch import Tensor

from torchmc.diagnostics import weights
from torchmc.evidence import modes
from torchmc.evidence.blend import Blend
from torchmc.evidence.fits import Mode, about, fit_to
from torchmc.evidence.importance import Importance
from torchmc.evidence.job import Job
from torchmc.evidence.population import Population
from torchmc.evidence.results import Evidence
from torchmc.targets.path import GeometricPath, Path

_HOW = "importance sampling from a fit to an annealed pilot run"
_LEAST_EFFICIENCY = 0.05
_UNSEEN = 2.0
"""A point whose log weight exceeds all the proposal's by this much lies where it does not reach."""
_NEGLIGIBLE = 7.0
"""A mode whose log mass is this far below the whole need not be reached."""


class Survey:
    """Of the pilot's particles, the `scouts` and the `known` modes, which it may add to."""

    def __init__(
        self, job: Job, path: Path, pilot: Population, scouts: Tensor, known: list[Mode]
    ) -> None:
        self._job, self._scope, self._pilot, self.known = job, path.scope, copy.copy(pilot), known
        self._pilot.resample()
        self._found = torch.cat([self._pilot.position, scouts])
        self._fit = fit_to(job.target, self._pilot.position, pilot.has_gradient)

    def shortcut(self) -> Evidence | None:
        """From one fit to the pilot's particles, or else from a fit at each mode."""
        target, result = self._job.target, self._if_safe(self._fit)
        if result or not modes.can_climb(target, self._pilot.has_gradient):
            return result
        self.known = modes.among(target, self._found, self.known)
        return self._if_safe(about(self.known, target.space)) if len(self.known) > 1 else None

    def detour(self) -> Path | None:
        """If the pilot has missed a known mode, a path that starts in all of them."""
        target, position = self._job.target, self._pilot.position
        whole = weights.log_mean(self._pilot.log_weights)
        if any(modes.is_missed(m, target, position, whole, self._job.stream()) for m in self.known):
            return self._path(self._fit.beside(about(self.known, target.space)))
        return None

    def _if_safe(self, fit: Blend) -> Evidence | None:
        """The weights must be even, and the fit must reach all that was found."""
        job, path = self._job, self._path(fit)
        trial = Importance(job.trial(), path)
        result = trial.estimate(_HOW)
        least = result.log_evidence - _NEGLIGIBLE
        peaks = [m.gaussian.center.to(self._found)[None] for m in self.known if m.log_mass > least]
        highest = trial.log_ratios(torch.cat([self._found, *peaks])).max()
        if (
            not result.reliable
            or result.ess < _LEAST_EFFICIENCY * len(result.log_weights)
            or highest > result.log_weights.max() + _UNSEEN
        ):
            return None
        if job.particles or result.stderr > job.tolerance:
            result = Importance(job, path).estimate(_HOW)
        return result if result.reliable or job.is_interrupted else None

    def _path(self, start: Blend) -> Path:
        """It covers what the path that was surveyed does."""
        path = GeometricPath(start, self._job.target)
        path.scope = self._scope
        return path
