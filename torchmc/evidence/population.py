"""Weighted particles on a path: the one loop of annealed importance sampling and of SMC."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from torchmc.diagnostics import weights
from torchmc.dynamics import metropolis
from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.kernel import Kernel, Transition, Tuning
from torchmc.targets.path import Path, Profile, Tempered

_RESAMPLING_SHARE = 0.5
"""Particles are resampled when their weights are worth less than this share of them."""


class Population:
    """The mean weight is unbiased for Z(β) / Z(the first β), from draws of the latter.

    `families` says which of the first particles each one descends from.
    """

    _profile: Profile

    def __init__(
        self,
        path: Path,
        kernel: Kernel,
        position: Tensor,
        beta: float,
        resamples: bool,
        randomness: Randomness,
    ) -> None:
        self._path, self._kernel, self._resamples = path, kernel, resamples
        self._randomness, self.beta = randomness, beta
        self.families = torch.arange(len(position), device=position.device)
        self._stand(position.nan_to_num())
        alive = position.isfinite().all(-1) & self._heights(0.5).isfinite()
        self.log_weights = alive.double().log()
        if alive.any() and not alive.all():  # No kernel can move from a density of zero.
            self._stand(position.where(alive.unsqueeze(-1), position[alive][0]))
        self._state: Any = None
        self._recent = torch.zeros_like(self.log_weights)

    @property
    def position(self) -> Tensor:
        return self._profile.position

    @property
    def has_gradient(self) -> bool:
        return self._kernel.uses_gradient

    @property
    def is_extinct(self) -> bool:
        return not self.log_weights.isfinite().any()

    def gains(self, start: float, end: float) -> Tensor:
        """What the log weights would gain from one β to another."""
        return metropolis.admissible(self._heights(end) - self._heights(start))

    def reweight(self, beta: float) -> None:
        """Go to a new β, and resample if that is due."""
        gains = self.gains(self.beta, beta)
        self.log_weights, self._recent, self.beta = (
            self.log_weights + gains,
            self._recent + gains,
            beta,
        )
        count = len(self.log_weights)
        if self._resamples and 0 < weights.weight_ess(self.log_weights) < _RESAMPLING_SHARE * count:
            self.resample()

    def move(self, tuning: Any, tunes: bool = False) -> Transition:
        """`tunes` makes the whole run a warm-up, in which every member of a mixture moves."""
        view = Tempered(self._path, self._tensor(self.beta))
        if self._state is None:
            seed, warmup = self._randomness.key(), sys.maxsize * tunes
            before = self._kernel.init(view, self.position, seed=seed, warmup=warmup)
        elif isinstance(self._state, Point):
            before = self._profile.at(view.beta)
        else:
            before = self._kernel.refresh(view, self._state._replace(position=self.position))
        self._state, info = self._kernel.step(view, before, self._dealt(tuning), self._randomness)
        if isinstance(self._state, Point):
            self._profile = self._path.profile_through(self._state, self.beta)
        else:
            self._stand(self._state.position)
        return Transition(before, self._state, info)

    def resample(self) -> None:
        shares, offset = self.log_weights.softmax(0), self._randomness.shared.random()
        parents = weights.systematic(shares, len(shares), offset)
        self.log_weights = torch.full_like(shares, weights.log_mean(self.log_weights))
        self.families, self._recent = self.families[parents], self._recent[parents]
        point = self._profile.at(self._tensor(self.beta)).rows(parents)
        self._profile = self._path.profile_through(point, self.beta)

    def recent_variance(self) -> float:
        """Of what the log weights have gained since the last call. It is deaf to huge losses."""
        recent, self._recent = self._recent, torch.zeros_like(self._recent)
        return max(0.0, math.log(len(recent) / max(1.0, weights.weight_ess(recent))))

    def family_weights(self) -> Tensor:
        """The log of each family's total, which are all but independent (Chan and Lai 2013)."""
        if self.is_extinct:
            return self.log_weights
        top = self.log_weights.max()
        shares = (self.log_weights - top).exp()
        return torch.zeros_like(shares).index_add_(0, self.families, shares).log_().add_(top)

    def _dealt(self, tuning: Any) -> Any:
        """Each particle takes one of the step sizes, at random."""
        if not isinstance(tuning, Tuning):
            return tuple(map(self._dealt, tuning))
        picks = self._randomness.integers(len(tuning.step_size), self.families.shape)
        return tuning._replace(step_size=tuning.step_size[picks])

    def _stand(self, position: Tensor) -> None:
        self._profile = self._path.profile(position, self._kernel.uses_gradient)

    def _heights(self, beta: float) -> Tensor:
        return self._profile.log_density(self._tensor(beta))

    def _tensor(self, beta: float) -> Tensor:
        return self.position.new_full((1,), beta, dtype=torch.float64)
