"""Runs a small model on many draws in one call, where that gives what single calls do."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchmc.draws.snapshots import Snapshot
from torchmc.exclusive import quietly
from torchmc.targets.lending import has_hooks, named_tensors

_MOST_TERMS = 1 << 23
"""Weights times rows times draws, in one call."""
_FEWEST_ROWS = 8
"""With fewer, the copies of the weights are what costs time and memory."""
_FEWEST_DRAWS, _MOST_DRAWS = 16, 512

Forward = Callable[[Callable[..., Any]], Any]
"""Calls the model, or a stand-in for it, on the batch."""


def outputs(
    model: nn.Module,
    snapshots: Iterable[Snapshot],
    load: Callable[[Snapshot], None],
    forward: Forward,
    rows: int,
) -> Iterator[Any]:
    """One for each snapshot, which `load` puts into the model."""

    def alone(snapshot: Snapshot) -> Any:
        load(snapshot)
        with torch.enable_grad():  # The model itself may take a derivative.
            return forward(model)

    live, remaining = named_tensors(model), iter(snapshots)
    terms = max(rows, _FEWEST_ROWS) * sum(map(Tensor.numel, live.values()))
    width = min(_MOST_DRAWS, _MOST_TERMS // max(1, terms))
    stacks = width >= _FEWEST_DRAWS and not has_hooks(model)
    while stacks and (chunk := list(itertools.islice(remaining, width))):
        yield (first := alone(chunk[0]))
        found = None
        if len(chunk) >= _FEWEST_DRAWS and type(first) is Tensor and first.is_floating_point():
            # A weight that the model reaches by some other name then shows in the result.
            real = {n: v for n, v in chunk[0].items() if v.is_floating_point()}
            load({name: torch.full_like(value, math.nan) for name, value in real.items()})
            found = _together(model, live, chunk, forward, first)
        stacks = found is not None
        if found is None:
            yield from map(alone, chunk[1:])
            continue
        for snapshot, output in zip(chunk[1:], found[1:], strict=True):
            load(snapshot)  # A transform or a likelihood may read the model.
            yield output
    yield from map(alone, remaining)


def _together(
    model: nn.Module, live: Snapshot, chunk: list[Snapshot], forward: Forward, first: Tensor
) -> Tensor | None:
    def one(values: Snapshot) -> Any:
        return forward(
            lambda *args, **kwargs: torch.func.functional_call(model, values, args, kwargs)
        )

    names = [name for name in chunk[0] if name in live]
    try:
        stacked = {n: torch.stack([own[n] for own in chunk]).to(live[n]) for n in names}
        with quietly():
            found = torch.vmap(one)(stacked)
        slack = 64 * torch.finfo(first.dtype).eps * first.abs().max()
        return found if (found[0] - first).abs().max() <= slack else None
    except Exception:  # Whatever the model does, single calls can still run it.
        return None
