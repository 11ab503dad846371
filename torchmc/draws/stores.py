"""Where draws are held: in a list that grows, or in tables."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from torchmc.draws.snapshots import Snapshot


class Store(Protocol):
    """Draws go chain by chain."""

    @property
    def shape(self) -> tuple[int, int]:
        """(chains, draws)."""

    @property
    def names(self) -> list[str]: ...

    def is_constant(self, name: str) -> bool: ...

    def table(self, name: str, elements: Tensor | None = None) -> Tensor:
        """[chains, draws, *shape], or [chains, draws, elements] of the flattened value.

        It may be the store's own memory.
        """

    def snapshots(self) -> Sequence[Snapshot]: ...

    def weights(self) -> list[float]:
        """On any scale."""


class Recording:
    """One chain, which grows a snapshot at a time."""

    def __init__(self) -> None:
        self._snapshots: list[Snapshot] = []
        self._weights: list[float] = []

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self._snapshots)

    @property
    def names(self) -> list[str]:
        return list(self._snapshots[0]) if self._snapshots else []

    def append(self, snapshot: Snapshot, weight: float) -> None:
        self._snapshots.append(snapshot)
        self._weights.append(weight)

    def retain(self, kept: slice) -> None:
        """Drop all draws but these."""
        self._snapshots, self._weights = self._snapshots[kept], self._weights[kept]

    def is_constant(self, name: str) -> bool:
        first, *rest = (snapshot[name] for snapshot in self._snapshots)
        return bool(rest) and all(value is first for value in rest)

    def table(self, name: str, elements: Tensor | None = None) -> Tensor:
        values = [_picked(snapshot[name], elements) for snapshot in self._snapshots]
        if self.is_constant(name):
            return values[0].expand(*self.shape, *values[0].shape)
        return torch.stack(values).unsqueeze(0)

    def snapshots(self) -> Sequence[Snapshot]:
        return list(self._snapshots)

    def weights(self) -> list[float]:
        return list(self._weights)


class Stacked(Sequence[Snapshot]):
    """Chains of equal length and weight. `values` are [chains, draws, *shape]."""

    def __init__(self, values: dict[str, Tensor], constants: Snapshot) -> None:
        self._values, self._constants = values, constants
        chains, draws = next(iter(values.values())).shape[:2]
        self.shape = chains, draws
        self.names = [*values, *constants]

    def __len__(self) -> int:
        return self.shape[0] * self.shape[1]

    def __getitem__(self, index: int) -> Snapshot:  # type: ignore[override]
        at = divmod(range(len(self))[index], self.shape[1])
        return {name: table[at] for name, table in self._values.items()} | self._constants

    def __iter__(self) -> Iterator[Snapshot]:
        for chain in zip(*self._values.values(), strict=True):
            for values in zip(*chain, strict=True):
                yield dict(zip(self._values, values, strict=True)) | self._constants

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def table(self, name: str, elements: Tensor | None = None) -> Tensor:
        if name in self._constants:
            value = _picked(self._constants[name], elements)
            return value.expand(*self.shape, *value.shape)
        table = self._values[name]
        return table if elements is None else table.reshape(*self.shape, -1)[..., elements]

    def snapshots(self) -> Sequence[Snapshot]:
        return self

    def weights(self) -> list[float]:
        return [1.0] * len(self)


def _picked(value: Tensor, elements: Tensor | None) -> Tensor:
    return value if elements is None else value.take(elements)
