"""The cluster move of an Ising lattice."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.kernel import Info, Kernel, Tuning
from torchmc.models.ising import Ising
from torchmc.targets.problem import Problem
from torchmc.targets.space import Space
from torchmc.targets.view import View


class _State(NamedTuple):
    position: Tensor


@dataclass(frozen=True)
class SwendsenWang(Kernel):
    """`Ising.swendsen_wang`, which barely slows down at the critical temperature."""

    uses_gradient = False

    def moves(self, problem: Problem, space: Space) -> list[str]:
        if not isinstance(problem, Ising):
            raise TypeError("the Swendsen-Wang move is for a torchmc.Ising")
        return space.names

    def init(self, target: View, position: Tensor, *, seed: int = 0, warmup: int = 0) -> _State:
        return _State(position)

    def step(
        self, target: View, state: _State, tuning: Tuning, randomness: Randomness
    ) -> tuple[_State, Info]:
        assert isinstance(target.problem, Ising)
        flipped = target.problem.flipped(state.position, randomness.key(), target.beta)
        return _State(flipped), Info({})
