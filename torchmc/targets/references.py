"""Normalised distributions of a problem's variables, from which tempering starts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.targets import priors
from torchmc.targets.data import Batch
from torchmc.targets.patterns import assigned_priors
from torchmc.targets.posterior import Posterior
from torchmc.targets.problem import Problem
from torchmc.targets.propriety import require_proper
from torchmc.targets.space import Space, Values
from torchmc.targets.target import Target
from torchmc.targets.view import View

_WIDENING = 100
_WIDEST_TRANSFORMED = 5.0
"""A logarithm or a logit that is spread wider than this mostly overflows."""
_FALL = 0.5
_FOUND_MODES = (
    "With no reference= to anneal from, it covers only the modes that were found, within about "
    f"{_WIDENING} times the target's width of init."
)


class Reference(ABC):
    """Its density is that of positions, and so includes the constraints' Jacobian."""

    scope = ""

    @abstractmethod
    def draw(self, count: int, randomness: Randomness) -> Tensor:
        """A draw outside the constraints is not finite."""

    @abstractmethod
    def evaluate(self, position: Tensor, gradient: bool) -> Point: ...


class Stated(Reference):
    """Distributions from `torch.distributions`, of the constrained values by name."""

    def __init__(self, problem: Problem, joint: priors.JointPrior) -> None:
        self._space, self._joint = problem.space, joint
        self._target = Target(_PriorAlone(problem, joint), 1, compile=False, patient=True)

    def draw(self, count: int, randomness: Randomness) -> Tensor:
        with randomness.lent():
            return self._space.unconstrain_all(self._joint.sample(count))

    def evaluate(self, position: Tensor, gradient: bool) -> Point:
        return self._target.evaluate(position, gradient)


class Box(Reference):
    """Independent coordinates: Gaussian if real, and uniform over `scale` values if whole."""

    def __init__(self, space: Space, center: Tensor, scale: Tensor, scope: str = "") -> None:
        self._space, self._center, self._scale, self.scope = space, center, scale, scope
        self._real = ~space.is_discrete
        gaussians = self._real.sum(dtype=torch.float64)
        self._peak = -(scale.double().log().sum() + gaussians * math.log(math.tau) / 2)

    def draw(self, count: int, randomness: Randomness) -> Tensor:
        like = self._center.expand(count, -1)
        noise = randomness.normal(like).where(self._real, randomness.uniform(like) - 0.5)
        return self._space.nearest(self._center + self._scale * noise)

    def evaluate(self, position: Tensor, gradient: bool) -> Point:
        z = (position - self._center) / self._scale
        height = self._peak - (z * self._real).square().sum(-1, dtype=torch.float64) / 2
        if self._space.ranges:
            height = height.where((self._real | (z.abs() < 0.5)).all(-1), -math.inf)
        return Point(position, height, -z * self._real / self._scale if gradient else z[:, :0])


def reference_for(target: View, given: Any) -> Reference:
    """By default a `Posterior`'s prior, or else a broad one."""
    problem = target.problem
    if isinstance(given, Reference):
        return given
    if given is None and not isinstance(problem, Posterior):
        return _broad(target)
    if given is None or (isinstance(given, str) and given == "prior"):
        if not isinstance(problem, Posterior):
            raise ValueError("a Density has no prior of its own: pass a distribution as reference=")
        require_proper(problem.prior, problem.space.device)
        if normal := problem.normal_prior(problem.space.names):
            return Box(problem.space, normal.loc, normal.scale)
        return Stated(problem, problem.prior)
    if not isinstance(given, Distribution | Mapping):
        raise TypeError(
            f"reference must be a torch distribution, or a dict of them by name; got {given!r}"
        )
    values, _ = problem.space.constrain(problem.start()[0])
    like = {n: v if v.is_floating_point() else v.to(problem.space.dtype) for n, v in values.items()}
    joint = priors.JointPrior(
        assigned_priors(given, list(like), "reference"), like, kind="reference"
    )
    require_proper(joint, problem.space.device, "reference")
    _require_cover(problem.space, joint)
    return Stated(problem, joint)


class _PriorAlone(Problem):
    remedy_for_noise = "The reference's log_prob must depend on its argument alone."

    def __init__(self, problem: Problem, joint: priors.JointPrior) -> None:
        self.space, self._problem, self._joint = problem.space, problem, joint

    def start(self) -> tuple[Tensor, Tensor]:
        return self._problem.start()

    def log_prior(self, values: Values) -> Tensor | float:
        whole = {name: values[name].to(self.space.dtype) for name in self.space.ranges}
        return self._joint.log_prob(values | whole)

    def log_likelihood(self, values: Values, batch: Batch) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.space.device)


def _require_cover(space: Space, joint: priors.JointPrior) -> None:
    """Mass outside the reference's support would be left out, with no sign of it."""
    for name, distribution in joint.placed.items():
        if priors.support(distribution).is_discrete != (name in space.ranges):
            kind = "whole numbers" if name in space.ranges else "real numbers"
            raise ValueError(f"the reference of {name!r} must be over {kind}, as the variable is")
    for side in (-1, 1):
        far = torch.full((space.dim,), side * 2.0**22, dtype=space.dtype, device=space.device)
        for name in space.transforms:
            far[space.span(name)] = side * 10
        for name, value in space.constrain(space.nearest(far))[0].items():
            reach = joint.supports[name]
            if name in space.transforms and joint.placed[name].event_shape:
                continue  # So far out, a simplex or a correlation rounds to its border.
            if isinstance(reach, torch.distributions.Transform):
                inside = reach.inv(value).isfinite()
            else:
                inside = reach.check(value)
            if not inside.all():
                raise ValueError(
                    f"the reference of {name!r} has no mass at some values that the variable may "
                    "take. Use a wider one, or give the variable the same bounds as a constraint."
                )


def _broad(target: View) -> Box:
    """Far wider than the target is at its start."""
    space, center = target.space, target.problem.start()[0].clone()
    if endless := [name for name in space.ranges if space.states(name) == math.inf]:
        raise ValueError(f"the whole numbers {endless} have no bound, so give reference=")
    widths, reaches = _extents(target, center)
    scale = reaches.clamp(widths, _WIDENING * widths)
    for span in map(space.span, space.transforms):
        scale[span] = scale[span].clamp(max=_WIDEST_TRANSFORMED) + widths[span]
    for name, (low, high) in space.ranges.items():
        center[space.span(name)] = (low + high).flatten() / 2
        scale[space.span(name)] = (high - low + 1).flatten()
    return Box(space, center, scale, "" if space.is_discrete.all() else _FOUND_MODES)


def _extents(target: View, center: Tensor) -> tuple[Tensor, Tensor]:
    """Along each real coordinate: where the density is lower on both sides, and where it ends."""
    space, widths, reaches = target.space, torch.ones_like(center), torch.ones_like(center)
    distances = 2 ** torch.arange(-40, 41, device=center.device).to(center)
    moves = torch.cat([distances, -distances, distances.new_zeros(1)])
    for column in (~space.is_discrete).nonzero().flatten().tolist():
        probes = center.repeat(len(moves), 1)
        probes[:, column] += moves
        heights = target.evaluate(probes, gradient=False).log_density
        lower = ~(heights[:-1] > heights[-1] - _FALL).view(2, -1).any(0)
        if not lower.any():
            name = next(name for name in space.names if column < space.span(name).stop)
            raise ValueError(
                f"the density does not fall as {name!r} moves away from init, so its integral "
                "seems to be infinite. Give the variable a proper prior, or a constraint."
            )
        widths[column] = distances[lower][0]
        reaches[column] = (moves.abs() * heights.isfinite()).max()
    return widths, reaches
