"""Each chain's metric, from a window of its draws; or one for a whole population.

The "variance" estimator is the draws' covariance, as in Stan. The "fisher" one, as in nutpie, is
the geometric mean of that and the inverse covariance of the gradients. On a Gaussian it is exact
however little the chain has moved.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmc.dynamics.metrics import Dense, Diagonal, LowRank, Metric
from torchmc.dynamics.point import Point

_RANK = 16
_RIDGE = 1e-5
_SCALE_LIMIT = 1e15


class Window:
    """Running variances of the draws and gradients, and a sample of both for a richer form."""

    def __init__(self, form: str, fisher: bool, length: int, dim: int) -> None:
        self.form, self.fisher = form, fisher
        self.thin = -(-length // (max(128, 4 * dim) if form == "dense" else 128))
        self.count = 0
        self.kept: list[Tensor] = []
        self.mean = self.squares = torch.zeros(())

    def observe(self, point: Point) -> None:
        row = torch.stack([point.position, point.gradient][: 1 + self.fisher])
        self.count += 1
        change = row - self.mean
        self.mean = row if self.count == 1 else self.mean.add(change, alpha=1 / self.count)
        self.squares = torch.addcmul(self.squares.to(row), change, row - self.mean)
        if self.form != "diagonal" and self.count % self.thin == 0:
            self.kept = [*self.kept, row]

    def metric(self, earlier: Metric) -> Metric:
        """`earlier` stands in wherever the window shows nothing."""
        spreads = (self.squares / (self.count - 1)).sqrt()
        rows = torch.stack(self.kept, dim=2) if self.kept else None
        return _estimated(self.form, spreads, rows, earlier)


def shared_metric(
    form: str, positions: Tensor, gradients: Tensor | None, earlier: Metric
) -> Metric:
    """One for all, from a population. Given gradients, it is the "fisher" estimate."""
    rows = torch.stack([positions] if gradients is None else [positions, gradients]).unsqueeze(1)
    return _estimated(form, rows.std(2), rows, earlier)


def _estimated(form: str, spreads: Tensor, rows: Tensor | None, earlier: Metric) -> Metric:
    """`spreads` is [kinds, chains, dim], and `rows` [kinds, chains, count, dim].

    The kinds are the draws, and perhaps the gradients.
    """
    scale, fisher = _usable(spreads[0], earlier.scale), len(spreads) == 2
    if fisher:
        scale = _usable((spreads[0] / spreads[1]).sqrt(), scale)
    if form == "diagonal" or rows is None:
        return Diagonal(scale)
    count, dim = rows.shape[2:]
    if not fisher and count < 2 * min(dim, _RANK):
        return Diagonal(scale)
    units = torch.stack([1 / scale, scale][: len(rows)]).unsqueeze(2)
    rows = rows.double()
    rows = ((rows - rows.mean(2, keepdim=True)) * units).nan_to_num(0, 0, 0) / (count - 1) ** 0.5
    basis = torch.linalg.qr(torch.cat(list(rows), dim=1).mT).Q
    rows = rows @ basis
    if fisher and form == "low_rank":
        # Most directions are left alone, so the typical one must need no stretch.
        typical = torch.linalg.svdvals(rows)[..., (min(dim, count) - 1) // 2]
        factor = _usable((typical[0] / typical[1]).sqrt(), torch.ones_like(typical[0]))
        rows = rows * torch.stack([1 / factor, factor])[..., None, None]
        scale = scale * factor.unsqueeze(-1).to(scale.dtype)
    covariance = _geometric_mean(*rows) if fisher else _shrunk(rows[0], dim)
    values, vectors = torch.linalg.eigh(covariance)
    stretch, vectors = values.clamp(min=_RIDGE).sqrt(), basis @ vectors
    if form == "dense":
        root = (vectors * (stretch - 1).unsqueeze(1)) @ vectors.mT
        root.diagonal(dim1=1, dim2=2).add_(1)
        return Dense(scale, root.to(scale.dtype))
    chosen = stretch.log().abs().topk(min(_RANK, stretch.shape[-1])).indices
    vectors = vectors.take_along_dim(chosen.unsqueeze(1), dim=2)
    change = vectors * (stretch.gather(1, chosen) - 1).unsqueeze(1)
    return LowRank(scale, vectors.to(scale.dtype), change.mT.contiguous().to(scale.dtype))


def _usable(scale: Tensor, otherwise: Tensor) -> Tensor:
    return scale.where((scale > 1 / _SCALE_LIMIT) & (scale < _SCALE_LIMIT), otherwise)


def _geometric_mean(draws: Tensor, gradients: Tensor) -> Tensor:
    """The Σ for which Σ · cov(gradients) · Σ = cov(draws). It is 1 where neither has varied."""
    first, second = (_ridged(rows.mT @ rows, _RIDGE) for rows in (draws, gradients))
    root, inverse_root = _function(second, torch.sqrt), _function(second, torch.rsqrt)
    return inverse_root @ _function(root @ first @ root, torch.sqrt) @ inverse_root


def _shrunk(draws: Tensor, dim: int) -> Tensor:
    """Their covariance. With fewer draws than dimensions, only its large part can be believed."""
    count = draws.shape[1]
    if count < 2 * dim:
        noise = (1 + (dim / count) ** 0.5) ** 2
        return _function(draws.mT @ draws, lambda values: (values / noise).clamp(min=1))
    return _ridged(draws.mT @ draws, 0.005 / count)


def _ridged(matrix: Tensor, ridge: float) -> Tensor:
    matrix.diagonal(dim1=-2, dim2=-1).add_(ridge)
    return matrix


def _function(matrix: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * function(values.clamp(min=_RIDGE**2)).unsqueeze(-2)) @ vectors.mT
