"""The step hook that decides when a draw is due, and its form that keeps draws in memory."""

from abc import ABC, abstractmethod
from typing import Any

from torch import nn

from torchmc.draws.origin import Origin
from torchmc.draws.room import check_room
from torchmc.draws.snapshots import Snapshot, Snapshots
from torchmc.draws.stores import Recording, Store
from torchmc.draws.tally import Tally
from torchmc.optim.checkpoint import prior_of
from torchmc.optim.groups import noise_key
from torchmc.optim.minibatch import MinibatchSampler
from torchmc.optim.sampler import Sampler
from torchmc.storage.digests import digest
from torchmc.tensors import working_dtype


class Recorder(ABC):
    """Every rank goes through the same motions, as gathering shards takes them all."""

    store: Store

    def __init__(self, model: nn.Module, burn_in: int, thin: int) -> None:
        self._model, self._burn_in, self._thin = model, burn_in, thin
        self._snapshots: Snapshots | None = None
        self._tally = Tally()
        self._passed_over = 0

    def __call__(self, sampler: Any, *_: Any) -> None:
        steps = sampler.steps_taken - sampler.warmup - self._burn_in
        if steps <= 0:
            return
        if (stats := sampler.transition()) and not sampler.replicas.rank:
            self._tally.observe(stats)
        # Counting steps that cannot be kept would lock the thinning onto a schedule's cycle.
        weight = sampler.weight()
        self._passed_over += weight == 0
        if weight and (steps - self._passed_over) % self._thin == 0:
            self._draw(sampler, weight)

    @abstractmethod
    def _draw(self, sampler: Sampler, weight: float) -> None: ...

    def _take(self, sampler: Sampler) -> tuple[Snapshot, Origin]:
        if self._snapshots is None:
            self._snapshots = Snapshots(self._model, only_helps=sampler.replicas.rank > 0)
            groups = sampler.param_groups
            stated = [(prior_of(group), group["temperature"]) for group in groups]
            posterior = self.store.origin.posterior or digest([groups[0]["num_data"], stated])
            marks, approximate = self._snapshots.marks, isinstance(sampler, MinibatchSampler)
            self._origin = Origin(posterior=posterior, marks=marks, approximate=approximate)
        snapshot = self._snapshots.take(sampler.draw(), sampler.precisions)
        return snapshot, self._origin._replace(keys=[noise_key(sampler.param_groups[0])])


class MemoryRecorder(Recorder):
    store: Recording

    def __init__(
        self, model: nn.Module, sampler: Sampler, burn_in: int, thin: int, keep: int | None
    ) -> None:
        super().__init__(model, burn_in, thin)
        size = sum(p.numel() * working_dtype(p.dtype).itemsize for p in sampler.sampled)
        check_room(size * (keep or 1), ValueError)
        self.store = Recording()
        self._tally, self._keep = self.store.tally, keep
        self._due = self._held = 0
        self._stride = 1

    def _draw(self, sampler: Sampler, weight: float) -> None:
        self._due += 1
        if self._due % self._stride == 0 and self._held == self._keep:
            self._stride, self._held = 2 * self._stride, self._held // 2
            self.store.halve()
        if self._due % self._stride == 0:
            snapshot, self.store.origin = self._take(sampler)
            self._held += 1
            if not sampler.replicas.rank:
                self.store.append(snapshot, weight)
