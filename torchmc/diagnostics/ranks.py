"""Sorting and rank normalisation, along the last dimension of a matrix."""

import functools
import math

import numpy as np
import torch
from torch import Tensor


def sort(rows: Tensor, in_runs: bool = False) -> tuple[Tensor, Tensor]:
    """The sorted rows, and where each value came from. `in_runs` says that merging will do."""
    if not rows.is_cpu:
        return rows.sort()
    # numpy's is several times as fast as torch's, and its stable one finds the runs.
    order = torch.from_numpy(np.argsort(rows.numpy(), stable=in_runs))
    return rows.gather(-1, order), order


def quantile(ordered: Tensor, level: float) -> Tensor:
    """Of each sorted row, by linear interpolation."""
    place = level * (ordered.shape[-1] - 1)
    low, high = (ordered[:, rounded(place)].double() for rounded in (math.floor, math.ceil))
    return low.lerp(high, place % 1)


def normal_scores(ordered: Tensor, order: Tensor) -> Tensor:
    """Each value's rank as a normal quantile, back in its own place. Ties share their mean rank."""
    size = ordered.shape[-1]
    table = _scores_by_half_rank(size, ordered.device)
    scores = table[::2].repeat(len(ordered), 1)
    # A run of ties shows as consecutive places that equal their successor.
    row, place = (ordered[:, 1:] == ordered[:, :-1]).nonzero(as_tuple=True)
    flat = row * size + place
    opens = flat.diff(prepend=flat.new_tensor([-2])) > 1
    closes = opens.roll(-1)
    shared = table[place[opens] + place[closes] + 1]
    scores.view(-1)[flat] = shared[opens.cumsum(0) - 1]
    scores.view(-1)[flat[closes] + 1] = shared
    return torch.empty_like(scores).scatter_(-1, order, scores)


@functools.lru_cache(maxsize=1)
def _scores_by_half_rank(size: int, device: torch.device) -> Tensor:
    """Blom's scores for the ranks 1, 1½, 2, … up to `size`."""
    ranks = torch.arange(2, 2 * size + 1, dtype=torch.float64, device=device) / 2
    return torch.special.ndtri((ranks - 3 / 8) / (size + 1 / 4))
