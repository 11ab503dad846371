"""Fits an RBM by contrastive divergence (Hinton 2002), or its persistent form (Tieleman 2008).

The gradient is centred (Montavon and Müller 2012): it is that of the same model with each unit
measured from its mean. Without that, digits that are black on white are learnt far worse than the
same ones white on black.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm.auto import tqdm

from torchmc.models.layers import Layers
from torchmc.tensors import as_tensor

_FEWEST_EPOCHS, _FEWEST_UPDATES = 10, 5000
_BATCH_SIZE = 64
_ROWS_AT_ONCE = 4096


class Examples:
    """Training data in batches. `convert` checks one, and makes it [rows, visible].

    A pass is made at once, so that bad data is refused before any training.
    """

    def __init__(
        self, data: Any, batch_size: int | None, convert: Callable[[Any], Tensor], seed: int
    ) -> None:
        self._convert, self._generator = convert, torch.Generator().manual_seed(seed)
        if isinstance(data, DataLoader) and batch_size is not None:
            raise ValueError("a DataLoader has its own batch_size")
        self.batch_size = batch_size or _BATCH_SIZE
        if isinstance(data, Dataset):
            shuffle = not isinstance(data, IterableDataset)
            data = DataLoader(data, self.batch_size, shuffle, generator=self._generator)
        self._data = data if isinstance(data, DataLoader) else as_tensor(data).detach()
        if isinstance(self._data, Tensor) and self._data.ndim < 2:
            raise ValueError(f"data must be [rows, …], got shape {list(self._data.shape)}")
        sizes, total, squares = [], torch.zeros(()), torch.zeros(())
        for batch in self._batches(_ROWS_AT_ONCE, shuffle=False):
            sizes.append(len(batch))
            total, squares = total + batch.sum(0).double(), squares + batch.square().sum(0).double()
        if not (rows := sum(sizes)):
            raise ValueError("the data holds no rows")
        self.rows, self.mean, self.mean_square = rows, total / rows, squares / rows
        self.binary = torch.equal(total, squares)
        loaded = isinstance(data, DataLoader)
        self.batch_size = max(sizes) if loaded else min(rows, self.batch_size)
        self.count = len(sizes) if loaded else -(-rows // self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        return self._batches(self.batch_size, shuffle=True)

    def _batches(self, size: int, shuffle: bool) -> Iterator[Tensor]:
        data = self._data
        if isinstance(data, DataLoader):
            for item in data:
                yield self._convert(item[0] if isinstance(item, tuple | list) else item)
        elif not shuffle:
            yield from map(self._convert, data.split(size))
        else:
            order = torch.randperm(len(data), generator=self._generator, device="cpu")
            # Many batches are converted together, which costs fewer calls and fewer waits.
            for index in order.to(data.device).split(size * max(1, _ROWS_AT_ONCE // size)):
                yield from self._convert(data.index_select(0, index)).split(size)


def train(
    layers: Layers,
    examples: Examples,
    epochs: int | None,
    lr: float,
    weight_decay: float,
    steps: int,
    persistent: bool,
    progress: bool,
) -> None:
    """In place, by stochastic gradient ascent at a rate that falls linearly to zero."""
    epochs = epochs or max(_FEWEST_EPOCHS, math.ceil(_FEWEST_UPDATES / examples.count))
    total, done, chains = epochs * examples.count, 0, None
    center = examples.mean.to(layers.weight)
    with tqdm(total=total, desc="Fitting", unit="batch", disable=not progress) as bar:
        for _ in range(epochs):
            for batch in examples:
                data = batch if examples.binary else layers.observed(batch)
                rate = lr * max(0, 1 - done / total)
                if chains is None or not persistent:
                    chains = layers.hidden(data)
                # Every row has the same weight, in a short batch too.
                chains = _update(layers, data, center, chains, steps, rate / examples.batch_size)
                if weight_decay:
                    layers.weight.mul_(1 - rate * weight_decay * len(data) / examples.batch_size)
                done += 1
                bar.update()


def _update(
    layers: Layers, data: Tensor, center: Tensor, hidden: Tensor, steps: int, rate: float
) -> Tensor:
    """Towards the data's statistics and away from the chains'. Returns their new hidden units."""
    for _ in range(steps - 1):
        hidden = layers.hidden(layers.visible(hidden))
    visible = torch.cat([data, layers.visible(hidden)])
    logits, rows = layers.up(visible), len(data)
    hidden = layers.switch(logits[rows:].clone())
    shares = visible.new_full((len(visible),), -rate * rows / len(hidden))
    shares[:rows] = rate
    chances = logits.sigmoid_()
    hidden_center = chances.mean(0)
    pulls = chances.sub_(hidden_center).mul_(shares.unsqueeze(1))
    # The visible units are centred afterwards, so that the product's can stay binary.
    layers.units.add_product(layers.weight.T, visible.T, pulls).addr_(
        center, pulls.sum(0), alpha=-1
    )
    visible -= center
    layers.visible_bias.addmv_(visible.T, shares.addmv_(pulls, hidden_center, alpha=-1))
    layers.hidden_bias.addmv_(pulls.T, 1 - visible @ center)
    return hidden
