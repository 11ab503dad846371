"""The tuning that a population of particles shares, which follows it as it is annealed."""

import math
from typing import Any

from torch import Tensor

from torchmc.adaptation.metric import shared_metric
from torchmc.adaptation.warmup import reaching_neighbours
from torchmc.dynamics.metrics import Diagonal, Metric
from torchmc.kernels.hmc import HMC
from torchmc.kernels.kernel import Info, Kernel, TunedKernel, Tuning
from torchmc.targets.space import Space

_GAIN = 1.5
_SHARES = (1, 1, 1, 1, 1, 1, 0.3, 0.1)
"""Of the tuned step. The small ones move the few particles that are somewhere narrow."""
_MOST_STEPS = 12
PARTICLES_PER_DIMENSION = 4
"""With fewer, the metric is diagonal."""


class PopulationTuner:
    """Each transition that it observes sets the `tuning` of the next.

    That has several step sizes, for the particles to pick from.
    """

    def __init__(self, kernel: Kernel, space: Space, position: Tensor) -> None:
        self._kernel, self._space = kernel, space
        self._shares = position.new_ones(1, 1)
        self._metric: Metric = Diagonal(position.new_ones(1, 1))
        self._step, self._aim, self._form = 1.0, None, None
        if not isinstance(kernel, TunedKernel):
            return
        self._step = kernel.step_size or kernel.first_step_size(space.dim)
        if kernel.step_size is None:
            self._aim = kernel.target_acceptance or kernel.best_acceptance(space.dim)
        if self._aim:
            self._shares = position.new_tensor(_SHARES).unsqueeze(-1)
        if kernel.tunes_metric:
            self._form = _form(kernel, space, len(position))
            self._fisher = kernel.uses_gradient and kernel.estimator != "variance"
            # A prior may have no variance.
            spread = 1.5 * (position - position.median(0).values).abs().median(0).values
            self._metric = Diagonal(spread.where(spread > 0, 1).unsqueeze(0))

    @property
    def tuning(self) -> Tuning:
        """A trajectory of HMC lasts a quarter of a Gaussian's period."""
        steps = self._kernel.steps if isinstance(self._kernel, HMC) else 1
        quarter = min(max(1.0, math.pi / 2 / self._step), _MOST_STEPS)
        return Tuning(self._step * self._shares, self._metric, steps or quarter)

    def observe(self, before: Any, after: Any, info: Info) -> None:
        """The metric is from the particles' moves, which do not see the distance between modes."""
        if self._aim:
            self._step *= math.exp(_GAIN * (info.stats["acceptance"].mean().item() - self._aim))
        if self._form:
            seen = after.since(before) if self._fisher else after
            gradient = seen.gradient.nan_to_num(0, 0, 0) if self._fisher else None
            metric = shared_metric(self._form, seen.position, gradient, self._metric)
            self._metric = reaching_neighbours(metric, self._space)


def _form(kernel: TunedKernel, space: Space, particles: int) -> str:
    if kernel.metric != "auto":
        return kernel.metric
    plenty = particles >= PARTICLES_PER_DIMENSION * space.dim
    return "dense" if plenty and not (space.ranges or space.is_network) else "diagonal"
