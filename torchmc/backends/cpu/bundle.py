"""Runs the numba kernels, on as many threads as torch uses."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc.backends.bundle import STREAM_LIMIT, Coefficients, Operands
from torchmc.backends.cpu import kernels
from torchmc.backends.cpu.memory import TAGS
from torchmc.backends.fused import FusedBundle

_ELEMENTS_PER_THREAD = 1 << 20
"""Below this, waking a thread costs more than it saves."""

# numba's own pools can abort the process after a fork. This one is made anew in the child.
_pool = functools.cache(ThreadPoolExecutor)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


class CpuBundle(FusedBundle):
    chunk_size = 1 << 15

    def __init__(self, operands: Operands, key: int, fault: Tensor) -> None:
        super().__init__(operands, key, fault)
        self._fault = fault.numpy()
        self._gradients = np.zeros(len(operands.weights), np.int64)
        self._gradient_tag = TAGS[operands.gradient_dtype]
        self._ends = np.cumsum(self.chunks[:, 2] - self.chunks[:, 1])
        self._most_threads = int(self._ends[-1]) // _ELEMENTS_PER_THREAD
        self._arguments = (
            *(np.uint64(key), self.chunks, self.sums.numpy(), self.friction.numpy()),
            *(self._gradient_tag, TAGS[operands.weights[0].dtype]),
            *(self._gradients, *self.addresses),
        )

    def check(self, gradients: Sequence[Tensor | None], step: int) -> None:
        self._gradients[:] = self.hold(gradients)
        stream = max(self._run(kernels.check, self.chunks, self._gradients, self._gradient_tag))
        if stream >= 0:
            self.fault.clamp_(min=step * STREAM_LIMIT + stream)

    def update(self, coefficients: Coefficients, step: int) -> None:
        if self._fault.item() // STREAM_LIMIT != step:
            self._run(kernels.update, step, tuple(coefficients), *self._arguments)
        self.release()

    def _run(self, kernel: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call `kernel(first, last, *arguments)` on ranges of chunks with equal work."""
        if self._most_threads < 2:
            return [kernel(0, len(self.chunks), *arguments)]
        threads = min(self._most_threads, torch.get_num_threads())
        shares = np.arange(threads + 1) * self._ends[-1] // threads
        own, *others = itertools.pairwise(self._ends.searchsorted(shares, "right").tolist())
        futures = [_pool().submit(kernel, *bounds, *arguments) for bounds in others]
        try:
            return [kernel(*own, *arguments), *(future.result() for future in futures)]
        finally:
            wait(futures)  # Even after Ctrl-C, no thread may outlive the tensors that it writes.
