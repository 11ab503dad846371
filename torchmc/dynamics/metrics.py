"""Each chain's estimate L·Lᵀ of the target's covariance, applied through its factor L.

Momenta and random steps are standard normal. `push` turns one into a move of the position, L·p, and
`pull` turns a gradient into a force on it, Lᵀ·g. So no metric is ever inverted.
A metric for one chain serves any number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Diagonal(NamedTuple):
    """L = diag(scale), with `scale` [chains, dim]."""

    scale: Tensor

    def push(self, momentum: Tensor) -> Tensor:
        return self.scale * momentum

    def pull(self, gradient: Tensor) -> Tensor:
        return self.scale * gradient


class Dense(NamedTuple):
    """L = diag(scale)·root, with `root` symmetric and [chains, dim, dim]."""

    scale: Tensor
    root: Tensor

    def push(self, momentum: Tensor) -> Tensor:
        return self.scale * self._mix(momentum)

    def pull(self, gradient: Tensor) -> Tensor:
        return self._mix(self.scale * gradient)

    def _mix(self, vector: Tensor) -> Tensor:
        return torch.bmm(_by_chain(vector, self.root), self.root).view(vector.shape)


class LowRank(NamedTuple):
    """L = diag(scale)·(I + basis·stretch), of [chains, dim, rank] and [chains, rank, dim]."""

    scale: Tensor
    basis: Tensor
    stretch: Tensor

    def push(self, momentum: Tensor) -> Tensor:
        return self.scale * self._mix(momentum)

    def pull(self, gradient: Tensor) -> Tensor:
        return self._mix(self.scale * gradient)

    def _mix(self, vector: Tensor) -> Tensor:
        row = _by_chain(vector, self.basis)
        return torch.baddbmm(row, torch.bmm(row, self.basis), self.stretch).view(vector.shape)


Metric = Diagonal | Dense | LowRank


def from_tensors(tensors: Sequence[Tensor]) -> Metric:
    """The metric that `list(metric)` came from."""
    return (Diagonal, Dense, LowRank)[len(tensors) - 1](*tensors)


def _by_chain(vectors: Tensor, matrices: Tensor) -> Tensor:
    return vectors.reshape(len(matrices), -1, vectors.shape[-1])
