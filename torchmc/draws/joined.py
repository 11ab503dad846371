"""The chains of several stores, as one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc.draws.origin import Origin
from torchmc.draws.snapshots import Snapshot
from torchmc.draws.stores import Repeatable, Store


class Joined(Store):
    """Each is cut to the length of the shortest, and weighs in by its number of chains."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores

    @property
    def shape(self) -> tuple[int, int]:
        chains, draws = zip(*(store.shape for store in self._stores), strict=True)
        return sum(chains), min(draws)

    @property
    def names(self) -> list[str]:
        return self._stores[0].names

    @property
    def origin(self) -> Origin:
        origins = [store.origin for store in self._stores]
        return origins[0]._replace(
            keys=[key for origin in origins for key in origin.keys],
            last_error=next(filter(None, (origin.last_error for origin in origins)), None),
            approximate=any(origin.approximate for origin in origins),
        )

    def is_constant(self, name: str) -> bool:
        if not all(store.is_constant(name) for store in self._stores):
            return False
        first, *rest = (store.first()[name] for store in self._stores)
        return all(torch.equal(first, value) for value in rest)

    def table(self, name: str, elements: Tensor | None = None) -> Tensor:
        return self._cut(store.table(name, elements) for store in self._stores)

    def stats(self) -> dict[str, Tensor]:
        each = [store.stats() for store in self._stores]
        shared = [name for name in each[0] if all(name in stats for stats in each)]
        return {name: self._cut(stats[name] for stats in each) for name in shared}

    def snapshots(self) -> Iterable[Snapshot]:
        length = self.shape[1]
        parts = [(store.shape[1], store.snapshots()) for store in self._stores]

        def read() -> Iterator[Snapshot]:
            for own, snapshots in parts:
                yield from (s for index, s in enumerate(snapshots) if index % own < length)

        return Repeatable(read)

    def weights(self) -> Tensor:
        parts = [store.weights()[:, : self.shape[1]] for store in self._stores]
        return torch.cat([part * (len(part) / part.sum()) for part in parts])

    def flush(self) -> None:
        for store in self._stores:
            store.flush()

    def _cut(self, tables: Iterable[Tensor]) -> Tensor:
        return torch.cat([table[:, : self.shape[1]] for table in tables])


def joined(stores: Sequence[Store]) -> Store:
    """They are checked to be independent chains of one model."""
    keys = [key for store in stores for key in store.origin.keys]
    if len(set(keys)) < len(keys) or len(set(map(id, stores))) < len(stores):
        raise ValueError(
            "some of these chains shared their noise, so they are not independent, and R-hat and "
            "the errors would flatter them. Give each run its own seed= or chain=."
        )
    forms = [
        ({name: value.shape for name, value in store.first().items()}, store.origin.marks)
        for store in stores
    ]
    if any(form != forms[0] for form in forms):
        raise ValueError(
            "these draws are not all of one model: their names, shapes or frozen weights differ"
        )
    for what in ("likelihood", "posterior", "probe"):
        stated = [own for store in stores if (own := getattr(store.origin, what))]
        if not all(_agree(own, stated[0]) for own in stated):
            raise ValueError(
                "these chains are not of one posterior: they differ in their data, likelihood, "
                "prior, num_data or temperature. Use each by itself; a stored one is a folder "
                "part-N."
            )
    return Joined(stores) if len(stores) > 1 else stores[0]


def _agree(first: Any, second: Any) -> bool:
    """Numbers may differ by rounding."""
    return np.allclose(first, second, rtol=3e-6) if isinstance(first, list) else first == second
