"""Where the chains begin."""

import torch
from torch import Tensor

from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.errors import SamplingError
from torchmc.targets.target import Target

_ATTEMPTS = 12


def check_start(target: Target, position: Tensor, gradient: bool) -> Point:
    """Evaluate one position by plain autograd, so that a fault in the model shows as itself."""
    with target.plainly():
        point = target.evaluate(position.unsqueeze(0), gradient)
    if not point.log_density.isfinite().all():
        raise SamplingError(
            f"the log density at the start is {point.log_density.item()}. Start from a point "
            "where it is finite, and look for NaN in the data."
        )
    if gradient and not target.autograd.found_gradient:
        raise ValueError(
            "this method needs a gradient, and none reaches the sampled values. Keep the "
            "computation in torch, or use method='random_walk'."
        )
    return point


def dispersed(target: Target, chains: int, spread: float, seed: int, gradient: bool) -> Tensor:
    """Uniformly around the problem's start, in mirror pairs, so that R-hat can see two modes.

    A chain tries again, nearer, and last at the start itself, if its gradient is not finite or its
    density is so low that a warm-up would be spent coming back.
    """
    center, reach = target.problem.start()
    randomness = Randomness(seed, center.device)
    position = center.repeat(chains, 1)
    height = target.evaluate(position, gradient).log_density
    lowest = height - height.abs().clamp(min=200 + 10 * len(center))
    waiting = torch.ones_like(position[:, :1], dtype=torch.bool)
    for attempt in range(_ATTEMPTS + 1):
        offsets = 2 * randomness.uniform(position) - 1
        offsets[1::2] = -offsets[0:-1:2]
        scale = spread * 0.4**attempt * (attempt < _ATTEMPTS)
        position = target.space.nearest(center + scale * reach * offsets).where(waiting, position)
        point = target.evaluate(position, gradient)
        waiting = ~(
            point.log_density.isfinite()
            & (point.log_density >= lowest)
            & point.gradient.isfinite().all(-1)
        ).unsqueeze(-1)
        if not waiting.any():
            return position
    raise SamplingError(
        "the gradient is not finite at the start, nor at any point tried near it. Look for a "
        "square root or norm at zero, or a NaN in the unused branch of torch.where."
    )
