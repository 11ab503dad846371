"""Gibbs sampling: each variable in turn, from its distribution given all the others."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc import arguments
from torchmc.dynamics import metropolis
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.composition import ORDERS, scan
from torchmc.kernels.kernel import Info, Kernel, Tuning
from torchmc.targets import conditionals
from torchmc.targets.field import MarkovField
from torchmc.targets.problem import Conditionals, Problem
from torchmc.targets.space import Space
from torchmc.targets.view import View

MOST_STATES = 256
_STATES_AT_ONCE = 16


class _State(NamedTuple):
    """`drawing` names the conditionals that return a draw."""

    position: Tensor
    sweeps: int
    drawing: list[str]


@dataclass(frozen=True)
class Gibbs(Kernel):
    """One sweep over the variables, in "systematic" order or in a new "random" one each time.

    `conditionals` maps a name to a function, which takes one point's values as a dict and returns
    that variable's distribution given the rest. This is checked against the target now and then.
    The function may return a draw instead, which is not checked, and is made a chain at a time.

    Without `conditionals`, the sweep takes in each variable that needs none: one of at most 256
    states, by normalising over them an element at a time; a `HierarchicalNormal`'s precision; the
    units of an `RBM` or an `Ising`.
    """

    conditionals: Conditionals | None = None
    _: KW_ONLY
    order: Literal["systematic", "random"] = "systematic"

    uses_gradient = compares_densities = False

    def __post_init__(self) -> None:
        arguments.choice("order", self.order, ORDERS)
        given = self.conditionals
        if given is not None and not (
            isinstance(given, Mapping) and given and all(map(callable, given.values()))
        ):
            raise TypeError(
                "conditionals must map names to functions, as in "
                f"{{'x': lambda values: Normal(values['y'], 1.0)}}; got {given!r}"
            )

    @staticmethod
    def unaided(problem: Problem, space: Space) -> list[str]:
        """The variables that need no conditional from the user."""
        known = space.names if isinstance(problem, MarkovField) else problem.conditionals
        return [n for n in space.names if n in known or space.states(n) <= MOST_STATES]

    def moves(self, problem: Problem, space: Space) -> list[str]:
        if self.conditionals:
            if unknown := [name for name in self.conditionals if name not in space.names]:
                raise ValueError(f"there are conditionals for {unknown}, not among {space.names}")
            return list(self.conditionals)
        if isinstance(problem, MarkovField) and self.order == "random":
            raise ValueError("an RBM or a lattice is swept in blocks, in systematic order only")
        if not (names := self.unaided(problem, space)):
            raise ValueError(
                f"Gibbs needs conditionals for {space.names}: none is a discrete variable of at "
                f"most {MOST_STATES} states. Give them, or use kernels.Slice()."
            )
        return names

    def init(self, target: View, position: Tensor, *, seed: int = 0, warmup: int = 0) -> _State:
        with Randomness(seed, position.device).lent():
            drawing = [
                name
                for name, function in (self.conditionals or {}).items()
                if not conditionals.gives_distribution(target, position, name, function)
            ]
        return _State(position, 0, drawing)

    def refresh(self, target: View, state: _State) -> _State:
        return state

    def step(
        self, target: View, state: _State, tuning: Tuning, randomness: Randomness
    ) -> tuple[_State, Info]:
        position, sweeps, drawing = state
        problem, plain = target.problem, target.untempered()
        names, given = self.moves(problem, target.space), self.conditionals or {}
        for name in (names[turn] for turn in scan(len(names), self.order, randomness)):
            if name in given:
                update, has_density = (plain, position, name, given[name]), name not in drawing
                with randomness.lent():
                    drawn = conditionals.redrawn(*update, self._draw, vectorise=has_density)
                    if has_density and sweeps & (sweeps - 1) == 0:
                        conditionals.check(*update)
                position = _corrected(target, position, drawn, randomness)
            elif name in problem.conditionals:
                with randomness.lent():
                    drawn = conditionals.redrawn_at_once(plain, position, name, self._draw)
                position = _corrected(target, position, drawn, randomness)
            elif isinstance(problem, MarkovField):
                position = problem.swept(position, randomness.key(), target.beta)
            else:
                position = self._enumerated(target, position, name, randomness)
        return _State(position, sweeps + 1, drawing), Info({})

    def _draw(self, conditional: Distribution | Tensor, current: Tensor) -> Tensor:
        return conditionals.plain_draw(conditional, current)

    def _enumerated(
        self, target: View, position: Tensor, name: str, randomness: Randomness
    ) -> Tensor:
        space, position = target.space, position.clone()
        columns, lowest = space.span(name), space.ranges[name][0].flatten()
        offsets = torch.arange(space.states(name), dtype=space.dtype, device=space.device)
        for element in scan(len(lowest), self.order, randomness):
            column, states = columns.start + element, lowest[element] + offsets
            heights = []
            for some in states.split(_STATES_AT_ONCE):
                trials = position.repeat(len(some), 1, 1)
                trials[:, :, column] = some.unsqueeze(-1)
                heights.append(target.evaluate(trials.flatten(0, 1), gradient=False).log_density)
            table = metropolis.admissible(torch.cat(heights)).view(len(states), -1)
            gumbel = randomness.uniform(table).log_().neg_().log_().neg_()
            position[:, column] = states[table.add_(gumbel).argmax(0)]
        return position


def _corrected(target: View, position: Tensor, drawn: Tensor, randomness: Randomness) -> Tensor:
    """A conditional is that of the untempered density, so at any other β its draw is a proposal."""
    if target.beta is None:
        return drawn
    before, after = (
        target.evaluate(rows, gradient=False).log_density
        - target.untempered().evaluate(rows, gradient=False).log_density
        for rows in (position, drawn)
    )
    accepted, _ = metropolis.accepts(after - before, randomness)
    return drawn.where(accepted.unsqueeze(-1), position)
