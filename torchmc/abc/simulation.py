"""A model that can be simulated, and the record of one run's simulations."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc import arguments
from torchmc.direct.batches import Batches, Source
from torchmc.dynamics.randomness import Randomness
from torchmc.targets.space import Values
from torchmc.tensors import as_tensor, shaped, widened


class Simulation:
    """Its ABC posterior is the prior, given that simulated data is within ε of the observed.

    Args:
        simulator: takes parameters [batch, *shape], or a dict of them, to data [batch, ...]. A row
            with a NaN has failed. The seed covers torch's and numpy's global generators.
        observed: one data set, with no batch dimension.
        prior: a distribution, whose draws are named "theta", or a dict of them by name.
        summary: takes data [batch, ...] to statistics [batch, ...]. By default, the data itself.
        distance: takes simulated statistics [batch, ...] and the observed ones [1, ...] to [batch].
            By default Euclidean, so the statistics should be on like scales.
        batch_size: the most rows in one call of the simulator. By default, what takes a few MB.
    """

    def __init__(
        self,
        simulator: Callable[[Any], Any],
        observed: Any,
        *,
        prior: Any,
        summary: Callable[[Tensor], Any] | None = None,
        distance: Callable[[Tensor, Tensor], Any] | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.simulator = arguments.function("simulator", simulator)
        self.summary = None if summary is None else arguments.function("summary", summary)
        self.distance = arguments.function("distance", _euclidean if distance is None else distance)
        if batch_size is not None:
            batch_size = arguments.whole("batch_size", batch_size, at_least=1)
        self.prior, self.batch_size = Source("prior", prior, "theta"), batch_size
        self.observed = as_tensor(observed).detach().clone()


class Run:
    """Finds the distances of one run's simulations, and counts them and their `failures`."""

    def __init__(self, model: Simulation, seed: int | None) -> None:
        if not isinstance(model, Simulation):
            raise TypeError(f"the model must be an abc.Simulation, got {type(model).__name__}")
        self.prior, self._model = model.prior, model
        self.batches = Batches(model.batch_size, model.prior.example)
        self.randomness = Randomness(arguments.seed(seed), model.prior.device)
        self.simulations = self.failures = 0
        self._has_gaps = bool(model.observed.isnan().any())
        self._statistics: Tensor | None = None

    def distances(self, values: Values, wanted: Tensor | None = None) -> Tensor:
        """One for each row, in float64: NaN if its simulation failed, or was not wanted."""
        count, device = len(next(iter(values.values()))), self.prior.device
        rows = torch.arange(count, device=device) if wanted is None else wanted.nonzero()[:, 0]
        distances = torch.full((count,), math.nan, dtype=torch.float64, device=device)
        while len(rows):
            batch, rows = rows[: self.batches.size], rows[self.batches.size :]
            with self.randomness.lent(), _numpy_seeded():
                found = self._measured({n: v.index_select(0, batch) for n, v in values.items()})
            distances.index_copy_(0, batch, found.to(distances))
            self.simulations += len(batch)
            self.failures += int(found.isnan().sum())
        return distances

    def failure_note(self) -> str:
        return f" {self.failures:,} simulations failed, with NaN." if self.failures else ""

    def _measured(self, values: Values) -> Tensor:
        count, model = len(next(iter(values.values()))), self._model
        given = self.prior.argument(values)
        data = self.batches.call("simulator", model.simulator, count, given, random=True)
        # A summary might hide a NaN, as a count does, or choke on it.
        failed = data.reshape(count, -1).amax(1).isnan()
        if self._has_gaps or not failed.any():
            return self._compared(data)
        distances = data.new_full((count,), math.nan, dtype=torch.float64)
        if not failed.all():
            distances[~failed] = self._compared(data[~failed])
        return distances

    def _compared(self, data: Tensor) -> Tensor:
        statistics = self._summarised(data)
        if self._statistics is None:
            self._statistics = self._observed_statistics(data, statistics)
        distance, given = self._model.distance, (statistics, self._statistics)
        distances = self.batches.numbers("distance", distance, len(data), *given).to(data.device)
        if (distances < 0).any():
            raise ValueError("a distance must not be negative: take its absolute value")
        return distances.double().nan_to_num(math.nan, math.nan)

    def _summarised(self, data: Tensor) -> Tensor:
        if (summary := self._model.summary) is None:
            return data
        return self.batches.call("summary", summary, len(data), data)

    def _observed_statistics(self, data: Tensor, statistics: Tensor) -> Tensor:
        """From the observed data, in the form that the simulator gives its own."""
        observed, shape = self._model.observed.to(data.device), data.shape[1:]
        try:
            observed = shaped(observed, shape, data.device)
        except ValueError:
            raise ValueError(
                f"a simulated data set has shape {list(shape)}, but the observed one has "
                f"{list(observed.shape)}. Pass the data itself, not its summary."
            ) from None
        if data.is_floating_point() or observed.to(data.dtype).eq(observed).all():
            observed = observed.to(data.dtype)
        # Two rows, so that a summary which squeezes, or a short last batch, changes nothing.
        found = self._summarised(observed.expand(2, *shape))[:1].to(statistics.device)
        if not found.isfinite().all():
            raise ValueError("the observed statistics are NaN or infinite")
        return found


@contextmanager
def _numpy_seeded() -> Iterator[None]:
    """numpy's global generator, which scipy.stats uses too, follows torch's for a while."""
    state = np.random.get_state(legacy=False)
    np.random.seed(torch.initial_seed() >> 31)
    try:
        yield
    finally:
        np.random.set_state(state)


def _euclidean(simulated: Tensor, observed: Tensor) -> Tensor:
    if not simulated.is_floating_point():
        simulated = simulated.double()
    gaps = widened(simulated) - widened(observed)
    return torch.linalg.vector_norm(gaps.reshape(len(gaps), -1), dim=1)
