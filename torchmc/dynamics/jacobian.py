"""log |∂(x', v')/∂(x, v)| of a map that treats each chain's row alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Map = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_LARGEST = 512


class Jacobian:
    """At (x, v), over the columns of x that `real_x` marks, and over v if it is real."""

    def __init__(self, function: Map, x: Tensor, v: Tensor, real_x: Tensor, real_v: bool) -> None:
        self._function, self._x, self._v, self._parts = function, x, v, 1 + real_v
        self._columns = torch.cat([real_x, real_x.new_ones(v[0].numel() * real_v)]).nonzero()[:, 0]

    @torch.inference_mode(False)
    def by_autograd(self) -> Tensor:
        if len(self._columns) > _LARGEST:
            raise ValueError(f"a map of over {_LARGEST} numbers needs its log_jacobian=")
        inputs = self._x.clone(), self._v.clone()
        leaves = [tensor.requires_grad_() for tensor in inputs[: self._parts]]
        # A map that autograd cannot follow at all gets a slope of zero.
        outputs = self._flat(self._function(*inputs)) + 0 * self._flat(leaves)
        totals = outputs[:, self._columns.clone()].sum(0)
        return self._volume(
            [self._flat(torch.autograd.grad(t, leaves, None, True)) for t in totals]
        )

    def by_differences(self) -> Tensor:
        """[2, chains], with a relative step and an absolute one. It is NaN for too large a map."""
        start = self._flat((self._x, self._v))
        if len(self._columns) > _LARGEST:
            return start.new_full((2, len(start)), torch.nan)
        estimates = []
        for step in (start.abs(), 1 + start.abs()):
            rows = []
            for column in self._columns:
                shift = torch.zeros_like(start)
                shift[:, column] = step[:, column] * torch.finfo(start.dtype).eps ** (1 / 3)
                change = self._at(start + shift) - self._at(start - shift)
                rows.append(change / (2 * shift[:, column, None]))
            estimates.append(self._volume(rows))
        return torch.stack(estimates)

    def _at(self, flat: Tensor) -> Tensor:
        x, v = flat.tensor_split([self._x.shape[1]], dim=1)
        v = v.reshape(self._v.shape) if self._parts == 2 else self._v
        return self._flat(self._function(x, v)).detach()

    def _flat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.reshape(len(part), -1) for part in parts[: self._parts]], dim=1)

    def _volume(self, rows: list[Tensor]) -> Tensor:
        if not rows:
            return torch.zeros_like(self._x[:, 0], dtype=torch.float64)
        return torch.stack(rows, dim=1)[..., self._columns].double().slogdet().logabsdet
