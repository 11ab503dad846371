"""The far ends of a space, and how near to them a dtype still tells values apart."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import StickBreakingTransform

from torchmc.targets.space import Space, Values

_UNITS = 8
"""A value is resolved if a unit step of its position changes it by so many last digits."""


def headroom(space: Space, position: Tensor) -> Tensor:
    """For each row, about how far its position can go before a value is no longer resolved."""
    room = torch.full_like(position[:, 0], math.inf)
    limits = torch.finfo(space.dtype)
    # A Gamma's draws are clamped before they are scaled, and perhaps inverted.
    least = limits.tiny ** (2 / 3)
    for name, transform in space.transforms.items():
        free = position[:, space.span(name)]
        if isinstance(transform, StickBreakingTransform):
            shape = transform.inverse_shape(space.shapes[name])
            own = transform(free.reshape(-1, *shape)).log() - math.log(least)
        elif not transform.domain.event_dim:
            value = transform(free := free.reshape(-1, *space.shapes[name]))
            digit = (value.abs() * limits.eps).clamp(min=least)
            own = transform.log_abs_det_jacobian(free, value) - (_UNITS * digit).log()
            own = own.minimum(-(value.abs() * least).log())
        else:
            continue
        room = room.minimum(own.reshape(len(room), -1).amin(1))
    return room


def extremes(space: Space) -> Iterator[Values]:
    """A point that is far out on either side."""
    for side in (-1, 1):
        far = torch.full((space.dim,), side * 2.0**22, dtype=space.dtype, device=space.device)
        for name in space.transforms:
            far[space.span(name)] = side * 10
        yield space.constrain(space.nearest(far))[0]
