"""The one result type."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchmc.draws.averages import Moments, moments
from torchmc.draws.ensemble import Ensemble, Outputs
from torchmc.draws.predictive import Transform, predictive
from torchmc.draws.snapshots import Snapshot
from torchmc.targets.inputs import batches
from torchmc.tensors import working_dtype

_CHUNK_ELEMENTS = 1 << 20


class Draws:
    """Weighted draws of a model's parameters and buffers, held on the CPU.

    Wherever a method takes `x`, that is a tensor, an array, a `Dataset` or a loader, or a tuple or
    dict of the model's arguments. The model runs in eval mode on its own device, and is left as it
    was. `transform` is applied to its output under each draw.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._snapshots: list[Snapshot] = []
        self._weights: list[float] = []

    def __len__(self) -> int:
        """The number of draws in each chain."""
        return len(self._snapshots)

    def __repr__(self) -> str:
        return f"Draws({len(self)} of {type(self._model).__name__})"

    __iter__ = None  # Draws are reached by name.

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Tensor:
        """[chains, draws, *shape], by the module's own name for a parameter or buffer."""
        first, *rest = values = self._values(name)
        if rest and all(value is first for value in rest):
            return first.clone().expand(1, len(self), *first.shape)
        return torch.stack(values).unsqueeze(0)

    @property
    def names(self) -> list[str]:
        return list(self._snapshots[0]) if self._snapshots else []

    @property
    def weights(self) -> Tensor:
        """[chains, draws], summing to 1. They follow `lr`, so are equal while it is constant."""
        dtype = working_dtype(next(self._model.parameters()).dtype)
        return torch.tensor([self._shares()], dtype=dtype, device="cpu")

    def mean(self, name: str) -> Tensor:
        """The weighted mean."""
        return self._average(name, lambda values: values).to(self._dtype(name))

    def std(self, name: str) -> Tensor:
        """The weighted standard deviation."""
        mean = self._average(name, lambda values: values)
        variance = self._average(name, lambda values: (values - mean).square())
        return variance.sqrt().to(self._dtype(name))

    def predict(self, x: Any, transform: Transform = None) -> Moments:
        """The weighted `.mean` and `.var` of the outputs. Memory does not grow with the draws."""
        return Moments(*self._ensemble().reduce(batches(x), moments, transform))

    def predictive(self, x: Any, likelihood: Any = None, transform: Transform = None) -> Any:
        """The distribution of new targets at `x`, observation noise included.

        It has `log_prob(y)` and `log_likelihood(y)`. `Categorical()` and `Bernoulli()` add `probs`,
        `uncertainty` and scores; `Gaussian(std)` adds `mean`, `std`, `uncertainty` and `interval`.
        """
        return predictive(self._ensemble(), x, likelihood, transform)

    def outputs(self, x: Any, transform: Transform = None) -> Tensor:
        """Every draw's output, as [chains, draws, *output]."""

        def stack(outputs: Outputs) -> list[Tensor]:
            # Batches are joined along the first dimension, so the draws go last for now.
            return [torch.stack([output for output, _ in outputs]).movedim(0, -1)]

        (joined,) = self._ensemble().reduce(batches(x), stack, transform)
        return joined.movedim(-1, 0).unsqueeze(0).contiguous()

    def append(self, snapshot: Snapshot, weight: float) -> None:
        """Add a draw, with a weight on any scale."""
        self._snapshots.append(snapshot)
        self._weights.append(weight)

    def retain(self, kept: slice) -> None:
        """Drop all draws but these."""
        self._snapshots, self._weights = self._snapshots[kept], self._weights[kept]

    def _shares(self) -> list[float]:
        total = sum(self._weights)
        return [weight / total for weight in self._weights]

    def _recorded(self) -> list[Snapshot]:
        if not self._snapshots:
            raise ValueError(
                "there are no draws yet. The first comes burn_in + thin steps after the sampler's "
                "warm-up, and none is kept while the temperature or lr is zero."
            )
        return list(self._snapshots)

    def _ensemble(self) -> Ensemble:
        return Ensemble(self._model, self._recorded(), self._shares())

    def _values(self, name: str) -> list[Tensor]:
        snapshots = self._recorded()
        if name not in snapshots[0]:
            raise KeyError(f"there are no draws of {name!r}; the names are {self.names}")
        return [snapshot[name] for snapshot in snapshots]

    def _dtype(self, name: str) -> torch.dtype:
        return working_dtype(self._snapshots[0][name].dtype)

    def _average(self, name: str, function: Callable[[Tensor], Tensor]) -> Tensor:
        """In float64, a few draws at a time."""
        values = self._values(name)
        shares = torch.tensor(self._shares(), dtype=torch.float64, device="cpu")
        count = max(1, _CHUNK_ELEMENTS // max(1, values[0].numel()))
        total = torch.zeros_like(values[0], dtype=torch.float64)
        for start in range(0, len(values), count):
            chunk = torch.stack(values[start : start + count]).double()
            total += torch.tensordot(shares[start : start + count], function(chunk), dims=1)
        return total
