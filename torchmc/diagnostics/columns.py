"""Applies a statistic of one scalar's chains to every element of a tensor, in bounded memory."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchmc.tensors import as_tensor, widened, working_dtype

FEWEST_DRAWS = 4

_CHUNK_ELEMENTS = {"cpu": 1 << 17}
"""What fits a core's cache. Any other device gets `_LARGE_CHUNK`."""
_LARGE_CHUNK = 1 << 24


def checked(x: Any) -> Tensor:
    """`x` as a tensor of [chains, draws, ...]."""
    x = as_tensor(x).detach()
    if x.ndim < 2 or len(x) == 0 or x.shape[1] < FEWEST_DRAWS:
        raise ValueError(
            f"expected [chains, draws, ...] with at least {FEWEST_DRAWS} draws, got shape "
            f"{list(x.shape)}. For a single chain, pass x[None]."
        )
    return x


def by_column(statistic: Callable[[Tensor], Tensor], x: Any, stuck: float | None) -> Tensor:
    """`statistic` takes [columns, chains, draws] to [columns].

    The result is NaN for a column that is not all finite, and any `stuck` if a chain never moved.
    """
    x = checked(x)
    results = [x.new_empty(0, dtype=working_dtype(x.dtype))]
    for chunk in _chunks(x):
        low, high = chunk.amin(-1), chunk.amax(-1)
        values = statistic(chunk)
        if stuck is not None:
            values.masked_fill_((low == high).any(-1), stuck)
        values.masked_fill_(~(low.isfinite() & high.isfinite()).all(-1), torch.nan)
        results.append(values.to(results[0].dtype))
    return torch.cat(results).view(x.shape[2:])


def _chunks(x: Tensor) -> Iterator[Tensor]:
    table = x.reshape(*x.shape[:2], x.shape[2:].numel())
    count = max(1, _CHUNK_ELEMENTS.get(x.device.type, _LARGE_CHUNK) // x.shape[:2].numel())
    for start in range(0, table.shape[2], count):
        chunk = table[..., start : start + count].contiguous().movedim(-1, 0)
        yield (widened(chunk) if x.is_floating_point() else chunk.double()).contiguous()
