"""Ways in which a training stack bends a closure, and which a Metropolis test would not show."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmc.dynamics.point import Point
from torchmc.errors import SamplingError, warn
from torchmc.sampling.closures import ClosureProblem
from torchmc.targets.space import Values
from torchmc.targets.target import Target

_PROMISED = 100.0
"""A change in the log density, in nats."""
_LEAST_KEPT = 0.002
_VISIBLE = 4 * torch.finfo(torch.bfloat16).eps
"""A relative change of the weights that outlasts their rounding, also by autocast."""


def check_gradient_scale(target: Target, start: Point) -> None:
    """A gradient far too large would have the step tuned to nothing, at a fine acceptance."""

    def changes(promised: float) -> Tensor:
        """Uphill and downhill, as shares of what the gradient promises."""
        step = promised * start.gradient / start.gradient.square().sum()
        ends = target.evaluate(start.position + torch.cat([step, -step]), gradient=False)
        target.autograd.failing, target.autograd.last_error = False, None
        return (ends.log_density - start.log_density) / promised

    if not (changes(_PROMISED).abs() < _LEAST_KEPT).all():
        return
    # Rounding may have swallowed that step. Over a longer one, the curvature must be cancelled.
    visible = _VISIBLE * (start.gradient * start.position).abs().sum().item()
    if changes(max(_PROMISED, visible)).diff().abs() / 2 < _LEAST_KEPT:
        raise SamplingError(
            "the closure's gradient is hundreds of times larger than its loss explains. Call "
            "backward() on the loss that it returns, with no GradScaler."
        )


def check_strays(problem: ClosureProblem, values: Values, strays: Sequence[Tensor | None]) -> None:
    """Of gradients that were there before a step. One call of the closure itself is harmless."""
    problem.log_likelihood(values, next(iter(problem.batches(1))))
    if any(
        stray is not None and stray.any() and not _is_close(stray, param.grad)
        for stray, param in zip(strays, problem.params.values(), strict=True)
    ):
        message = (
            "backward() was called outside the closure, and the sampler ignores that gradient. "
            "If it is of other batches, as under accumulate_grad_batches, the draws are of the "
            "closure's batch alone. Have the closure cover all the data, or call zero_grad() first."
        )
        warn(message)


def _is_close(stray: Tensor, own: Tensor | None) -> bool:
    return own is not None and bool((stray - own).norm() <= 1e-3 * own.norm())
