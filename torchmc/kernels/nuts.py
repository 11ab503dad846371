"""The No-U-Turn sampler, for chains in lock step."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc import arguments
from torchmc.dynamics import metropolis, uturn
from torchmc.dynamics.leapfrog import DIVERGENCE, Phase, energy, leapfrog
from torchmc.dynamics.metrics import Metric
from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.kernel import Info, TunedKernel, Tuning
from torchmc.targets.chunks import power_of_two
from torchmc.targets.view import View

_BLOCK_LEAVES, _BLOCK_ELEMENTS = 32, 1 << 18
"""Leaves are judged a block at a time, of at most these sizes."""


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

    def unstable(self, info: Info) -> Tensor | None:
        return info.stats["divergent"]

    def step(
        self, target: View, state: Point, tuning: Tuning, randomness: Randomness
    ) -> tuple[Point, Info]:
        position, metric = state.position, tuning.metric
        block = min(power_of_two(_BLOCK_ELEMENTS // position.numel()), _BLOCK_LEAVES)
        momentum = randomness.normal(position)
        trajectory = target.fused(_begin, state, momentum, metric, tuning.step_size)
        for depth in range(self.max_depth):
            size = 1 << depth
            uniform = randomness.uniform(trajectory.energy.new_empty(len(position), 2 * size + 2))
            if size <= block:
                trajectory = target.fused(_double, trajectory, metric, uniform, size, block)
            else:
                trajectory = _double(target, trajectory, metric, uniform, size, block)
            if 4 * size > tuning.most_steps + 1 or not trajectory.active.any():
                break
        return trajectory.choice, Info(trajectory.stats())


class _Trajectory(NamedTuple):
    """One transition of all the chains, so far.

    A chain that has stopped is carried along with a step of zero, and its results are ignored.
    `ends` has, from the back to the front: the position, the force and the momentum of one end, the
    sum of all the momenta, and the other end in mirror order. A flip then reverses the time.
    """

    ends: Tensor
    step: Tensor
    energy: Tensor
    log_weight: Tensor
    choice: Point
    active: Tensor
    divergent: Tensor
    depth: Tensor
    steps: Tensor
    chances: Tensor

    def stats(self) -> dict[str, Tensor]:
        return {
            "acceptance": self.chances / self.steps,
            "divergent": self.divergent,
            "energy": self.energy,
            "steps": self.steps,
            "depth": self.depth,
            "cut_short": self.active,
        }


class _Front(NamedTuple):
    """The growing end. `steps` and `chances` add up for as long as a chain has not diverged."""

    phase: Phase
    step: Tensor
    intact: Tensor
    steps: Tensor
    chances: Tensor


class _Tree(NamedTuple):
    """A stretch of trajectory, and one of its points, chosen in proportion to exp(−energy)."""

    outline: Tensor
    log_weight: Tensor
    choice: Point
    turned: Tensor


def _begin(_: View, state: Point, momentum: Tensor, metric: Metric, step: Tensor) -> _Trajectory:
    position, force = state.position, metric.pull(state.gradient)
    ends = torch.stack([position, force, *[momentum] * 3, force, position], dim=1)
    total = energy(state.log_density, momentum)
    zero = torch.zeros_like(total)
    never, count = zero.bool(), zero.long()
    return _Trajectory(ends, step, total, zero, state, ~never, never, count, count, zero)


def _double(
    target: View, trajectory: _Trajectory, metric: Metric, uniform: Tensor, size: int, block: int
) -> _Trajectory:
    """Grow a tree as long as the trajectory, at a random end of it.

    Blocks merge as the digits of a binary counter carry, so few are held at once.
    """
    ends, front = target.fused(_choose_end, trajectory, uniform[:, 0])
    merges = iter(uniform[:, 2 + size : 2 + size + size // block].unbind(1))
    stack: list[_Tree] = []
    for count, own in enumerate(uniform[:, 2 : 2 + size].split(block, dim=1), 1):
        front, tree = target.fused(_leaves, front, metric, trajectory.energy, own)
        for _ in range((count & -count).bit_length() - 1):
            tree = target.fused(_merge, stack.pop(), tree, next(merges))
        stack.append(tree)
    return target.fused(_extend, trajectory._replace(ends=ends), front, stack[0], uniform[:, 1])


def _choose_end(_: View, trajectory: _Trajectory, uniform: Tensor) -> tuple[Tensor, _Front]:
    flip, active = (uniform < 0.5).unsqueeze(-1), trajectory.active
    ends = trajectory.ends.flip(1).where(flip.unsqueeze(-1), trajectory.ends)
    step = trajectory.step.neg().where(flip, trajectory.step) * active.unsqueeze(-1)
    momentum, force, position = ends[:, 4:].unbind(1)
    phase = Phase(trajectory.choice._replace(position=position), momentum, force)
    return ends, _Front(phase, step, active, trajectory.steps, trajectory.chances)


def _leaves(
    target: View, front: _Front, metric: Metric, start: Tensor, uniform: Tensor
) -> tuple[_Front, _Tree]:
    """A step for each random number. All the subtrees of one size are judged in one call."""
    phases, count = [front.phase], uniform.shape[1]
    for _ in range(count):
        phases.append(leapfrog(target.evaluate, phases[-1], metric, front.step))
    columns = zip(*((*phase.point, phase.momentum) for phase in phases[1:]), strict=True)
    *points, momenta = (torch.stack(column, dim=1) for column in columns)
    gains = metropolis.admissible(start.unsqueeze(-1) - energy(points[1], momenta))
    front = _tallied(front._replace(phase=phases[-1]), gains)
    outlines, turned = uturn.outline(momenta), torch.zeros_like(front.intact)
    if count == 1:
        return front, _Tree(outlines[:, 0], gains[:, 0], front.phase.point, turned)
    while (count := count // 2) > 0:
        outlines, turns = uturn.join(outlines.reshape(len(gains), count, 6, -1))
        turned = turned | turns.any(1)
    # The largest of the log weights plus Gumbel noise is a draw in proportion to the weights.
    index = (gains - uniform.log().neg_().log_()).argmax(1, keepdim=True)
    rows = index.unsqueeze(-1).expand(-1, -1, momenta.shape[-1])
    picked = (t.gather(1, at)[:, 0] for t, at in zip(points, (rows, index, rows), strict=True))
    return front, _Tree(outlines[:, 0], gains.logsumexp(1), Point(*picked), turned)


def _tallied(front: _Front, gains: Tensor) -> _Front:
    """Steps count up to a chain's first divergence."""
    diverged = (gains < -DIVERGENCE).long()
    so_far = diverged.cumsum(1)
    visited = (so_far == diverged) & front.intact.unsqueeze(-1)
    return front._replace(
        intact=front.intact & (so_far[:, -1] == 0),
        steps=front.steps + visited.sum(1),
        chances=front.chances + (metropolis.probability(gains) * visited).sum(1),
    )


def _merge(_: View, earlier: _Tree, later: _Tree, uniform: Tensor) -> _Tree:
    outline, turned = uturn.join(torch.cat([earlier.outline, later.outline], dim=1))
    log_weight = earlier.log_weight.logaddexp(later.log_weight)
    accepted = metropolis.decide(later.log_weight - log_weight, uniform)[0]
    choice = later.choice.where(accepted, earlier.choice)
    return _Tree(outline, log_weight, choice, turned | earlier.turned | later.turned)


def _extend(_: View, old: _Trajectory, front: _Front, tree: _Tree, uniform: Tensor) -> _Trajectory:
    sound = front.intact > tree.turned
    # Favouring the new tree over the old leaves the target invariant, and moves farther.
    accepted = metropolis.decide(tree.log_weight - old.log_weight, uniform)[0]
    outline, turned = uturn.join(torch.cat([old.ends[:, 2:5], tree.outline], dim=1))
    tip = [part.unsqueeze(1) for part in (front.phase.force, front.phase.point.position)]
    return _Trajectory(
        ends=torch.cat([old.ends[:, :2], outline, *tip], dim=1),
        step=front.step,
        energy=old.energy,
        log_weight=old.log_weight.logaddexp(tree.log_weight),
        choice=tree.choice.where(accepted & sound, old.choice),
        active=sound > turned,
        divergent=old.divergent | (old.active > front.intact),
        depth=old.depth + old.active,
        steps=front.steps,
        chances=front.chances,
    )
