"""Launches the Triton kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from torchmc.backends.bundle import Coefficients, Operands
from torchmc.backends.cuda import kernels
from torchmc.backends.fused import FusedBundle

_DTYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
}


class CudaBundle(FusedBundle):
    chunk_size = kernels.CHUNK_SIZE

    def __init__(self, operands: Operands, key: int, fault: Tensor) -> None:
        super().__init__(operands, key, fault)
        self._chunks = torch.from_numpy(self.chunks).to(self.device)
        self._tables = [
            None if table is None else torch.from_numpy(table).to(self.device)
            for table in self.addresses
        ]
        self._uploaded = [0] * len(operands.weights)
        self._gradients = torch.tensor(self._uploaded, device=self.device)
        self._dtypes = _DTYPES[operands.gradient_dtype], _DTYPES[operands.weights[0].dtype]

    def check(self, gradients: Sequence[Tensor | None], step: int) -> None:
        addresses = self.hold(gradients)
        if addresses != self._uploaded:
            # Only a copy from pinned memory is sure not to wait for the device.
            table = torch.tensor(addresses, device="cpu", pin_memory=self._gradients.is_cuda)
            self._gradients.copy_(table, non_blocking=True)
            self._uploaded = addresses
        self._launch(
            kernels.check, step, self.fault, self._chunks, self._gradients, self._dtypes[0]
        )

    def update(self, coefficients: Coefficients, step: int) -> None:
        kick, keep, *rest = coefficients
        self._launch(
            kernels.update,
            *(step, self.key, kick, math.log(keep) if keep else -math.inf, *rest),
            *(self.fault, self._chunks, self.sums, self.friction),
            *(self._gradients, *self._tables, *self._dtypes),
        )
        self.release()

    def _launch(self, kernel: Any, *arguments: Any) -> None:
        with torch.cuda.device_of(self.fault):
            kernel[(len(self.chunks),)](*arguments, num_warps=8)
