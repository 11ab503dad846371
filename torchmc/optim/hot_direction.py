"""Measures the heat along the noisiest direction, which an average over a tensor can hide.

Inputs that share a mean, as pixels and ReLU activations do, put much of the gradient noise in one
direction. Now and then, a few elements of each gradient are kept for a burst of steps. One half of
the burst finds the direction, and the other measures the noise along it.
"""

import math

import torch
from torch import Tensor

from torchmc.backends.bundle import Coefficients
from torchmc.optim.block import Block

_BURST = 128
_ELEMENTS = 512
"""From each tensor."""
_LONGEST_PAUSE = 50 * _BURST
_COHERENT = 4.0
"""A direction is shared by the elements left out if it has this many times the noise that it
would have were the elements independent."""


class HotDirection:
    """For one block. Bursts grow rarer while the direction is cool."""

    def __init__(self, block: Block) -> None:
        self._block = block
        generator = torch.Generator().manual_seed(0)
        self._picks = [
            torch.arange(size, device="cpu")
            if size <= _ELEMENTS
            else torch.randint(size, (_ELEMENTS,), generator=generator, device="cpu")
            for size in map(torch.numel, block.weights)
        ]
        pairs = zip(self._picks, block.weights, strict=True)
        shares = [torch.full_like(p, w.numel() / len(p), dtype=block.dtype) for p, w in pairs]
        self._stands_for = torch.cat(shares).to(block.device)
        self._picks = [pick.to(block.device) for pick in self._picks]
        self._rows: list[Tensor] = []
        self._wait, self._pause = 0, _BURST

    def watch(self, rule: Coefficients) -> None:
        """Called at every step above temperature zero, with the step's gradients in place."""
        self._wait -= 1
        if self._wait >= 0 or len(self._rows) == _BURST:
            return
        parts = [
            torch.zeros_like(pick)
            if param.grad is None or param.grad.layout is not torch.strided
            else param.grad.detach().take(pick)
            for param, pick in zip(self._block.params, self._picks, strict=True)
        ]
        # Squared, this is the work of the kick: the excess temperature, if it is all noise.
        self._rows.append(torch.cat(parts).to(self._block.dtype) * (rule.kick * rule.gain**0.5))

    def read(self, tolerance: float) -> float | None:
        """The excess temperature along the direction, if a burst has ended."""
        if len(self._rows) < _BURST:
            return None
        rows, self._rows = torch.stack(self._rows).nan_to_num_(0, 0, 0), []
        if scales := self._block.bundle.operands.scale:
            rows *= torch.cat([s.take(p) for s, p in zip(scales, self._picks, strict=True)])
        halves = rows.double().chunk(2)
        excess = (self._along(*halves) + self._along(*halves[::-1])).item() / 2
        self._pause = 0 if excess > tolerance else min(2 * self._pause + _BURST, _LONGEST_PAUSE)
        self._wait = self._pause
        return excess

    def _along(self, searched: Tensor, measured: Tensor) -> Tensor:
        root = self._stands_for.sqrt()
        changes = searched.diff(dim=0) * root
        leading = torch.linalg.eigh(changes @ changes.T).eigenvectors[:, -1]
        direction = torch.nn.functional.normalize(leading @ changes, dim=0, eps=1e-300)
        series = measured @ (direction * root)
        own = direction.square() * measured.diff(dim=0).square().mean(0) / 2
        independent = own @ self._stands_for.double()
        coherent = series.diff().square().mean() / 2 > _COHERENT * independent
        level = _white_level(series)
        return level.where(coherent, level * own.sum() / independent).nan_to_num(0)


def _white_level(series: Tensor) -> Tensor:
    """The variance of the noise in a series. The true gradient makes only peaks in its spectrum."""
    window = torch.hann_window(len(series), dtype=series.dtype, device=series.device)
    power = torch.fft.rfft((series - series.mean()) * window).abs().square()
    return power.median() / (window.square().sum() * math.log(2))
