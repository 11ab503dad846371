"""Slice sampling: draw a level under the density, then a point of a curve that lies above it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, Normal

from torchmc import arguments
from torchmc.dynamics import metropolis
from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.kernel import Info, Kernel, TunedKernel, Tuning, refuse_discrete
from torchmc.targets import priors
from torchmc.targets.problem import Problem
from torchmc.targets.space import Space
from torchmc.targets.view import View

_MOST_SHRINKS = 100


@dataclass(frozen=True, kw_only=True)
class Slice(TunedKernel):
    """Along each axis of the metric in turn, with stepping out and shrinkage (Neal 2003).

    `step_size` is the width of the first interval: by default, three of the standard deviations
    that the warm-up finds. Stepping out makes it at most `max_steps` times as wide.
    """

    max_steps: int = 64

    uses_gradient = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(max_steps=arguments.whole("max_steps", self.max_steps, at_least=1))
        if self.target_acceptance is not None:
            raise ValueError("slice sampling never rejects, so it takes no target_acceptance")

    def best_acceptance(self, dim: int) -> None:
        return None

    def first_step_size(self, dim: int) -> float:
        return 3.0

    def step(
        self, target: View, state: Point, tuning: Tuning, randomness: Randomness
    ) -> tuple[Point, Info]:
        space, position, height = target.space, state.position, state.log_density
        direction = offset = torch.zeros_like(position)
        if space.ranges:  # A whole number stands for all the real ones that round to it.
            offset = (randomness.uniform(position) - 0.5) * space.is_discrete
        steps = 0

        def heights(at: Tensor) -> Tensor:
            # The offset is rounded apart, as a large whole number has no digits left for it.
            there = position + space.snapped(offset.addcmul(at.unsqueeze(-1), direction))
            return target.evaluate(there, gradient=False).log_density

        for axis in range(space.dim):
            unit = torch.zeros_like(position)
            unit[:, axis] = 1
            direction = tuning.step_size * tuning.metric.push(unit)
            curve = _Curve(heights, height, randomness)
            low = -randomness.uniform(position[:, 0])
            leftward = (randomness.uniform(height) * self.max_steps).floor_()
            high = curve.stepped_out(low + 1, 1, self.max_steps - 1 - leftward)
            at, height = curve.shrunk(curve.stepped_out(low, -1, leftward), high)
            offset, steps = offset.addcmul(at.unsqueeze(-1), direction), steps + curve.calls
        return Point(position + space.snapped(offset), height, state.gradient), _info(height, steps)


@dataclass(frozen=True)
class EllipticalSlice(Kernel):
    """On an ellipse through the position and a draw from a Gaussian (Murray et al. 2010).

    `prior` is a `Normal` or a `MultivariateNormal` of the position, by default the `Normal` priors
    of a `Posterior`. The target's density includes its prior as usual. So any Gaussian gives exact
    draws, and the true prior gives good ones if the data is weak.
    """

    prior: Normal | MultivariateNormal | None = None

    uses_gradient = False

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Normal | MultivariateNormal | None):
            raise TypeError(f"prior must be a Normal or a MultivariateNormal, got {self.prior!r}")

    def moves(self, problem: Problem, space: Space) -> list[str]:
        refuse_discrete(self, space)
        self._gaussian(problem, space)
        return space.names

    def step(
        self, target: View, state: Point, tuning: Tuning, randomness: Randomness
    ) -> tuple[Point, Info]:
        gaussian, position = self._gaussian(target.problem, target.space), state.position
        with randomness.lent():
            across = gaussian.sample((len(position),)) - gaussian.mean
        along = position - gaussian.mean

        def on_ellipse(angle: Tensor) -> Tensor:
            angle = angle.unsqueeze(-1)
            return position + along * (angle.cos() - 1) + across * angle.sin()

        def log_prior(there: Tensor) -> Tensor:
            return gaussian.log_prob(there).reshape(len(there), -1).sum(-1, dtype=torch.float64)

        def heights(angle: Tensor) -> Tensor:
            there = on_ellipse(angle)
            return target.evaluate(there, gradient=False).log_density - log_prior(there)

        curve = _Curve(heights, state.log_density - log_prior(position), randomness)
        high = math.tau * randomness.uniform(position[:, 0])
        angle, height = curve.shrunk(high - math.tau, high)
        there = on_ellipse(angle)
        return Point(there, height + log_prior(there), state.gradient), _info(height, curve.calls)

    def _gaussian(self, problem: Problem, space: Space) -> Distribution:
        prior = self.prior or problem.normal_prior(space.names)
        if prior is None:
            raise ValueError(
                f"EllipticalSlice needs prior=, a Gaussian of the position: {space.names} do not "
                "all have a Normal prior of their own"
            )
        shape = torch.Size([space.dim])
        if not priors.fits(prior, shape) or prior.event_shape not in ((), shape):
            raise ValueError(
                f"the prior has shape {list(prior.batch_shape + prior.event_shape)}, but a "
                f"position is {space.names} flattened, of shape [{space.dim}]"
            )
        prior = prior if prior.event_shape else prior.expand((space.dim,))
        return priors.map_tensors(prior, lambda _, t: t.detach().to(space.device, space.dtype))


class _Curve:
    """The slice of each chain's curve, on which the chain stands at 0 with the given height."""

    def __init__(
        self, heights: Callable[[Tensor], Tensor], height: Tensor, randomness: Randomness
    ) -> None:
        self._heights, self._height, self._randomness = heights, height, randomness
        self._level = height + randomness.uniform(height).log_()
        self.calls = 0

    def stepped_out(self, end: Tensor, by: int, steps: Tensor) -> Tensor:
        """The end of an interval, moved until it is off the slice or has had its steps."""
        going, taken = steps > 0, 0
        while going.any():
            going &= self._try(end)[0]
            end, taken = end.add(going, alpha=by), taken + 1
            going &= steps > taken
        return end

    def shrunk(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """A place on the slice, and its height. Each miss becomes an end of the interval."""
        place, height = torch.zeros_like(low), self._height
        waiting = torch.ones_like(low, dtype=torch.bool)
        for _ in range(_MOST_SHRINKS):
            at = low.lerp(high, self._randomness.uniform(low))
            inside, there = self._try(at)
            inside &= waiting
            place, height = at.where(inside, place), there.where(inside, height)
            waiting ^= inside
            if not waiting.any():
                break
            left = at < 0
            low, high = at.where(left, low), high.where(left, at)
        return place, height

    def _try(self, at: Tensor) -> tuple[Tensor, Tensor]:
        self.calls += 1
        height = metropolis.admissible(self._heights(at))
        return height > self._level, height


def _info(like: Tensor, evaluations: int) -> Info:
    return Info({"steps": torch.full_like(like, evaluations, dtype=torch.int64)})
