"""Runs a variable's conditional, which is written for one point, on every chain."""

import math
from collections.abc import Callable
from contextlib import suppress

from torch import Tensor
from torch.distributions import Distribution

from torchmc.errors import SamplingError
from torchmc.targets import priors
from torchmc.targets.problem import ConditionalFunction
from torchmc.targets.space import Values
from torchmc.targets.view import View
from torchmc.tensors import as_tensor, by_row

Draw = Callable[[Distribution | Tensor, Tensor], Tensor]
"""From what a conditional returned, and the current value, to the next."""


def redrawn(
    target: View, position: Tensor, name: str, function: ConditionalFunction, draw: Draw
) -> Tensor:
    """The positions, with a new value of one variable."""
    space = target.problem.space

    def one(row: Tensor) -> Tensor:
        values, _ = space.constrain(row)
        return space.free(name, draw(_called(function, values, name), values[name]))

    free = by_row(one, target.whole(position))
    if not free.isfinite().all():
        raise SamplingError(
            f"the conditional of {name!r} drew a value that is not finite, or is outside the "
            "variable's constraint. Look for NaN in its arguments, or use float64."
        )
    position = position.clone()
    position[:, target.space.span(name)] = free
    return position


def check(
    target: View, before: Tensor, after: Tensor, name: str, function: ConditionalFunction
) -> None:
    """Raise unless the conditional's density and the target's changed by the same factor."""
    space = target.problem.space

    def claimed(first: Tensor, second: Tensor) -> Tensor:
        (old, old_jacobian), (new, new_jacobian) = space.constrain(first), space.constrain(second)
        if isinstance(given := _called(function, old, name), Distribution):
            given = priors.map_tensors(given, lambda _, tensor: _precise(tensor))
            with suppress(NotImplementedError):
                heights = [given.log_prob(values[name].double()).sum() for values in (old, new)]
                return heights[1] - heights[0] + new_jacobian - old_jacobian
        return first.new_full((), math.nan)

    expected = by_row(claimed, target.whole(before), target.whole(after))
    if expected.isnan().all():
        return
    old, new = (target.evaluate(p, gradient=False).log_density for p in (before, after))
    # The target's value may well have been summed in float32.
    allowed = 0.05 + 3e-5 * old.abs() + 1e-3 * expected.abs()
    if (wrong := (new - old - expected).abs() > allowed).any():
        raise SamplingError(
            f"the conditional of {name!r} is not the target's: over one update, its log density "
            f"changed by {expected[wrong][0]:.4g} and the target's by {(new - old)[wrong][0]:.4g}. "
            "Check its formula, and that it is the joint distribution of all the variable's "
            "elements. To draw from something else on purpose, return its .sample()."
        )


def _called(function: ConditionalFunction, values: Values, name: str) -> Distribution | Tensor:
    shape = values[name].shape
    given = function({key: value.clone() for key, value in values.items()})
    if not isinstance(given, Distribution):
        return as_tensor(given)
    if given.batch_shape + given.event_shape != shape and priors.fits(given, shape):
        return given.expand(shape[: len(shape) - len(given.event_shape)])
    return given


def _precise(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
