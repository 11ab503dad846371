"""Measures how much minibatch noise heats a chain, and decides when that deserves a warning.

The fused update reports each tensor's work (see `torchmc.dynamics.langevin`). Its average over a
window of steps is the tensor's excess: temperature over the one asked for, less one. Gradients
are large during burn-in too, so a hot window counts only if the weights were not travelling, and,
until draws are being kept, only if the noise has stopped falling. While draws are kept, the
noisiest single direction is watched as well.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchmc.backends.bundle import Coefficients
from torchmc.dynamics.langevin import diffusion
from torchmc.optim.block import Block
from torchmc.optim.hot_direction import HotDirection

_SHORTEST, _LONGEST = 50, 3200
"""Windows double between these lengths: short for a quick warning, long for small tensors."""
_FEWEST_INDEPENDENT = 18.0
"""A window spans about ten lifetimes of the velocity, or drift and diffusion would look alike."""
_MARGIN = 8.0
"""Over the root of the independent samples in a window, about four standard errors of an excess."""
_STILL_FALLING = 0.8
_TRAVELLING = 2.0
"""Squared distance moved, over what diffusion at the measured temperature explains."""
_PROBE_SIZE = 256
AIM = 0.1
"""The excess that a suggested or a tuned `lr` would leave."""
_DIRECTION_TOLERANCE, _DIRECTION_AIM = 1.5, 0.5
"""Wider than for a tensor, as one direction is measured only to within a factor of two."""


class Overheating(NamedTuple):
    """`param` is None for a single direction. `factor` times the `lr` would do."""

    param: Tensor | None
    heating: float
    factor: float


@dataclass
class _Window:
    """Sums over steps at a temperature above zero."""

    work: NDArray[np.float64]
    start: list[Tensor] | None
    steps: int = 0
    lr: float = 0.0
    diffusion: float = 0.0
    independent: float = 0.0


class Thermometer:
    """For one block. `count` is called at every step; `read` waits for the device."""

    def __init__(self, block: Block, tolerance: float) -> None:
        self.block = block
        self.excess: NDArray[np.float64] | None = None
        self._tolerance = tolerance
        self._sizes = np.array([param.numel() for param in block.params], dtype=float)
        self._window = _Window(np.zeros_like(self._sizes), None)
        self._length = _SHORTEST
        self._lr = self._warned_lr = self._keep = 0.0
        self._direction: HotDirection | None = None
        self._direction_excess = 0.0

    def count(self, rule: Coefficients, lr: float) -> None:
        window = self._window
        if rule.gain and lr:
            window.steps += 1
            window.lr += lr
            window.diffusion += diffusion(rule)
            window.independent += 1 - rule.keep**2
            self._keep = rule.keep
            if self._direction:
                self._direction.watch(rule)
        else:
            window.start = None  # The weights may now move for reasons other than diffusion.

    def follow(self, block: Block) -> None:
        """Go on measuring the same parameters in a block made anew, say for another prior."""
        self._collect()
        self.block, self._window.start = block, None
        self._direction = self._direction and HotDirection(block)

    def expect_equilibrium(self, jumps: bool) -> None:
        """Draws are being kept: from here on, heat that is falling is heat all the same."""
        if not self._direction:
            # A window that began in the burn-in must not be judged by the stricter rule.
            self._direction = HotDirection(self.block)
            self.restart()
        if jumps:
            self._window.start = None

    def restart(self) -> None:
        """Drop the open window."""
        self.block.bundle.take_work()
        self._window, self._length = _Window(np.zeros_like(self._sizes), self._probe()), _SHORTEST

    def read(self) -> Overheating | None:
        """Take in the work since the last call. Returns what is hottest, if a warning is due."""
        lr = self._window.lr / max(1, self._window.steps)
        found = self._read_tensors() or self._read_direction(lr)
        if not found or self._warned(lr):
            return None
        self._warned_lr = lr
        return found

    def _warned(self, lr: float) -> bool:
        return self._warned_lr / 2 < lr < self._warned_lr * 2

    def _read_direction(self, lr: float) -> Overheating | None:
        if not self._direction or not lr:
            return None
        excess = self._direction.read(math.inf if self._warned(lr) else _DIRECTION_TOLERANCE)
        if excess is None:
            return None
        earlier, self._direction_excess = self._direction_excess, excess
        if min(earlier, excess) < _DIRECTION_TOLERANCE:
            return None
        excess = (earlier + excess) / 2
        return Overheating(None, 1 + excess, _DIRECTION_AIM / excess)

    def _read_tensors(self) -> Overheating | None:
        self._collect()
        window = self._window
        if window.steps < _SHORTEST or window.independent < _FEWEST_INDEPENDENT:
            return None
        excess = window.work / (window.steps * self._sizes)
        hot = excess > self._tolerance + _MARGIN / np.sqrt(window.independent * self._sizes)
        was_hot = np.zeros_like(hot) if self.excess is None else self.excess > self._tolerance
        turned_hot = hot.any() and not (hot & was_hot).any()
        if window.steps < self._length and not turned_hot:
            return None

        lr = window.lr / window.steps
        guilty = hot & was_hot
        if self.excess is not None and not self._direction:
            guilty &= excess * self._lr > _STILL_FALLING * self.excess * lr
        probe = self._probe() if (excess > self._tolerance).any() else None
        due = guilty.any() and not self._travelled(probe, excess)
        self.excess, self._lr = excess, lr
        self._length = _SHORTEST if turned_hot else min(2 * window.steps, _LONGEST)
        self._window = _Window(np.zeros_like(excess), probe)
        if not due:
            return None
        index = int(np.argmax(excess * guilty))
        # Beyond a thousandfold, the heat is mostly its own cause, and says little about lr.
        factor = max(AIM / excess[index], 1e-4)
        return Overheating(self.block.params[index], 1 + excess[index], factor)

    def _collect(self) -> None:
        work = self.block.summed(self.block.bundle.take_work()).tolist()
        self._window.work += np.nan_to_num(work, nan=1e38, posinf=1e38)

    def _probe(self) -> list[Tensor]:
        return [_thinned(position) for position in self.block.positions]

    def _travelled(self, probe: Sequence[Tensor] | None, excess: NDArray[np.float64]) -> bool:
        if probe is None or self._window.start is None:
            return False
        moves = [now - then for now, then in zip(probe, self._window.start, strict=True)]
        if scales := self.block.bundle.operands.scale:
            moves = [move / _thinned(scale) for move, scale in zip(moves, scales, strict=True)]
        sums = torch.stack([torch.stack([m.square(), torch.ones_like(m)]).sum(1) for m in moves])
        squares = np.divide(*self.block.summed(sums).T.tolist())
        # A thermostat's extra friction lowers both the mobility and the temperature.
        friction = np.array(self.block.bundle.friction.tolist())
        slowing = (1 - self._keep) / (1 - self._keep**friction)
        explained = self._window.diffusion * (1 + excess.clip(min=0)) * slowing**2
        return bool(np.mean(squares / explained) > _TRAVELLING)


def _thinned(tensor: Tensor) -> Tensor:
    """A few evenly spaced elements, without a copy of the whole."""
    size = tensor.numel()
    stride = size // _PROBE_SIZE | 1
    return tensor.take(torch.arange(0, size, stride, device=tensor.device))
