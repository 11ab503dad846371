"""A trajectory of leapfrog steps, then a Metropolis test."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmc import arguments
from torchmc.dynamics import metropolis
from torchmc.dynamics.leapfrog import HAMILTONIAN, Dynamics, Phase, launch, leapfrog
from torchmc.dynamics.metrics import Metric
from torchmc.dynamics.point import Evaluate, Point
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.kernel import Info, TunedKernel, Tuning
from torchmc.targets.view import View


class _Trajectory(TunedKernel):
    def step(
        self, target: View, state: Point, tuning: Tuning, randomness: Randomness
    ) -> tuple[Point, Info]:
        dynamics = self._dynamics(state.position.shape[1])
        noise, uniform = randomness.normal(state.position), randomness.uniform(state.log_density)
        start = target.fused(_launch, state, noise, tuning.metric, dynamics)
        end = self._travel(target, start, tuning, steps := self._length(tuning, randomness))
        point, chance, divergent, energy = target.fused(_test, start, end, uniform, dynamics)
        stats = {"acceptance": chance, "divergent": divergent}
        if dynamics is HAMILTONIAN:  # E-BFMI is about how a new momentum changes it.
            stats["energy"] = energy
        stats["steps"] = torch.full_like(uniform, steps, dtype=torch.int64)
        return point, Info(stats, end)

    def _dynamics(self, dim: int) -> Dynamics:
        return HAMILTONIAN

    def _length(self, tuning: Tuning, randomness: Randomness) -> int:
        return 1

    def _travel(self, target: View, start: Phase, tuning: Tuning, steps: int) -> Phase:
        dynamics = self._dynamics(start.momentum.shape[1])
        return target.fused(_leap, start, tuning.metric, tuning.step_size, dynamics, times=steps)


def _launch(_: View, state: Point, noise: Tensor, metric: Metric, dynamics: Dynamics) -> Phase:
    return dynamics.launch(state, noise, metric)


def _leap(target: View, phase: Phase, metric: Metric, step: Tensor, dynamics: Dynamics) -> Phase:
    return dynamics.leapfrog(target.evaluate, phase, metric, step)


def _test(
    _: View, start: Phase, end: Phase, uniform: Tensor, dynamics: Dynamics
) -> tuple[Point, Tensor, Tensor, Tensor]:
    """The next state, the chance of acceptance, whether it diverged, and the first energy."""
    before = dynamics.energy(start)
    accepted, chance, divergent = verdict(before - dynamics.energy(end), uniform, dynamics)
    return end.point.where(accepted, start.point), chance, divergent, before


def verdict(gain: Tensor, uniform: Tensor, dynamics: Dynamics) -> tuple[Tensor, Tensor, Tensor]:
    """From the fall in energy: the decision, its chance, and whether the trajectory diverged."""
    gain = metropolis.admissible(gain)
    return *metropolis.decide(gain, uniform), gain < -dynamics.divergence


@dataclass(frozen=True, kw_only=True)
class MALA(_Trajectory):
    """The Metropolis-adjusted Langevin algorithm, tuned to an acceptance of 0.574.

    It proposes from N(x + τ·∇log p, 2τ·I), with τ = step_size²/2. That is one leapfrog step, whose
    change of energy is the Hastings ratio.
    """

    def best_acceptance(self, dim: int) -> float:
        return 0.574


@dataclass(frozen=True, kw_only=True)
class HMC(_Trajectory):
    """Hamiltonian Monte Carlo, tuned to an acceptance of 0.8.

    A trajectory has from 1 to 2·steps − 1 leapfrog steps, at random, so that it cannot resonate
    with the target. Left out, `steps` is tuned by the ChEES criterion (Hoffman et al. 2021).
    """

    steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None:
            self._settle(steps=arguments.whole("steps", self.steps, at_least=1))

    def best_acceptance(self, dim: int) -> float:
        return 0.8

    def _length(self, tuning: Tuning, randomness: Randomness) -> int:
        return 1 + int(randomness.shared.random() * min(2 * tuning.steps - 1, tuning.most_steps))


@dataclass(frozen=True, kw_only=True)
class SplitHMC(HMC):
    """Symmetric split HMC (Cobb and Jalaian 2021), on one minibatch's gradient at a time.

    A step sweeps through the minibatches and back, with a kick from each and a drift between them.
    The test is on all the data, so the draws are exact. `batch_size` defaults to the posterior's.
    """

    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None:
            self._settle(batch_size=arguments.whole("batch_size", self.batch_size, at_least=1))

    def _travel(self, target: View, start: Phase, tuning: Tuning, steps: int) -> Phase:
        sweep = _sweep(target, target.problem.split(self.batch_size))
        step = tuning.step_size / len(sweep)
        phase = launch(sweep[-1](start.point.position), start.momentum, tuning.metric)
        for _ in range(steps):
            for evaluate in sweep:
                phase = leapfrog(evaluate, phase, tuning.metric, step)
        return phase._replace(point=target.evaluate(phase.point.position))


def _sweep(target: View, batches: Sequence[tuple[Tensor, ...]]) -> list[Evaluate]:
    """The parts of the target in the order 2, …, M, …, 1, weighted to average the whole."""
    count = len(batches)

    def part(index: int) -> Evaluate:
        weight = (count - 1.0) * (2 if index in (0, count - 1) else 1)
        return lambda position: target.part(position, batches[index], weight / count, weight)

    return [part(index) for index in [*range(1, count), *range(count - 2, -1, -1)]]
