"""Densities that lead from a normalised reference, at β = 0, to a problem's own, at β = 1."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.dynamics import metropolis
from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.targets.data import Batch
from torchmc.targets.field import MarkovField
from torchmc.targets.reference import Reference
from torchmc.targets.stated import reference_for
from torchmc.targets.view import View

_LEAST_RESOLVED = 1e-5
"""At a smaller β, the target's part of a float32 gradient may be lost in rounding."""


class Profile(NamedTuple):
    """Some positions, evaluated once for every β. That is float64, and [chains] or [1]."""

    position: Tensor
    log_density: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor], Tensor]

    def at(self, beta: Tensor) -> Point:
        return Point(self.position, self.log_density(beta), self.gradient(beta))


class Path(ABC):
    """`end` is the problem's own density. `scope` says what an evidence along it may leave out."""

    scope = ""

    def __init__(self, end: View) -> None:
        self.end, self.problem = end, end.problem

    @abstractmethod
    def draw(self, count: int, randomness: Randomness) -> Tensor:
        """Independently, at β = 0. A draw outside the constraints is not finite."""

    @abstractmethod
    def profile(self, position: Tensor, gradient: bool) -> Profile: ...

    def evaluate(self, position: Tensor, beta: Tensor, gradient: bool) -> Point:
        return self.profile(position, gradient).at(beta)

    def profile_through(self, point: Point, beta: float) -> Profile:
        """That of a point which was evaluated at this β."""
        return self.profile(point.position, bool(point.gradient.numel()))


class GeometricPath(Path):
    """reference^(1 − β) · target^β. From a prior, that is prior · likelihood^β."""

    def __init__(self, start: Reference, end: View) -> None:
        super().__init__(end)
        self.start, self.scope = start, start.scope

    def draw(self, count: int, randomness: Randomness) -> Tensor:
        return self.start.draw(count, randomness)

    def profile(self, position: Tensor, gradient: bool) -> Profile:
        start, end = (side.evaluate(position, gradient) for side in (self.start, self.end))
        return _between(start, end)

    def profile_through(self, point: Point, beta: float) -> Profile:
        """It is linear in β, so the target need not be evaluated again."""
        if beta < _LEAST_RESOLVED:
            return super().profile_through(point, beta)
        start = self.start.evaluate(point.position, bool(point.gradient.numel()))
        beyond = (near.lerp(far, 1 / beta) for near, far in zip(start[1:], point[1:], strict=True))
        return _between(start, Point(point.position, *beyond))


class FieldPath(Path):
    """That of a Markov field, along which it can still be swept."""

    problem: MarkovField

    def __init__(self, field: MarkovField, end: View) -> None:
        super().__init__(end)
        self.problem = field

    def draw(self, count: int, randomness: Randomness) -> Tensor:
        return self.problem.base_draws(count, randomness.key())

    def profile(self, position: Tensor, gradient: bool) -> Profile:
        @torch.inference_mode(False)
        def slope(beta: Tensor) -> Tensor:
            return torch.func.grad(lambda x: self.problem.heights(x)(beta.clone()).sum())(position)

        heights = self.problem.heights(position)
        return Profile(position, heights, slope if gradient else lambda _: position[:, :0])

    def evaluate(self, position: Tensor, beta: Tensor, gradient: bool) -> Point:
        point = super().evaluate(position, beta, gradient)
        allowed = self.end.evaluate(position, gradient=False).log_density.isfinite()
        return point._replace(log_density=point.log_density.where(allowed, -math.inf))


class Tempered(View):
    """A path at one β, or at one for each chain."""

    beta: Tensor

    def __init__(self, path: Path, beta: Tensor) -> None:
        self.problem, self.space = path.problem, path.problem.space
        self._path, self.beta = path, beta

    def evaluate(self, position: Tensor, gradient: bool = True) -> Point:
        stacked = len(self.beta) not in (1, len(position))
        beta = self.beta.repeat(len(position) // len(self.beta)) if stacked else self.beta
        return self._path.evaluate(position, beta, gradient)

    def part(
        self,
        position: Tensor,
        batch: Batch,
        prior: float,
        likelihood: float,
        per_chain: bool = False,
    ) -> Point:
        assert isinstance(self._path, GeometricPath)  # A field has no data.
        _, height, slope = self._path.start.evaluate(position, True)
        end = self._path.end.part(position, batch, prior, likelihood, per_chain)
        return _between(Point(position, prior * height, prior * slope), end).at(self.beta)

    def untempered(self) -> View:
        return self._path.end


def path_for(target: View, reference: Any, seed: int) -> Path:
    """From what a user gave as `reference`, which may be None."""
    if isinstance(target.problem, MarkovField):
        return FieldPath(target.problem.based_on(reference, seed), target)
    return GeometricPath(reference_for(target, reference), target)


def _between(start: Point, end: Point) -> Profile:
    gap = metropolis.admissible(end.log_density - start.log_density)

    def log_density(beta: Tensor) -> Tensor:
        return (beta * gap).nan_to_num_(0, neginf=-math.inf).add_(start.log_density)

    def gradient(beta: Tensor) -> Tensor:
        return start.gradient.lerp(end.gradient, beta.to(end.gradient.dtype).unsqueeze(-1))

    return Profile(end.position, log_density, gradient)
