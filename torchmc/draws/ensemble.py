"""Runs a model under each of a fixed set of draws."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchmc.draws.snapshots import Snapshot, named_tensors
from torchmc.targets.inputs import arguments_for

Result = TypeVar("Result")
Outputs = Iterator[tuple[Tensor, float]]
"""One batch's output under each draw, with the draw's weight."""


@dataclass(frozen=True)
class Ensemble:
    """Lends the draws to the user's own model, in eval mode, and leaves it as it was.

    Swapping the tensors' data works for every module that trains, which neither a deep copy nor
    `torch.func.functional_call` does.
    """

    model: nn.Module
    snapshots: Sequence[Snapshot]
    weights: Sequence[float]

    def reduce(
        self,
        batches: Iterable[Any],
        reducer: Callable[[Outputs], Sequence[Tensor]],
        transform: Callable[[Any], Any] | None = None,
    ) -> list[Tensor]:
        """Reduce each batch's outputs over the draws, and join each result along its rows."""
        results = []
        with self._borrowed() as load, torch.no_grad():
            for batch in batches:
                results.append(reducer(self._outputs(batch, load, transform)))
        if not results:
            raise ValueError("x holds no batches")
        return [
            parts[0] if len(parts) == 1 else torch.cat(parts)
            for parts in zip(*results, strict=True)
        ]

    def _outputs(
        self, batch: Any, load: Callable[[Snapshot], None], transform: Callable[[Any], Any] | None
    ) -> Outputs:
        args, kwargs = arguments_for(self.model, batch)
        for snapshot, weight in zip(self.snapshots, self.weights, strict=True):
            load(snapshot)
            # A model that starts with an in-place layer would change the input for the next draw.
            output = self.model(*map(_copied, args), **{k: _copied(v) for k, v in kwargs.items()})
            output = output if transform is None else transform(output)
            if not isinstance(output, Tensor):
                raise TypeError(
                    f"predictions need a tensor, got {type(output).__name__}. Pass transform= to "
                    "pick one from the model's output."
                )
            yield output, weight

    @contextmanager
    def _borrowed(self) -> Iterator[Callable[[Snapshot], None]]:
        live = named_tensors(self.model)
        own = {name: tensor.data for name, tensor in live.items()}
        modes = {module: module.training for module in self.model.modules()}
        loaded: Snapshot = {}

        def load(snapshot: Snapshot) -> None:
            for name, value in snapshot.items():
                if loaded.get(name) is not value:
                    live[name].data = value.to(own[name].device, own[name].dtype, copy=True)
            loaded.update(snapshot)

        if missing := [name for name in self.snapshots[0] if name not in live]:
            raise ValueError(f"the model no longer has {missing[:3]}, which the draws hold")
        try:
            self.model.eval()
            yield load
        finally:
            for name, tensor in live.items():
                tensor.data = own[name]
            for module, training in modes.items():
                module.training = training


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
