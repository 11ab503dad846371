"""Launches the Triton kernel for binary units."""

import torch
from torch import Tensor

from torchmc.backends.cuda import kernels
from torchmc.backends.units import Units


class CudaUnits(Units):
    def switch(self, logits: Tensor, key: int, step: int) -> Tensor:
        if size := logits.numel():
            with torch.cuda.device_of(logits):
                programs = -(-size // kernels.CHUNK_SIZE)
                kernels.switch[(programs,)](step, key, size, logits, num_warps=8)
        return logits
