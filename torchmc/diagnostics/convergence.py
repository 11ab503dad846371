"""R-hat, effective sample sizes and their kin (Vehtari et al. 2021), for [chains, draws, ...].

Each result is shaped as one draw. Where a value is NaN or infinite, the result is NaN. Where a
chain never moved, R-hat, the error and the autocorrelation time are infinite, and the ESS is zero.
`discrete=True` waives that, for a value so nearly certain that a healthy chain may rest on it.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from torchmc import arguments
from torchmc.diagnostics import ranks
from torchmc.diagnostics.columns import by_column, checked
from torchmc.tensors import as_tensor, widened, working_dtype


def rhat(x: Any, *, discrete: bool = False) -> Tensor:
    """Rank-normalised split R-hat: the worse of the values' own and of their spread's.

    `x` is [chains, draws, ...]. A chain that never moved gives infinity, unless `discrete`.
    """
    return by_column(_rank_rhat, x, stuck=None if discrete else math.inf)


def ess(
    x: Any, method: Literal["bulk", "tail", "mean"] = "bulk", *, discrete: bool = False
) -> Tensor:
    """The effective sample size: of the ranks, of the 5% and 95% quantiles, or of the mean.

    `x` is [chains, draws, ...]. A chain that never moved gives 0, unless `discrete`.
    """
    methods = {"bulk": _bulk_ess, "tail": _tail_ess, "mean": _mean_ess}
    return by_column(
        methods[arguments.choice("method", method, methods)], x, stuck=None if discrete else 0.0
    )


def mcse(x: Any, *, discrete: bool = False) -> Tensor:
    """The Monte Carlo standard error of the mean. The arguments are those of `ess`."""
    return by_column(
        lambda c: c.flatten(1).std(1) / _mean_ess(c).sqrt(), x, stuck=None if discrete else math.inf
    )


def autocorrelation_time(x: Any) -> Tensor:
    """The integrated autocorrelation time: the draws that one independent draw is worth."""
    return by_column(lambda c: _integrated_time(_split(c)), x, stuck=math.inf)


def autocorrelation(x: Any, lags: int | None = None) -> Tensor:
    """Each chain's own, as [chains, lags, ...] from lag 0. It is NaN for a constant chain."""
    x = checked(x)
    draws = x.shape[1]
    lags = draws if lags is None else min(draws, arguments.whole("lags", lags, at_least=1))
    rows = x.reshape(len(x), draws, x.shape[2:].numel())
    result = rows.new_empty(len(x), lags, rows.shape[2], dtype=working_dtype(x.dtype))
    count = max(1, (1 << 20) // (len(x) * draws))
    for chunk, into in zip(rows.split(count, 2), result.split(count, 2), strict=True):
        series = chunk.double().mT
        covariance = _autocovariance((series - series[..., :1]).unsqueeze(-2))
        into.copy_((covariance[..., :lags] / covariance[..., :1]).mT)
    return result.view(len(x), lags, *x.shape[2:])


def bfmi(energy: Any) -> Tensor:
    """Each chain's E-BFMI, from [chains, draws]. Below 0.3, momenta barely change the energy."""
    energy = widened(checked(torch.atleast_2d(as_tensor(energy))))
    return energy.diff(dim=1).square().mean(1) / energy.var(1)


def _rank_rhat(chains: Tensor) -> Tensor:
    halves = _split(chains)
    ordered, order = ranks.sort(halves.flatten(1))
    median = (ordered[:, ordered.shape[1] // 2 - 1] + ordered[:, ordered.shape[1] // 2]) / 2
    distances, places = ranks.sort((ordered - median[:, None]).abs_(), in_runs=True)
    bulk, tail = (
        _plain_rhat(ranks.normal_scores(*pair).view_as(halves))
        for pair in ((ordered, order), (distances, order.gather(1, places)))
    )
    return bulk.fmax(tail)


def _bulk_ess(chains: Tensor) -> Tensor:
    halves = _split(chains)
    return _ess(ranks.normal_scores(*ranks.sort(halves.flatten(1))).view_as(halves))


def _tail_ess(chains: Tensor) -> Tensor:
    ordered, _ = ranks.sort(chains.flatten(1))
    low, high = (
        _mean_ess(chains <= ranks.quantile(ordered, level)[:, None, None]) for level in (0.05, 0.95)
    )
    # With ties, every draw can lie on one side of a quantile, which is then known exactly.
    size = 2 * chains.shape[1] * (chains.shape[2] // 2)
    return low.nan_to_num(size).minimum(high.nan_to_num(size))


def _mean_ess(chains: Tensor) -> Tensor:
    return _ess(_split(chains))


def _ess(halves: Tensor) -> Tensor:
    return halves.shape[1:].numel() / _integrated_time(halves)


def _split(chains: Tensor) -> Tensor:
    """Each chain as two, less the middle draw of an odd number."""
    half = chains.shape[-1] // 2
    if chains.shape[-1] % 2:
        chains = torch.cat([chains[..., :half], chains[..., -half:]], dim=-1)
    return chains.view(len(chains), -1, half)


def _plain_rhat(chains: Tensor) -> Tensor:
    """For normal scores, whose mean is small enough to take from their mean square."""
    draws = chains.shape[-1]
    means = chains.mean(-1)
    squares = torch.linalg.vector_norm(chains, dim=-1).square() - draws * means.square()
    within = squares.clamp(min=0).mean(-1) / (draws - 1)
    return (means.var(-1) / within + (draws - 1) / draws).sqrt()


def _autocovariance(chains: Tensor) -> Tensor:
    """At every lag, averaged over the chains."""
    draws = chains.shape[-1]
    size = 1 << (2 * draws - 1).bit_length()
    spectrum = torch.fft.rfft(chains - chains.mean(-1, keepdim=True), size)
    parts = torch.view_as_real(spectrum).square_().mean(-3)
    return torch.fft.irfft(parts[..., 0] + parts[..., 1], size)[..., :draws] / draws


def _integrated_time(chains: Tensor) -> Tensor:
    """By Geyer's initial monotone sequence: sums of pairs of lags, while they stay positive."""
    chains = chains.double()
    draws = chains.shape[-1]
    covariance = _autocovariance(chains)
    within = covariance[:, :1] * (draws / (draws - 1))
    total = covariance[:, :1] + chains.mean(-1).var(-1, keepdim=True)
    correlation = 1 - (within - covariance) / total
    correlation[:, 0] = 1
    count = max(1, (draws - 1) // 2)
    even = correlation[:, : 2 * count : 2]
    pairs = even + correlation[:, 1 : 2 * count : 2]
    falling = pairs[:, :-1].cummin(-1).values
    stop = (falling > 0).sum(-1, keepdim=True)
    last = even.gather(-1, stop)
    last = last.where(pairs.gather(-1, stop) >= 0, last.clamp(min=0)).squeeze(-1)
    time = 2 * falling.clamp(min=0).sum(-1) - 1 + last
    time = time.clamp(min=1 / math.log10(chains.shape[1:].numel()))
    return time.where(total[:, 0] > 0, torch.nan)
