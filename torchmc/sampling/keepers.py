"""Where `sample` puts its draws: in memory that is reserved at the start, or in a stored run."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc.draws.room import check_room
from torchmc.draws.stores import Stacked, Store, appended
from torchmc.sampling.chains import Chains
from torchmc.sampling.collector import Collector
from torchmc.sampling.likeness import Likeness
from torchmc.storage import manifest
from torchmc.storage.load import stored
from torchmc.storage.writer import INTERVAL, MOST_WAITING, Writer
from torchmc.targets.posterior import Posterior

_REST = 20
"""Commits are so many times their own duration apart, if that is longer than the interval."""


class Reserve:
    def __init__(self, chains: Chains, collector: Collector, draws: int) -> None:
        remedy = "Give a path=, or keep less: smaller draws= with a larger thin=, or store=."
        check_room(draws * collector.draw_bytes, ValueError, remedy)
        self._chains, self._collector, self._draws = chains, collector, draws
        self._values: dict[str, Tensor] = {}
        self._stats: dict[str, Tensor] = {}
        self._latest: Stacked | None = None
        self._count = 0

    def after_step(self) -> None:
        if self._collector.is_full:
            self.finish()

    @torch.inference_mode(False)
    def finish(self) -> None:
        for part in self._collector.take(self._chains):
            end = self._count + part.shape[1]
            for tables, new in ((self._values, part.values), (self._stats, part.stats())):
                for name, table in new.items():
                    if name not in tables:
                        tables[name] = table.new_empty(len(table), self._draws, *table.shape[2:])
                    tables[name][:, self._count : end] = table
            self._latest, self._count = part, end

    def store(self) -> Store | None:
        """Of the draws so far, even in the middle of a step."""
        self.finish()
        if self._latest is None:
            return None
        values, stats = (
            {name: table[:, : self._count] for name, table in tables.items()}
            for tables in (self._values, self._stats)
        )
        return Stacked(values, self._latest.constants, stats=stats, origin=self._latest.origin)

    def close(self) -> None:
        """There is nothing to let go of."""


class Journal:
    """Commits the draws together with the chains' state, and resumes from the latest commit."""

    def __init__(
        self,
        chains: Chains,
        collector: Collector,
        draws: int,
        folder: Path,
        likeness: Likeness,
    ) -> None:
        self._chains, self._collector, self._likeness = chains, collector, likeness
        self._writer = Writer(folder, likeness.identity)
        self._waiting: list[Stacked] = []
        self._due = time.monotonic() + INTERVAL
        try:
            self._probe = self._resume(likeness, draws)
        except BaseException:
            self.close()
            raise
        self._committed = chains.steps

    def after_step(self) -> None:
        collector = self._collector
        if collector.is_full:
            self._waiting += collector.take(self._chains)
            if sum(part.shape[1] for part in self._waiting) * collector.draw_bytes >= MOST_WAITING:
                self.finish()
        if time.monotonic() > self._due:
            self.finish()

    def finish(self) -> None:
        chains, collector, began = self._chains, self._collector, time.monotonic()
        if chains.steps == self._committed:
            return
        parts = self._waiting + collector.take(chains)
        if not isinstance(chains.target.problem, Posterior):
            # Where the mass is, a log density is small enough to show a change in any of its terms.
            self._probe = self._likeness.probe(chains.state.position)
        tally = collector.tally.state_dict()
        state = {"chains": chains.state_dict(), "tally": tally, "probe": self._probe}
        self._writer.commit([appended(parts)] if parts else [], state)
        self._waiting, self._committed, now = [], chains.steps, time.monotonic()
        self._due = now + max(INTERVAL, _REST * (now - began))

    def store(self) -> Store | None:
        """Of the committed draws. Any since will be made again when the run is resumed."""
        return stored(self._writer.folder) if self._writer.manifest.segments else None

    def close(self) -> None:
        self._writer.close()

    def _resume(self, likeness: Likeness, draws: int) -> Any:
        folder, collector = self._writer.folder, self._collector
        if (saved := self._writer.state()) is None:
            return likeness.probe()
        if not likeness.matches(saved["probe"]):
            raise manifest.another_run(folder, "log density: the model, data, prior or reference")
        collector.count = collector.taken = stored(folder).shape[1]
        if collector.count > draws:
            raise manifest.another_run(folder, f"draws: now {draws}, and it has {collector.count}")
        self._chains.load_state_dict(saved["chains"])
        collector.tally.load_state_dict(saved["tally"], self._chains.target.space.device)
        return saved["probe"]
