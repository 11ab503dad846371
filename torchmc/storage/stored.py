"""A run's committed draws, read from disk as they are needed."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc.draws.origin import Origin
from torchmc.draws.room import check_room
from torchmc.draws.snapshots import Snapshot
from torchmc.draws.stores import Repeatable, Stacked, Store, picked, repeated
from torchmc.storage import files, manifest
from torchmc.storage.manifest import Manifest


class Stored(Store):
    """A segment holds some draws of every chain. A value that it lacks is among the constants."""

    def __init__(self, folder: Path, committed: Manifest | None = None) -> None:
        self.folder = folder
        self._shapes: list[tuple[int, int]] = []
        self._count = 0
        self._varying: set[str] = set()
        self.constants: Snapshot = {}
        self.advance(committed or Manifest("", {}))

    def advance(self, committed: Manifest) -> None:
        """Take in the files that are new, each of which is checked to be whole."""
        if committed.segments and not self._shapes:
            self.constants = files.get_tree(self.folder / manifest.CONSTANTS, committed.run)
        for number in range(len(self._shapes), committed.segments):
            with files.opened(self.folder / manifest.segment(number), committed.run) as file:
                chains, draws = file.get_slice("weights").get_shape()
                self._varying.update(file.keys())
            self._shapes.append((chains, draws))
            self._count += draws
        self.manifest = committed

    @property
    def shape(self) -> tuple[int, int]:
        return self._shapes[0][0] if self._shapes else 1, self._count

    @property
    def names(self) -> list[str]:
        self.flush()
        return self.manifest.names

    @property
    def origin(self) -> Origin:
        self.flush()
        return Origin(**self.manifest.origin)

    def is_constant(self, name: str) -> bool:
        self.flush()
        return f"values/{name}" not in self._varying

    def table(self, name: str, elements: Tensor | None = None) -> Tensor:
        if self.is_constant(name):
            return picked(repeated(self.constants[name], self.shape), elements)
        pieces = (picked(piece, elements) for piece in self._pieces(name))
        first = next(pieces)
        check_room(2 * first[:, 0].nbytes * self._count, MemoryError, "Use mean, std or predict.")
        table = first.new_empty(*self.shape, *first.shape[2:])
        table[:, : (done := first.shape[1])] = first
        for piece in pieces:
            table[:, done : (done := done + piece.shape[1])] = piece
        return table

    def stats(self) -> dict[str, Tensor]:
        self.flush()
        each = [self.segment(number).stats() for number in range(len(self._shapes))]
        return {name: torch.cat([own[name] for own in each], 1) for name in next(iter(each), ())}

    def snapshots(self) -> Iterable[Snapshot]:
        self.flush()
        chains, numbers = range(self.shape[0]), range(len(self._shapes))
        return Repeatable(
            lambda: (s for c in chains for n in numbers for s in self.segment(n).chain(c))
        )

    def weights(self) -> Tensor:
        self.flush()
        parts = [torch.empty(self.shape[0], 0, dtype=torch.float64, device="cpu")]
        for file in self._files():
            parts.append(file.get_tensor("weights").clone())
        return torch.cat(parts, dim=1)

    def segment(self, number: int) -> Stacked:
        tree = files.get_tree(self.folder / manifest.segment(number), self.manifest.run, True)
        return Stacked(tree["values"], self.constants, tree["weights"], tree["stats"])

    def last(self) -> Snapshot:
        """Of the first chain."""
        self.flush()
        *_, snapshot = self.segment(len(self._shapes) - 1).chain(0)
        return snapshot

    def _files(self) -> Iterator[Any]:
        for number in range(len(self._shapes)):
            with files.opened(self.folder / manifest.segment(number), self.manifest.run) as file:
                yield file

    def _pieces(self, name: str) -> Iterator[Tensor]:
        for shape, file in zip(self._shapes, self._files(), strict=True):
            if (key := f"values/{name}") in file.keys():  # noqa: SIM118
                yield file.get_tensor(key)
            else:
                yield repeated(self.constants[name], shape)
