"""A posterior's data, from tensors, arrays, a `Dataset` or a `DataLoader`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchmc.tensors import as_tensor

Batch = tuple[Tensor, ...]
"""The model's inputs, then the targets."""
Convert = Callable[[Any], Tensor]

_HELD_BYTES = 1 << 28
"""Data up to this size is read once, and held on the model's device."""
DATASET_BATCH = 256


class Data(ABC):
    """`keywords` names the inputs, if the model takes them by keyword."""

    size: int
    keywords: list[str] | None
    batch_size: int | None = None
    """That of the user's loader."""
    held = False

    @abstractmethod
    def rows(self, index: Tensor) -> Batch:
        """The rows at `index`, whose dimensions lead in each tensor."""

    @abstractmethod
    def span(self, start: int, stop: int) -> Batch: ...

    def partition(self, batch_size: int | None) -> Sequence[Batch]:
        """Every row once. A batch is read when it is asked for."""
        return _Partition(self, batch_size or self.batch_size or self.size)

    def stream(self, batch_size: int | None) -> Iterable[Batch]:
        """As `partition`, for reading in order."""
        batches = self.partition(batch_size)
        return list(batches) if self.held else batches


def read(data: Any, convert: Convert) -> Data:
    """`convert` puts one input or target on the model's device."""
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size=DATASET_BATCH)
    if not isinstance(data, DataLoader):
        return _Columns(*_fields(data), convert)
    loaded = _Loaded(data, convert)
    batches, size = [], 0
    for batch in loaded:
        size += sum(tensor.nbytes for tensor in batch)
        batches.append(batch)
        if size > _HELD_BYTES:
            return loaded.counted()
    if not batches:
        raise ValueError("the data holds no rows")
    if len({tuple(tensor.shape[1:] for tensor in batch) for batch in batches}) > 1:
        return loaded.counted()  # Padded batch by batch.
    if not all(map(_same, batches[0], next(iter(loaded)), strict=True)):
        raise ValueError(
            "the data changes from one reading to the next, so it defines no posterior: turn off "
            "random augmentation"
        )
    columns = [torch.cat(column) for column in zip(*batches, strict=True)]
    return _Columns(columns, loaded.keywords, convert, data.batch_size)


class _Partition(Sequence[Batch]):
    def __init__(self, data: Data, batch_size: int) -> None:
        self._data, self._starts = data, range(0, data.size, batch_size)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        start = self._starts[index]
        return self._data.span(start, min(start + self._starts.step, self._data.size))


class _Columns(Data):
    """Tensors or arrays. Large ones, such as memory maps, are converted a batch at a time."""

    def __init__(
        self,
        columns: list[Any],
        keywords: list[str] | None,
        convert: Convert,
        batch_size: int | None = None,
    ) -> None:
        columns = [c if isinstance(c, Tensor) else np.asarray(c) for c in columns]
        lengths = [len(column) if column.ndim else 0 for column in columns]
        if len(set(lengths)) > 1 or not lengths[0]:
            raise ValueError(f"the inputs and targets need the same rows, but have {lengths}")
        self.size, self.keywords, self.batch_size = lengths[0], keywords, batch_size
        self.held = sum(column.nbytes for column in columns) <= _HELD_BYTES
        self._columns = list(map(convert, columns)) if self.held else columns
        self._convert = convert

    def rows(self, index: Tensor) -> Batch:
        if not self.held:
            return tuple(self._convert(column[index.numpy(force=True)]) for column in self._columns)
        flat = index.flatten()
        return tuple(c.index_select(0, flat).unflatten(0, index.shape) for c in self._columns)

    def span(self, start: int, stop: int) -> Batch:
        return tuple(self._convert(column[start:stop]) for column in self._columns)


class _Loaded(Data):
    """The rows of a loader, each once and in a fixed order, whatever it shuffles or drops."""

    def __init__(self, loader: DataLoader[Any], convert: Convert) -> None:
        self._source, self._convert = loader, convert
        self.batch_size = loader.batch_size
        self._index = _row_index(loader)
        order: dict[str, Any] = {"batch_size": loader.batch_size}
        if self._index is not None:
            self.batch_size = loader.batch_size or DATASET_BATCH
            order = {"sampler": self._index, "batch_size": self.batch_size}
        elif not isinstance(loader.dataset, IterableDataset):
            order["sampler"] = loader.sampler
        self._loader = DataLoader(
            loader.dataset,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            persistent_workers=loader.num_workers > 0,
            generator=torch.Generator(),  # Or each pass would advance the global one.
            **order,
        )

    def __iter__(self) -> Iterator[Batch]:
        return map(self._batch, self._loader)

    def counted(self) -> Data:
        self.size = sum(len(b[-1]) for b in self) if self._index is None else len(self._index)
        return self

    def stream(self, batch_size: int | None) -> Iterable[Batch]:
        return self if batch_size is None or self._index is None else self.partition(batch_size)

    def rows(self, index: Tensor) -> Batch:
        return tuple(t.unflatten(0, index.shape) for t in self._fetch(index.flatten().tolist()))

    def span(self, start: int, stop: int) -> Batch:
        return self._fetch(range(start, stop))

    def _fetch(self, rows: Iterable[int]) -> Batch:
        if self._index is None:
            raise TypeError("this method picks rows, so it needs a Dataset that is indexed by row")
        source = self._source
        return self._batch(source.collate_fn([source.dataset[self._index[row]] for row in rows]))

    def _batch(self, item: Any) -> Batch:
        columns, self.keywords = _fields(item)
        return tuple(map(self._convert, columns))


def _row_index(loader: DataLoader[Any]) -> list[int] | None:
    """The rows that a loader draws from, unless its data set is not indexed by row."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return None
    sampler = getattr(loader.batch_sampler, "sampler", None)

    def rows() -> list[int]:
        batches = loader.batch_sampler if sampler is None else [sampler]
        return sorted(int(row) for batch in batches or () for row in batch)

    with torch.random.fork_rng([]):
        index = rows()
        if index != rows():
            raise ValueError(
                "this loader's sampler picks different rows on each pass, so it defines no "
                "posterior: pass its dataset instead"
            )
    return index


def _fields(item: Any) -> tuple[list[Any], list[str] | None]:
    if isinstance(item, Mapping) and "labels" in item:
        item = {key: item[key] for key in item if key != "labels"}, item["labels"]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise TypeError(
            "data must be a tuple (inputs…, targets), or a Dataset or DataLoader of such tuples; "
            f"got {type(item).__name__}. The inputs may be one dict of the model's keywords, "
            "which may hold the targets too, as 'labels'."
        )
    if len(item) == 2 and isinstance(item[0], Mapping):
        return [*item[0].values(), item[1]], list(item[0])
    return list(item), None


def _same(first: Any, second: Any) -> bool:
    return torch.equal(as_tensor(first).nan_to_num(), as_tensor(second).nan_to_num())
