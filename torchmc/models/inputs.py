"""Visible units and masks as users have them: flat or as images, in any dtype."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc.tensors import as_tensor, broadcast


def rows(v: Tensor, size: int, bounded: bool) -> tuple[Tensor, torch.Size]:
    """As [rows, size], and the shape that the rows had."""
    splits = [k for k in (-1, 1, -2, -3) if v.ndim and v.shape[k:].numel() == size]
    # A lone image must be square, or a batch of the wrong width could pass for one.
    if not splits or (v.ndim == 2 and splits[0] == -2 and len(v) != v.shape[1]):
        raise ValueError(f"v must be [..., {size}], or images of that size; got {list(v.shape)}")
    table = v.reshape(-1, size)
    low, high = map(float, table.detach().aminmax()) if len(table) else (0, 0)
    if not math.isfinite(high - low):
        raise ValueError(
            "v holds NaN or infinity. To fill in missing units, use gibbs with clamp=."
        )
    if bounded and (low < 0 or high > 1):
        raise ValueError(
            f"Bernoulli units take values from 0 to 1, but these go from {low:g} to {high:g}. "
            "Divide pixels by 255, or use visible='gaussian'."
        )
    return table, v.shape[: splits[0]]


def mask(clamp: Any, shape: torch.Size, size: int) -> Tensor:
    """A bool of the given shape. One example's mask may be flat or an image, whichever `v` is."""
    given = as_tensor(clamp)
    if given.dtype != torch.bool and not ((given == 0) | (given == 1)).all():
        raise ValueError("clamp must be a mask, true for the units to hold")
    try:
        return broadcast("clamp", given.bool(), shape)
    except ValueError:
        if given.numel() != size or shape.numel() % size:
            raise
        return given.bool().flatten().repeat(shape.numel() // size).view(shape)
