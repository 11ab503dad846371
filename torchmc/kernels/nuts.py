"""The No-U-Turn sampler, for chains in lock step."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc import arguments
from torchmc.dynamics import metropolis, uturn
from torchmc.dynamics.leapfrog import DIVERGENCE, Phase, energy, launch, leapfrog
from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.kernel import Info, TunedKernel, Tuning
from torchmc.targets.view import View

_BLOCK_ELEMENTS = 1 << 18
"""Leaves are judged a block at a time, of at most about this size."""


@dataclass(frozen=True, kw_only=True)
class NUTS(TunedKernel):
    """Multinomial NUTS (Hoffman and Gelman 2014; Betancourt 2017), tuned to an acceptance of 0.9.

    A trajectory doubles until it turns back or diverges, at most `max_depth` times. The host waits
    for the device once a doubling, to learn whether any chain goes on.
    """

    max_depth: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(max_depth=arguments.whole("max_depth", self.max_depth, at_least=1))

    def best_acceptance(self, dim: int) -> float:
        return 0.9

    def step(
        self, target: View, state: Point, tuning: Tuning, randomness: Randomness
    ) -> tuple[Point, Info]:
        trajectory = _Trajectory(target, state, tuning, randomness)
        for depth in range(self.max_depth):
            trajectory.double(depth)
            if 4 << depth > tuning.most_steps + 1 or not trajectory.active.any():
                break
        return trajectory.choice, Info(trajectory.stats())


class _Tree(NamedTuple):
    """A stretch of trajectory, and one of its points, chosen in proportion to exp(−energy)."""

    outline: Tensor
    log_weight: Tensor
    choice: Point
    turned: Tensor


class _Trajectory:
    """One transition of all the chains.

    A chain that has stopped is carried along with a step of zero, and its results are ignored.
    """

    def __init__(self, target: View, state: Point, tuning: Tuning, randomness: Randomness) -> None:
        self._target, self._metric, self._randomness = target, tuning.metric, randomness
        self._front = launch(state, randomness.normal(state.position), tuning.metric)
        self._step = tuning.step_size
        self._energy = energy(state.log_density, self._front.momentum)
        # From the back to the front: the position, the force and the momentum of one end, the sum
        # of all the momenta, and the other end in mirror order. A flip then reverses the time.
        position, force, momentum = state.position, self._front.force, self._front.momentum
        self._ends = torch.stack([position, force, *[momentum] * 3, force, position], dim=1)
        self._log_weight = torch.zeros_like(self._energy)
        self._chains = torch.arange(len(position), device=position.device)
        self._block = 1 << max(0, (_BLOCK_ELEMENTS // position.numel()).bit_length() - 1)
        self._gains: list[Tensor] = []
        self._history: list[Tensor] = []
        self.choice = state
        self.active = torch.ones_like(self._energy, dtype=torch.bool)

    def double(self, depth: int) -> None:
        """Grow a tree as long as the trajectory, at a random end of it."""
        if depth:  # The first needs no choice, as a momentum is as likely as its opposite.
            self._choose_end()
        self._history.append(self.active)
        self._intact = self.active
        tree = self._grow(1 << depth)
        sound = self._intact > tree.turned
        # Favouring the new tree over the old leaves the target invariant, and moves farther.
        accepted, _ = metropolis.accepts(tree.log_weight - self._log_weight, self._randomness)
        self.choice = tree.choice.where(accepted & sound, self.choice)
        self._log_weight = self._log_weight.logaddexp(tree.log_weight)
        outline, turned = uturn.join(torch.cat([self._ends[:, 2:5], tree.outline], dim=1))
        front = torch.stack([self._front.force, self._front.point.position], dim=1)
        self._ends = torch.cat([self._ends[:, :2], outline, front], dim=1)
        self.active = sound > turned

    def stats(self) -> dict[str, Tensor]:
        gains = torch.cat(self._gains, dim=1)
        visited = ~gains.isnan()
        steps = visited.sum(1)
        return {
            "acceptance": metropolis.probability(gains).sum(1) / steps,
            "divergent": (gains < -DIVERGENCE).any(1),
            "energy": self._energy,
            "steps": steps,
            "depth": torch.stack(self._history).sum(0),
            "cut_short": self.active,
        }

    def _choose_end(self) -> None:
        flip = self._randomness.uniform(self._step) < 0.5
        self._ends = self._ends.flip(1).where(flip.unsqueeze(-1), self._ends)
        self._step = self._step.neg().where(flip, self._step) * self.active.unsqueeze(-1)
        momentum, force, position = self._ends[:, 4:].unbind(1)
        self._front = Phase(self._front.point._replace(position=position), momentum, force)

    def _grow(self, size: int) -> _Tree:
        """Blocks merge as the digits of a binary counter carry, so few are held at once."""
        stack: list[_Tree] = []
        for count in range(1, max(1, size // self._block) + 1):
            tree = self._leaves(min(size, self._block))
            for _ in range((count & -count).bit_length() - 1):
                tree = self._merge(stack.pop(), tree)
            stack.append(tree)
        return stack[0]

    def _merge(self, earlier: _Tree, later: _Tree) -> _Tree:
        outline, turned = uturn.join(torch.cat([earlier.outline, later.outline], dim=1))
        log_weight = earlier.log_weight.logaddexp(later.log_weight)
        accepted, _ = metropolis.accepts(later.log_weight - log_weight, self._randomness)
        choice = later.choice.where(accepted, earlier.choice)
        return _Tree(outline, log_weight, choice, turned | earlier.turned | later.turned)

    def _leaves(self, count: int) -> _Tree:
        """Take `count` steps, and judge all their subtrees of one size in a single call."""
        phases = []
        for _ in range(count):
            self._front = leapfrog(self._target.evaluate, self._front, self._metric, self._step)
            phases.append(self._front)
        columns = zip(*((*phase.point, phase.momentum) for phase in phases), strict=True)
        position, log_density, gradient, momenta = (torch.stack(c, dim=1) for c in columns)
        gains = metropolis.admissible(self._energy.unsqueeze(-1) - energy(log_density, momenta))
        self._tally(gains)
        outlines, turned = uturn.outline(momenta), torch.zeros_like(self.active)
        if count == 1:
            return _Tree(outlines[:, 0], gains[:, 0], self._front.point, turned)
        while (count := count // 2) > 0:
            outlines, turns = uturn.join(outlines.reshape(len(gains), count, 6, -1))
            turned |= turns.any(1)
        # The largest of the log weights plus Gumbel noise is a draw in proportion to the weights.
        index = (gains - self._randomness.uniform(gains).log_().neg_().log_()).argmax(1)
        at = self._chains, index
        choice = Point(position[at], log_density[at], gradient[at])
        return _Tree(outlines[:, 0], gains.logsumexp(1), choice, turned)

    def _tally(self, gains: Tensor) -> None:
        """Keep the gains up to a chain's first divergence, with NaN for those after it."""
        intact = torch.cat([self._intact.unsqueeze(-1), gains >= -DIVERGENCE], dim=1)
        intact = intact.cummin(1).values
        self._gains.append(gains.where(intact[:, :-1], math.nan))
        self._intact = intact[:, -1]
