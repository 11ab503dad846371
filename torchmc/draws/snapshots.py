"""Copies of a model's parameters and buffers, on the CPU and free of any graph."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from torchmc import shards
from torchmc.draws.room import CHECK_BYTES, check_room
from torchmc.errors import SamplingError
from torchmc.targets.hierarchy import SUFFIX
from torchmc.targets.lending import named_tensors
from torchmc.tensors import spaced

Snapshot = dict[str, Tensor]
"""Values by the module's own names. Snapshots share the tensors that did not change."""
Marks = Mapping[str, list[float]]

_MOST_FROZEN_BYTES = 1 << 24
_MARK_SIZE = 7


class Snapshots:
    """Takes snapshots of one model. What the sampler does not move is copied only if it changed.

    Frozen weights that are large, as under LoRA, are left to the model: `marks` has a few elements
    of each, by which to know them again. A rank that `only_helps` to gather shards copies nothing.
    """

    def __init__(self, model: nn.Module, only_helps: bool = False) -> None:
        self._model, self._only_helps = model, only_helps
        self._last: Snapshot = {}
        self._versions: dict[str, tuple[int, int]] = {}
        self._unchecked = CHECK_BYTES
        live = named_tensors(model)
        self.marks = marks_of({name: t for name, t in live.items() if _is_frozen(t)})
        self._note_versions(live)

    def take(
        self, sampled: Mapping[Tensor, Tensor], precisions: Mapping[Tensor, Tensor]
    ) -> Snapshot:
        """Given the values of the parameters that the sampler moves, and any prior precisions."""
        live = named_tensors(self._model)
        moved = [n for n in self.marks if self._versions[n] != _version(live[n])]
        if any(live[n].requires_grad for n in self.marks) or unlike(self.marks, live, moved):
            raise SamplingError(
                "frozen weights have been changed or unfrozen. They were too large to copy, so the "
                "draws so far need the model as it was. Make a new sampler, and record anew."
            )
        held = {name: tensor for name, tensor in live.items() if name not in self.marks}
        changed = {
            name: sampled.get(tensor, tensor)
            for name, tensor in held.items()
            if tensor in sampled or not self._unchanged(name, tensor)
        }
        size = sum(tensor.nbytes for tensor in changed.values()) * (not self._only_helps)
        self._unchecked += size
        if self._unchecked >= CHECK_BYTES:
            check_room(size, SamplingError)
            self._unchecked = 0
        self._last = {n: self._copy(changed[n]) if n in changed else self._last[n] for n in held}
        self._note_versions(live)
        return self._last | {
            name + SUFFIX: precisions[tensor].to("cpu", copy=True)
            for name, tensor in held.items()
            if tensor in precisions
        }

    def _copy(self, tensor: Tensor) -> Tensor:
        value = shards.whole(tensor)
        return (value.new_empty(0) if self._only_helps else value).to("cpu", copy=True)

    def _note_versions(self, live: Snapshot) -> None:
        self._versions = {name: _version(t) for name, t in live.items() if _is_frozen(t)}

    def _unchanged(self, name: str, tensor: Tensor) -> bool:
        if name not in self._last:
            return False
        # Frozen weights can be too large to read at each draw. Buffers must be read: BatchNorm
        # writes them without a change of version.
        if _is_frozen(tensor):
            return self._versions.get(name) == _version(tensor)
        is_plain = tensor.layout is torch.strided and not shards.is_sharded(tensor)
        return is_plain and torch.equal(tensor.cpu(), self._last[name])


def marks_of(frozen: Snapshot) -> Marks:
    """There are none if these weights are small enough to be kept with the draws."""
    is_large = sum(tensor.nbytes for tensor in frozen.values()) > _MOST_FROZEN_BYTES
    return {name: mark(tensor).tolist() for name, tensor in frozen.items() if is_large}


def unlike(marks: Marks, live: Snapshot, names: Iterable[str]) -> list[str]:
    """Those of the names whose tensors do not bear their marks, in their own precision."""

    def bears_mark(name: str) -> bool:
        found = mark(live[name])
        return torch.equal(found, found.new_tensor(marks[name]))

    return [name for name in names if name not in live or not bears_mark(name)]


def mark(tensor: Tensor) -> Tensor:
    value = shards.whole(tensor)
    return value.take(spaced(value.numel(), _MARK_SIZE).to(value.device)).cpu().nan_to_num()


def _is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _version(tensor: Tensor) -> tuple[int, int]:
    return shards.local(tensor).data_ptr(), tensor._version
