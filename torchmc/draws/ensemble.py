"""Runs a model under each of a fixed set of draws."""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchmc import shards
from torchmc.draws import stacking
from torchmc.draws.inputs import arguments_for
from torchmc.draws.snapshots import Marks, Snapshot, unlike
from torchmc.targets.lending import borrowed, named_tensors
from torchmc.tensors import logits_of

Outputs = Iterator[tuple[Tensor, float]]
"""One batch's output under each draw, with the draw's weight."""


@dataclass(frozen=True)
class Ensemble:
    """Lends the draws to the user's own model. `others` names their values that are not its.

    `inputs` is the number of its positional arguments, if that is known.
    """

    model: nn.Module
    snapshots: Iterable[Snapshot]
    weights: Sequence[float]
    others: Collection[str]
    marks: Marks
    inputs: int | None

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

    def check(self) -> None:
        """Raise unless the model can take these draws."""
        live, first = named_tensors(self.model), next(iter(self.snapshots))
        if any(map(shards.is_sharded, live.values())):
            raise ValueError("a sharded model cannot predict: pass a whole one to draws.using")
        if missing := [name for name in first if name not in live and name not in self.others]:
            raise ValueError(f"the model no longer has {missing[:3]}, which the draws hold")
        for name, param in self.model.named_parameters():
            if name in first and first[name].shape != param.shape:
                raise ValueError(
                    f"the draws of {name!r} have shape {list(first[name].shape)}, and the model's "
                    f"has {list(param.shape)}: they are of another model"
                )
        if changed := unlike(self.marks, live, self.marks):
            raise ValueError(
                f"the draws leave frozen weights to the model, and its {changed[:3]} are not those "
                "that they were made with. Pass the same pretrained model to draws.using or load."
            )

    def _outputs(
        self, batch: Any, load: Callable[[Snapshot], None], transform: Callable[[Any], Any] | None
    ) -> Outputs:
        args, kwargs = arguments_for(self.model, batch)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        # Each whole number may stand for a token, and so for a row.
        sizes = (t.shape[:-1] if t.is_floating_point() else t.shape for t in tensors)
        rows = max(map(math.prod, sizes), default=sys.maxsize)

        def forward(model: Callable[..., Any]) -> Any:
            # A model that starts with an in-place layer would change the input for the next draw.
            return model(*map(_copied, args), **{k: _copied(v) for k, v in kwargs.items()})

        found = stacking.outputs(self.model, self.snapshots, load, forward, rows)
        for output, weight in zip(found, self.weights, strict=True):
            output = logits_of(output if transform is None else transform(output))
            if not isinstance(output, Tensor):
                raise TypeError(
                    f"predictions need a tensor, got {type(output).__name__}. Pass transform= to "
                    "pick one from the model's output."
                )
            yield output.detach(), weight

    @contextmanager
    def _borrowed(self) -> Iterator[Callable[[Snapshot], None]]:
        self.check()
        with borrowed(self.model) as live:
            forms = {name: (tensor.device, tensor.dtype) for name, tensor in live.items()}
            loaded: Snapshot = {}
            self.model.requires_grad_(False)

            def load(snapshot: Snapshot) -> None:
                for name, value in snapshot.items():
                    if name in live and loaded.get(name) is not value:
                        live[name].data = value.to(*forms[name], copy=True)
                loaded.update(snapshot)

            yield load


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
