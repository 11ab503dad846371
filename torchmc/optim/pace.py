"""Notices an `lr` so small that the chain all but stands still.

In equilibrium, a force's mean square is its curvature times the temperature, plus its noise. So the
work of all the kicks together bounds the rate at which any one direction forgets its past.
"""

from collections.abc import Callable, Sequence

import torch

from torchmc.backends.bundle import Coefficients
from torchmc.dynamics.langevin import heat_scale
from torchmc.optim.block import Block
from torchmc.optim.groups import Group
from torchmc.optim.thermometer import AIM

_LEAST_WORK = AIM / 1000
_LOOKS = 4
"""A few forces can be small by chance."""


class PaceWatch:
    """From the first draw, it looks until one step has done enough work: usually, once.

    A kernel of `sample` takes no draw, and is judged with the others that move its weights.
    """

    def __init__(self) -> None:
        self._works: list[float] = []
        self.has_drawn = self._is_done = False

    def read(self, blocks: Sequence[Block], rule: Callable[[Group], Coefficients]) -> float | None:
        """The factor by which `lr` could rise, if a warning is due. This waits for the device."""
        warm = [block for block in blocks if block.group["temperature"] and block.group["lr"]]
        if not self.has_drawn or self._is_done or not warm:
            return None
        self._works.append(sum(_square(b) * heat_scale(rule(b.group)) ** 2 for b in warm))
        is_slow = 0 < self._works[-1] < _LEAST_WORK
        self._is_done = not is_slow or len(self._works) == _LOOKS
        return AIM / max(self._works) if is_slow and self._is_done else None


def _square(block: Block) -> float:
    squares = [force.square_().sum() for force in block.forces(scaled=True)]
    return block.summed(torch.stack(squares).sum()).item()
