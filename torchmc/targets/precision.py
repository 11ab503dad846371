"""Whether a log density is fine enough for a Metropolis test."""

import torch

from torchmc.errors import SamplingError

_COARSEST = 0.03
"""The most rounding, in nats, that may enter the test."""


def check_resolution(what: str, size: float, dtype: torch.dtype, remedy: str) -> None:
    """`size` is the magnitude of a log density that was rounded to `dtype`."""
    if (rounding := size * torch.finfo(dtype).eps) > _COARSEST:
        raise SamplingError(
            f"{what} is in {dtype}, which rounds the log density by about {rounding:.2g}: too "
            f"coarse for a Metropolis test. {remedy}"
        )
