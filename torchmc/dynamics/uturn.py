"""The U-turn criterion of NUTS (Hoffman and Gelman 2014; Betancourt 2017).

A stretch of trajectory is known by its outline: its first momentum, the sum of its momenta, and its
last, as [..., 3, dim]. It has turned if the sum points against either end.
"""

import functools

import torch
from torch import Tensor


def outline(momentum: Tensor) -> Tensor:
    """That of a single point."""
    return momentum.unsqueeze(-2).expand(*momentum.shape[:-1], 3, -1)


def join(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """From two adjacent outlines, [..., 6, dim]: the whole's, and whether it has turned.

    Three stretches are checked: the whole, and each half with the nearest point of the other. The
    whole alone can come full circle and look straight.
    """
    checks, merge = _coefficients(pairs.dtype, pairs.device)
    products = (pairs @ pairs.mT).flatten(-2) @ checks
    return merge @ pairs, products.amin(-1) <= 0


@functools.cache
@torch.inference_mode(False)
def _coefficients(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each check is a weighted sum of the 36 inner products of the six vectors."""
    first, left, left_end, right_end, right, last = torch.eye(6, dtype=dtype, device=device)
    stretches = [
        (first, left + right, last),
        (first, left + right_end, right_end),
        (left_end, left_end + right, last),
    ]
    checks = [torch.outer(total, end) for start, total, stop in stretches for end in (start, stop)]
    return torch.stack(checks).flatten(1).T.contiguous(), torch.stack(stretches[0])
