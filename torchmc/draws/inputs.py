"""A model's inputs, from a tensor, an array or a loader."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

from torch import nn
from torch.utils import data

from torchmc.targets.data import DATASET_BATCH
from torchmc.tensors import as_tensor

_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def batches(x: Any, inputs: int | None = None) -> Iterator[Any]:
    """The inputs in `x`, batch by batch.

    A tensor or an array is one batch; so is a tuple of a model's positional arguments, or a dict
    of its keywords. A `Dataset`, a loader or another iterable gives several. Of those, a tuple or a
    list is (input,), or (inputs…, target) as for a `Posterior`,
    unless the number of `inputs` is known.
    """
    if isinstance(x, data.Dataset):
        x = data.DataLoader(x, batch_size=DATASET_BATCH)
    if isinstance(x, data.DataLoader):
        _check_order(x)
    if isinstance(x, tuple | Mapping) or _is_array(x):
        return iter([x])
    if not isinstance(x, Iterable) or isinstance(x, str):
        raise TypeError(f"x must be a tensor, an array or a loader, got {type(x).__name__}")
    return (_without_target(batch, inputs) for batch in x)


def arguments_for(model: nn.Module, batch: Any) -> tuple[list[Any], dict[str, Any]]:
    """A batch as arguments on the model's device, with floats in the model's dtype."""
    like = next(param for param in model.parameters() if param.is_floating_point())

    def convert(value: Any) -> Any:
        if not _is_array(value):
            return value
        tensor = as_tensor(value)
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else tensor.dtype)

    if isinstance(batch, Mapping):
        return [], {key: convert(value) for key, value in batch.items()}
    return list(map(convert, batch if isinstance(batch, tuple) else [batch])), {}


def _without_target(batch: Any, inputs: int | None) -> Any:
    if not isinstance(batch, tuple | list):
        return batch
    given = tuple(batch[: inputs or max(1, len(batch) - 1)])
    return given if len(given) > 1 else given[0]


def _is_array(x: Any) -> bool:
    if isinstance(x, list) and x:
        return isinstance(x[0], Number) or (isinstance(x[0], list) and _is_array(x[0]))
    return hasattr(x, "__array__")


def _check_order(loader: data.DataLoader[Any]) -> None:
    """Results line up with the data set only if every row comes, in order."""
    source = loader if loader.batch_sampler is None else loader.batch_sampler
    if getattr(source, "drop_last", False):
        raise ValueError("this loader would lose its last rows: make one with drop_last=False")
    sampler = getattr(source, "sampler", None)
    if isinstance(sampler, _SHUFFLERS) or getattr(sampler, "shuffle", False):
        raise ValueError(
            "this loader shuffles, so results would not line up with its rows: make one with "
            "shuffle=False"
        )
