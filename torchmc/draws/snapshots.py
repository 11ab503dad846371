"""Copies of a model's parameters and buffers, on the CPU and free of any graph."""

from collections.abc import Mapping

import psutil
import torch
from torch import Tensor, nn

from torchmc.errors import SamplingError
from torchmc.targets.hierarchy import SUFFIX
from torchmc.targets.lending import named_tensors

Snapshot = dict[str, Tensor]
"""Values by the module's own names. Snapshots share the tensors that did not change."""

_CHECK_BYTES = 1 << 24
"""Memory taken between two looks at what is left."""


def check_room(
    needed: int,
    error: type[Exception],
    remedy: str = "Hold fewer, with a smaller keep= or a larger thin=.",
) -> None:
    """Raise `error` unless that many more bytes fit in memory, with a tenth of it to spare."""
    available = psutil.virtual_memory().available
    if needed > 0.9 * available - 4 * _CHECK_BYTES:
        raise error(
            f"the draws would take {needed / 1e9:.3g} GB more, and {available / 1e9:.3g} GB of "
            f"memory is free. {remedy}"
        )


class Snapshots:
    """Takes snapshots of one model. What the sampler does not move is copied only if it changed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._last: Snapshot = {}
        self._versions: dict[str, tuple[int, int]] = {}
        self._unchecked = _CHECK_BYTES

    def take(
        self, sampled: Mapping[Tensor, Tensor], precisions: Mapping[Tensor, Tensor]
    ) -> Snapshot:
        """Given the values of the parameters that the sampler moves, and any prior precisions."""
        live = named_tensors(self._model)
        changed = {
            name: sampled.get(tensor, tensor)
            for name, tensor in live.items()
            if tensor in sampled or not self._unchanged(name, tensor)
        }
        size = sum(tensor.nbytes for tensor in changed.values())
        self._unchecked += size
        if self._unchecked >= _CHECK_BYTES:
            check_room(size, SamplingError)
            self._unchecked = 0
        self._last = {
            name: changed[name].detach().to("cpu", copy=True)
            if name in changed
            else self._last[name]
            for name in live
        }
        self._versions = {name: _version(t) for name, t in live.items() if _is_frozen(t)}
        return self._last | {
            name + SUFFIX: precisions[tensor].to("cpu", copy=True)
            for name, tensor in live.items()
            if tensor in precisions
        }

    def _unchanged(self, name: str, tensor: Tensor) -> bool:
        if name not in self._last:
            return False
        # Frozen weights can be too large to read at each draw. Buffers must be read: BatchNorm
        # writes them without a change of version.
        if _is_frozen(tensor):
            return self._versions.get(name) == _version(tensor)
        return tensor.layout is torch.strided and torch.equal(tensor.cpu(), self._last[name])


def _is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _version(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor._version
