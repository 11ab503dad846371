"""The central interval of a mixture of Gaussians, for each of many predictions.

The upper end is found as the lower end of the mirror image, where small tails keep their digits.
So points are [*predictions, 2, count]: some for the mixture, and some for its image.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_BITS = 48
_SETTLED = 0.05
"""A bracket that holds this share of the tail is narrow enough to interpolate in."""
_BLOCK_ELEMENTS = 1 << 18


def central(
    masses: Callable[[Tensor], Tensor], mean: Tensor, std: Tensor, tail: float, bits: int
) -> tuple[Tensor, Tensor]:
    """The ends that leave `tail` outside each. A call of `masses` halves a bracket `bits` times."""
    center, std = _mirrored(mean.unsqueeze(-1)), std[..., None, None]
    low, high = center - std / tail**0.5, center + std  # Cantelli's bounds.
    below, above = torch.zeros_like(low), torch.ones_like(low)
    fractions = torch.arange(1, 1 << bits).to(center) / (1 << bits)
    for _ in range(_MOST_BITS // bits):
        inner = masses(points := low.lerp(high, fractions))
        left = (inner < tail).sum(-1, keepdim=True)
        ends = torch.cat([left, left + 1], -1)
        low, high = torch.cat([low, points, high], -1).gather(-1, ends).split(1, -1)
        below, above = torch.cat([below, inner, above], -1).gather(-1, ends).split(1, -1)
        if not (above - below >= _SETTLED * tail).any():
            break
    share = ((tail - below) / (above - below)).nan_to_num(0.5).clamp(0, 1)
    lower, image = low.lerp(high, share).squeeze(-1).unbind(-1)
    return lower, -image


def tail_masses(means: Tensor, stds: Tensor, weights: Tensor, points: Tensor) -> Tensor:
    """What lies below the points, of Gaussians that run along the last dimension."""
    total, width = torch.zeros_like(points), max(1, _BLOCK_ELEMENTS // max(1, points.numel()))
    blocks = (table.split(width, -1) for table in (means, stds, weights))
    for mean, std, weight in zip(*blocks, strict=True):
        gaps = _mirrored(mean).unsqueeze(-2) - points.unsqueeze(-1)
        total += gaps.div_(std[..., None, None, :] * 2**0.5).erfc_().mul_(weight / 2).sum(-1)
    return total


def _mirrored(values: Tensor) -> Tensor:
    return torch.stack([values, -values], dim=-2)
