"""References with independent coordinates, and a broad one for a target that names none."""

import math

import torch
from torch import Tensor

from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.targets.reference import Reference
from torchmc.targets.space import Space
from torchmc.targets.view import View

_WIDENING = 100
_WIDEST_TRANSFORMED = 5.0
"""A logarithm or a logit that is spread wider than this mostly overflows."""
_FALL = 0.5
_FOUND_MODES = (
    "With no reference= to anneal from, it covers only the modes that were found, within about "
    f"{_WIDENING} times the target's width of init."
)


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


def broad(target: View) -> Box:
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
