"""An RBM's training data, from a tensor, an array, a `Dataset` or a `DataLoader`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

_BATCH_SIZE = 64
_ROWS_AT_ONCE = 4096


class Examples:
    """Batches of [rows, visible], divided by `unit`. `convert` checks one, and gives it that form.

    A first pass finds each column's `mean` and `std`, and refuses bad data before any training.
    """

    def __init__(
        self, data: Any, batch_size: int | None, convert: Callable[[Any], Tensor], seed: int
    ) -> None:
        self._convert, self._generator = convert, torch.Generator().manual_seed(seed)
        self.batch_size = batch_size or _BATCH_SIZE
        self.unit: Tensor | None = None
        if isinstance(data, DataLoader):
            _check_loader(data, batch_size)
        elif isinstance(data, Dataset):
            shuffle = not isinstance(data, IterableDataset)
            data = DataLoader(data, self.batch_size, shuffle, generator=self._generator)
        self._data = data if isinstance(data, DataLoader) else _table(data)
        sizes = self._survey()
        self.count = len(sizes)
        if isinstance(data, DataLoader):
            self.batch_size = max(sizes)
        else:
            self.batch_size = min(self.rows, self.batch_size)
            self.count = -(-self.rows // self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        batch = None
        for batch in self._batches(self.batch_size, shuffle=True):
            yield batch if self.unit is None else batch / self.unit
        if batch is None:
            raise ValueError("the data can be read only once, but training takes many passes")

    def _survey(self) -> list[int]:
        sizes: list[int] = []
        total = squares = origin = torch.zeros(())
        self.binary = True
        for batch in filter(len, self._batches(_ROWS_AT_ONCE, shuffle=False)):
            origin = origin if sizes else batch[0]
            sizes.append(len(batch))
            offsets = batch - origin
            total = total + offsets.sum(0).double()
            squares = squares + offsets.square_().sum(0).double()
            self.binary = self.binary and torch.equal(batch.round(), batch)
        if not sizes:
            raise ValueError("the data holds no rows")
        self.rows = sum(sizes)
        self.mean = origin + total / self.rows
        self.std = (squares / self.rows - (total / self.rows).square()).clamp(min=0).sqrt()
        return sizes

    def _batches(self, size: int, shuffle: bool) -> Iterator[Tensor]:
        data = self._data
        if isinstance(data, DataLoader):
            yield from (self._convert(_inputs(item)) for item in data)
        elif not shuffle:
            yield from (self._convert(data[at : at + size]) for at in range(0, len(data), size))
        else:
            order = torch.randperm(len(data), generator=self._generator, device="cpu")
            # Many batches are converted together, which costs fewer calls and fewer waits.
            for index in order.split(size * max(1, _ROWS_AT_ONCE // size)):
                if isinstance(data, Tensor):
                    yield from self._convert(data.index_select(0, index.to(data.device))).split(
                        size
                    )
                else:
                    yield from self._convert(data[index.numpy()]).split(size)


def _table(data: Any) -> Any:
    """An array stays as it is, since it may be a memory map."""
    if isinstance(data, tuple) and data and np.ndim(data[0]) > 1:
        data = data[0]
    table = data.detach().to_dense() if isinstance(data, Tensor) else np.asarray(data)
    if table.ndim < 2:
        raise ValueError(
            f"data must be a dense [rows, …], got a {type(data).__name__} of {list(table.shape)}"
        )
    return table


def _inputs(item: Any) -> Any:
    if isinstance(item, Mapping):
        raise TypeError(f"a batch must be a tensor or a tuple: have collate_fn pick from {[*item]}")
    return item[0] if isinstance(item, tuple | list) else item


def _check_loader(loader: DataLoader[Any], batch_size: int | None) -> None:
    if batch_size is not None:
        raise ValueError("a DataLoader has its own batch_size")
    if loader.drop_last and not isinstance(loader.sampler, RandomSampler):
        raise ValueError("this loader would never give its last rows: set drop_last=False")
