"""Makes proposals until enough are accepted, within a budget."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchmc import arguments
from torchmc.direct.batches import Batches
from torchmc.draws.room import check_room
from torchmc.targets.space import Values

Trial = Callable[[int], tuple[Values, Tensor]]
"""From a count to so many proposals, and whether each is accepted."""

_TRIES_A_DRAW, _LEAST_BUDGET = 10_000, 10_000_000


def budget_for(budget: int | None, draws: int) -> int:
    if budget is None:
        return max(_LEAST_BUDGET, _TRIES_A_DRAW * draws)
    return arguments.whole("budget", budget, at_least=draws)


def check_fits(example: Values, draws: int) -> None:
    size = sum(value.numel() * value.element_size() for value in example.values())
    check_room(2 * draws * size, ValueError, "Ask for fewer draws.")


class Harvest:
    """The first `wanted` proposals to be accepted. `accepted` also counts any beyond those."""

    def __init__(self, wanted: int) -> None:
        self.wanted, self.accepted, self.tried = wanted, 0, 0
        self._kept: list[Values] = []

    @property
    def rate(self) -> float:
        return self.accepted / max(1, self.tried)

    def gather(self, trial: Trial, batches: Batches, budget: int, bar: tqdm | None = None) -> bool:
        """Whether it got them all. It gives up once the rest of the budget clearly will not do."""
        while (missing := self.wanted - self.accepted) > 0:
            left = budget - self.tried
            hopeful = (self.accepted + 6 * math.sqrt(self.accepted) + 20) / max(1, self.tried)
            if left * hopeful < missing:
                return False
            expected = math.ceil(missing * (self.tried + 1) / (self.accepted + 1))
            count = min(batches.size, left, expected + 16)
            values, accepted = trial(count)
            rows = accepted.nonzero().squeeze(1)
            if len(rows):
                self._kept.append({n: v.index_select(0, rows[:missing]) for n, v in values.items()})
            self.accepted, self.tried = self.accepted + len(rows), self.tried + count
            if bar is not None:
                bar.update(min(len(rows), missing))
        return True

    def discard(self) -> None:
        self._kept, self.accepted = [], 0

    def values(self) -> Values:
        return {name: torch.cat([part[name] for part in self._kept]) for name in self._kept[0]}

    def shortfall(self, budget: int) -> str:
        return (
            f"{self.accepted} of {self.tried:,} proposals were accepted, a rate of "
            f"{self.rate:.2g}, so the budget of {budget:,} will not give {self.wanted:,} draws."
        )
