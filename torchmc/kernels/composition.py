"""Kernels made of kernels: one on a block of the variables, a cycle, and a mixture."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc import arguments
from torchmc.draws.tally import COUNTS
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.kernel import Info, Kernel, Transition
from torchmc.targets.patterns import matching
from torchmc.targets.problem import Problem
from torchmc.targets.space import Space
from torchmc.targets.view import Conditional, View

ORDERS = ("systematic", "random")


class Composite(Kernel):
    """Its tuning is a tuple, with one for each member."""

    def __init__(self, *members: Kernel) -> None:
        if not members or not all(isinstance(member, Kernel) for member in members):
            raise TypeError(
                f"{type(self).__name__} takes one kernel or more, each as an argument of its own, "
                f"such as kernels.NUTS().on('mu'); got {members!r}"
            )
        self.members = members
        self.exact = all(member.exact for member in members)
        self.uses_gradient = any(member.uses_gradient for member in members)
        self.compares_densities = any(member.compares_densities for member in members)

    def usual_warmup(self, problem: Problem) -> int:
        return max(member.usual_warmup(problem) for member in self.members)

    def inner_space(self, space: Space) -> Space:
        """That in which the members move."""
        return space


class _BlockState(NamedTuple):
    position: Tensor
    inner: Any
    space: Space


class Block(Composite):
    """What `Kernel.on` returns."""

    def __init__(self, kernel: Kernel, patterns: Sequence[str], repeat: int) -> None:
        super().__init__(kernel)
        self.kernel, self.patterns = kernel, tuple(patterns)
        self.repeat = arguments.whole("repeat", repeat, at_least=1)
        if not patterns:
            raise TypeError("on() needs the name of a variable, or a glob pattern such as '*'")

    def __repr__(self) -> str:
        return f"{self.kernel!r}.on({', '.join(map(repr, self.patterns))}, repeat={self.repeat})"

    def inner_space(self, space: Space) -> Space:
        return space.only(matching(self.patterns, space.names))

    def moves(self, problem: Problem, space: Space) -> list[str]:
        inner = self.inner_space(space)
        self.kernel.check_moves_all(problem, inner)
        return inner.names

    def init(
        self, target: View, position: Tensor, *, seed: int = 0, warmup: int = 0
    ) -> _BlockState:
        view = Conditional(target, self.inner_space(target.space), position)
        inner = self.kernel.init(view, view.own(position), seed=seed, warmup=warmup * self.repeat)
        return _BlockState(position, inner, view.space)

    def refresh(self, target: View, state: _BlockState) -> _BlockState:
        view = Conditional(target, state.space, state.position)
        moved = state.inner._replace(position=view.own(state.position))
        return state._replace(inner=self.kernel.refresh(view, moved))

    def step(
        self, target: View, state: _BlockState, tuning: Any, randomness: Randomness
    ) -> tuple[_BlockState, Info]:
        view, after = Conditional(target, state.space, state.position), state.inner
        stats: dict[str, Tensor] = {}
        for _ in range(self.repeat):
            before = after
            after, info = self.kernel.step(view, before, tuning[0], randomness)
            stats = accumulated(stats, info.stats)
        outcome = Info(stats, parts=(Transition(before, after, info),))
        return _BlockState(view.widened(after.position), after, state.space), outcome


class _State(NamedTuple):
    """Only the state of member `latest` is sure to be up to date."""

    position: Tensor
    members: tuple[Any, ...]
    stats: tuple[dict[str, Tensor], ...]
    latest: int | None
    warmup_left: int


class _Alternation(Composite):
    """In a warm-up every member takes its turn, so that each is tuned in full."""

    def __repr__(self) -> str:
        options = [f"{k}={v!r}" for k, v in vars(self).items() if k in ("order", "weights")]
        return f"{type(self).__name__}({', '.join([*map(repr, self.members), *options])})"

    @abstractmethod
    def _turns(self, randomness: Randomness) -> Sequence[int]: ...

    def moves(self, problem: Problem, space: Space) -> list[str]:
        return [name for member in self.members for name in member.moves(problem, space)]

    def init(self, target: View, position: Tensor, *, seed: int = 0, warmup: int = 0) -> _State:
        seeds = Randomness(seed, position.device)
        members = tuple(
            member.init(target, position, seed=seeds.key(), warmup=warmup)
            for member in self.members
        )
        # Even with no warm-up, all take a first turn, to have statistics to report.
        return _State(position, members, ({},) * len(members), None, max(1, warmup))

    def refresh(self, target: View, state: _State) -> _State:
        return state._replace(latest=None)

    def step(
        self, target: View, state: _State, tuning: Any, randomness: Randomness
    ) -> tuple[_State, Info]:
        position, latest, members, parts = state.position, state.latest, [*state.members], []
        turns = range(len(members)) if state.warmup_left else self._turns(randomness)
        stats = [{} if i in turns else _idle(earlier) for i, earlier in enumerate(state.stats)]
        for turn in turns:
            kernel, before = self.members[turn], members[turn]
            if turn != latest:
                before = kernel.refresh(target, before._replace(position=position))
            members[turn], info = kernel.step(target, before, tuning[turn], randomness)
            position, latest, stats[turn] = members[turn].position, turn, info.stats
            parts.append(Transition(before, members[turn], info))
        named = {f"{i}.{name}": value for i, own in enumerate(stats) for name, value in own.items()}
        after = _State(position, (*members,), (*stats,), latest, max(0, state.warmup_left - 1))
        return after, Info(named, parts=(*parts,))


class Cycle(_Alternation):
    """Each kernel in turn, in "systematic" order or in a new "random" one each time."""

    def __init__(self, *kernels: Kernel, order: str = "systematic") -> None:
        super().__init__(*kernels)
        self.order = arguments.choice("order", order, ORDERS)

    def _turns(self, randomness: Randomness) -> Sequence[int]:
        return scan(len(self.members), self.order, randomness)


class Mixture(_Alternation):
    """One of the kernels at each transition, picked in proportion to `weights`."""

    def __init__(self, *kernels: Kernel, weights: Sequence[float] | None = None) -> None:
        super().__init__(*kernels)
        weights = [1.0] * len(kernels) if weights is None else weights
        self.weights = tuple(arguments.real("a weight", weight, above=0) for weight in weights)
        if len(self.weights) != len(kernels):
            raise ValueError(f"{len(kernels)} kernels need as many weights, got {len(weights)}")

    def _turns(self, randomness: Randomness) -> Sequence[int]:
        return randomness.shared.choices(range(len(self.members)), self.weights)


def scan(count: int, order: str, randomness: Randomness) -> Sequence[int]:
    """Each number below `count` once."""
    return randomness.shared.sample(range(count), count) if order == "random" else range(count)


def accumulated(earlier: dict[str, Tensor], later: dict[str, Tensor]) -> dict[str, Tensor]:
    """The statistics of two transitions: the sum of their counts, and the later one's figures."""
    return later | {n: earlier[n] + later[n] for n in earlier if n.endswith(COUNTS)}


def _idle(stats: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of a member that has no turn: it counts nothing, and its other figures stand."""
    return {n: torch.zeros_like(v) if n.endswith(COUNTS) else v for n, v in stats.items()}
