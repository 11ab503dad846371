"""The arithmetic of importance weights, which are logarithms in float64, and their diagnostics."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc.tensors import as_tensor

_FEWEST_IN_TAIL = 5
_TIE = 1e-5
"""Log weights that differ by less may be equal but for rounding in float32."""
_FEWEST_EFFECTIVE = 40
_UNUSABLE_K = 0.7


def weight_ess(log_weights: Any) -> float:
    """(Σw)² / Σw²: the number of equal weights that these are worth."""
    log_weights = _read(log_weights)
    if log_weights.max() == -math.inf:
        return 0.0
    return 1 / log_weights.softmax(0).square_().sum().item()


def pareto_k(log_weights: Any) -> float:
    """The shape of the weights' tail. Their variance is infinite from 0.5, and their mean from 1.

    It is NaN if the tail has too few distinct weights to tell.
    """
    return _Tail(_read(log_weights)).shape


def pareto_smoothed(log_weights: Any) -> Tensor:
    """With the largest replaced by quantiles of the fitted tail (Vehtari et al. 2024)."""
    smoothed = _read(log_weights).clone()
    if math.isfinite((tail := _Tail(smoothed)).shape):
        smoothed[tail.index] = tail.quantiles()
    return smoothed.view(as_tensor(log_weights).shape)


def log_mean(log_weights: Tensor) -> float:
    return log_weights.logsumexp(0).item() - math.log(len(log_weights))


def relative_error(log_weights: Tensor) -> float:
    """Of the mean of independent weights, and so the standard error of its logarithm."""
    count, effective = len(log_weights), weight_ess(log_weights)
    if count < 2 or not effective:
        return math.inf
    return math.sqrt(max(0.0, count / effective - 1) / (count - 1))


def collapse(log_weights: Tensor) -> str | None:
    """Why the spread of these weights says too little of their mean's error, if it does."""
    if (effective := weight_ess(log_weights)) < _FEWEST_EFFECTIVE:
        return f"The {len(log_weights)} weights are worth only {effective:.1f} equal ones."
    shape, error = _tail_that_matters(log_weights)
    if shape > min(0.5 + error, _UNUSABLE_K):
        return f"Pareto k is {shape:.2f}, above 0.5, so the weights' variance seems infinite."
    return None


def is_borderline(log_weights: Tensor) -> bool:
    """Whether more weights are needed to tell if their variance is finite."""
    shape, error = _tail_that_matters(log_weights)
    return abs(shape - 0.5) < error


def _tail_that_matters(log_weights: Tensor) -> tuple[float, float]:
    """Pareto k and its error, or NaN for a tail in the last digits of weights that are even.

    With an infinite variance, the largest weight grows as √count or faster.
    """
    count, tail = len(log_weights), _Tail(log_weights)
    even = log_weights.softmax(0).max() < 0.1 / count**0.5 and 2 * weight_ess(log_weights) > count
    return math.nan if even else tail.shape, 1.5 / max(1, len(tail.index)) ** 0.5


def systematic(weights: Tensor, count: int, offset: float) -> Tensor:
    """So many indices along the last dimension, in order. They are unbiased if `offset` is uniform.

    Equal weights are left alone.
    """
    cumulative = weights.double().cumsum(-1)
    points = (torch.arange(count, dtype=torch.float64, device=weights.device) + 1 - offset) / count
    return torch.searchsorted(cumulative, points * cumulative[..., -1:])


class _Tail:
    """A generalised Pareto distribution, fitted to how far the largest weights exceed the next."""

    def __init__(self, log_weights: Tensor) -> None:
        count = len(log_weights)
        size = math.ceil(min(count / 5, 3 * math.sqrt(count)))
        largest, index = log_weights.topk(min(size + 1, count))
        above = largest > largest[-1] + _TIE
        self.index, self._top = index[above].flip(0), largest[0]
        self._floor = (largest[-1] - self._top).exp()
        excess = (largest[above] - self._top).exp().flip(0) - self._floor
        self.shape = self._scale = math.nan
        if (largest.diff() < -_TIE).sum() >= _FEWEST_IN_TAIL:
            self.shape, self._scale = _fitted(excess)

    def quantiles(self) -> Tensor:
        """As log weights, none above the largest that was seen."""
        size = len(self.index)
        survival = (
            1 - (torch.arange(size, dtype=torch.float64, device=self._top.device) + 0.5) / size
        )
        excess = self._scale * (-self.shape * survival.log()).expm1() / self.shape
        return (excess + self._floor).log().clamp(max=0) + self._top


def _fitted(excess: Tensor) -> tuple[float, float]:
    """The shape and scale of ascending values, by Zhang and Stephens (2009).

    That is the posterior mean of θ = −shape / scale on a grid. The shape is then drawn towards 0.5,
    with the weight of ten values.
    """
    size, points = len(excess), 30 + math.isqrt(len(excess))
    quartile = excess[int(size / 4 + 0.5) - 1].clamp(min=1e-300)
    ranks = torch.arange(points, dtype=torch.float64, device=excess.device) + 0.5
    grid = 1 / excess[-1] + (1 - (points / ranks).sqrt()) / (3 * quartile)
    shapes = torch.outer(-grid, excess).log1p_().mean(1)
    heights = size * ((-grid / shapes).log() - shapes - 1)
    theta = heights.nan_to_num(-math.inf).softmax(0) @ grid
    shape = (-theta * excess).log1p().mean().item()
    return (size * shape + 5) / (size + 10), -shape / theta.item()


def _read(log_weights: Any) -> Tensor:
    log_weights = as_tensor(log_weights).detach().double().flatten()
    if not len(log_weights) or not log_weights.max() < math.inf:
        raise ValueError("log_weights must hold at least one value, and neither NaN nor +inf")
    return log_weights
