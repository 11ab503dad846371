"""Runs a variable's conditional, which is written for one point, on every chain."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc.errors import SamplingError
from torchmc.targets import priors
from torchmc.targets.problem import ConditionalFunction
from torchmc.targets.space import Values
from torchmc.targets.view import View
from torchmc.tensors import as_tensor, by_row, on_copies

Draw = Callable[[Distribution | Tensor, Tensor], Tensor]
"""From what a conditional returned, and the current value, to the next."""


def gives_distribution(
    target: View, position: Tensor, name: str, function: ConditionalFunction
) -> bool:
    """Or else draws, which may come from numpy, and must then be made a chain at a time."""
    values, _ = target.problem.space.constrain(target.whole(position)[0])
    return isinstance(_called(function, values, name), Distribution)


def redrawn(
    target: View,
    position: Tensor,
    name: str,
    function: ConditionalFunction,
    draw: Draw,
    vectorise: bool = True,
) -> Tensor:
    """The positions, with a new value of one variable."""
    space = target.problem.space

    def one(row: Tensor) -> Tensor:
        values, _ = space.constrain(row)
        return space.free(name, draw(_called(function, values, name), values[name]))

    rows = target.whole(position)
    free = by_row(one, rows) if vectorise else torch.stack([*map(one, rows)])
    return _replaced(target, position, name, free)


def redrawn_at_once(target: View, position: Tensor, name: str, draw: Draw) -> Tensor:
    """As `redrawn`, from the problem's own conditional."""
    problem, rows = target.problem, target.whole(position)
    transform = problem.space.transforms[name]
    current = transform(rows[:, problem.space.span(name).start])
    free = transform.inv(draw(problem.conditionals[name](rows), current))
    return _replaced(target, position, name, free.unsqueeze(-1))


def _replaced(target: View, position: Tensor, name: str, free: Tensor) -> Tensor:
    if not free.isfinite().all():
        raise SamplingError(
            f"the conditional of {name!r} drew a value that is not finite, or is outside the "
            "variable's constraint. Look for NaN in its arguments, or use float64."
        )
    position = position.clone()
    position[:, target.space.span(name)] = free
    return position


def check(target: View, position: Tensor, name: str, function: ConditionalFunction) -> None:
    """Raise unless two draws differ in the conditional's density as they do in the target's.

    The current value would not do for one: it may lie where torch clamps a probability.
    """
    space = target.problem.space
    pair = [redrawn(target, position, name, function, plain_draw) for _ in range(2)]

    def claimed(row: Tensor) -> Tensor:
        values, log_jacobian = space.constrain(row)
        given = _called(function, values, name)
        assert isinstance(given, Distribution)
        return priors.in_float64(given).log_prob(values[name].double()).sum() + log_jacobian

    try:
        expected = torch.sub(*(by_row(claimed, target.whole(drawn)) for drawn in pair))
    except NotImplementedError:  # A user's own distribution need only `sample`.
        return
    first, second = (target.evaluate(drawn, gradient=False).log_density for drawn in pair)
    allowed = 0.05 + 256 * torch.finfo(space.dtype).eps * first.abs() + 1e-3 * expected.abs()
    if (wrong := (first - second - expected).abs() > allowed).any():
        raise SamplingError(
            f"the conditional of {name!r} is not the target's: between two draws, its log density "
            f"changed by {expected[wrong][0]:.4g} and the target's by "
            f"{(first - second)[wrong][0]:.4g}. Check its formula, and that it is the joint "
            "distribution of all the variable's elements. If the cause is rounding, use float64. "
            "To draw from something else on purpose, return its .sample()."
        )


def plain_draw(conditional: Distribution | Tensor, current: Tensor) -> Tensor:
    return conditional.sample() if isinstance(conditional, Distribution) else conditional


def _called(function: ConditionalFunction, values: Values, name: str) -> Distribution | Tensor:
    shape = values[name].shape
    given = on_copies(function, values)
    if not isinstance(given, Distribution):
        return as_tensor(given)
    given = priors.map_tensors(given, lambda _, tensor: tensor.to(values[name].device))
    if given.batch_shape + given.event_shape != shape and priors.fits(given, shape):
        return given.expand(shape[: len(shape) - len(given.event_shape)])
    return given
