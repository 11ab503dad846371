"""Samplers that move at a constant speed, one exact and one approximate."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc import arguments
from torchmc.dynamics import isokinetic
from torchmc.dynamics.leapfrog import Dynamics, Phase
from torchmc.dynamics.metrics import Metric
from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.hmc import HMC, verdict
from torchmc.kernels.kernel import Info, Tuning
from torchmc.targets.view import View

_MEMORY = 2.0
"""The time in which MCLMC forgets its direction. In a time of 1 it goes a standard deviation."""
_TESTED = 10
"""The multiple of `energy_error` above which MCLMC makes a Metropolis test."""
_WORST_ERROR = 1e30


@dataclass(frozen=True, kw_only=True)
class MAMS(HMC):
    """The Metropolis-adjusted microcanonical sampler (arXiv 2503.01707).

    It is HMC with a velocity of constant length, which a steep gradient cannot blow up.
    """

    def best_acceptance(self, dim: int) -> float:
        """At 0.9, about half the runs on a small tanh network diverge somewhere."""
        return 0.95

    def unstable(self, info: Info) -> Tensor | None:
        return info.stats["divergent"] if self.exact else None

    def _dynamics(self, dim: int) -> Dynamics:
        return isokinetic.dynamics(dim)


class _State(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    velocity: Tensor


@dataclass(frozen=True, kw_only=True)
class MCLMC(MAMS):
    """Microcanonical Langevin Monte Carlo (Robnik and Seljak 2024). Its draws are approximate.

    A transition renews a part of the velocity, and takes about `steps` steps. It is tested only if
    its error is far above the usual, as at a steep wall, which would else fling the chain away.

    Args:
        energy_error: the square of a step's error in the energy, per dimension, that the step size
            is tuned to give in a typical transition. The bias grows as its cube root.
    """

    energy_error: float = 5e-4

    exact = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(energy_error=arguments.real("energy_error", self.energy_error, above=0))
        if self.target_acceptance is not None:
            raise ValueError("MCLMC is tuned by energy_error, not by target_acceptance")

    def best_acceptance(self, dim: int) -> float:
        return 0.5

    def success(self, info: Info) -> Tensor:
        """The error grows as the sixth power of the step."""
        return 0.5 ** (info.stats["energy_error"] / self.energy_error) ** (1 / 3)

    def init(self, target: View, position: Tensor, *, seed: int = 0, warmup: int = 0) -> _State:
        return _State(
            *target.evaluate(position), Randomness(seed, position.device).normal(position)
        )

    def refresh(self, target: View, state: _State) -> _State:
        return _State(*target.evaluate(state.position), state.velocity)

    def step(  # type: ignore[override]
        self, target: View, state: _State, tuning: Tuning, randomness: Randomness
    ) -> tuple[_State, Info]:
        dynamics, steps = self._dynamics(state.position.shape[1]), self._length(tuning, randomness)
        noise, time = randomness.normal(state.position), tuning.step_size * tuning.steps
        start, errors = target.fused(_renew, state, noise, tuning.metric, time, dynamics)
        end, errors = target.fused(
            _leap, (start, errors), tuning.metric, tuning.step_size, dynamics, times=steps
        )
        uniform, bound = randomness.uniform(errors), _TESTED * self.energy_error
        errors = errors / (steps * state.position.shape[1])
        state, chance, divergent = target.fused(
            _finish, start, end, errors <= bound, uniform, dynamics
        )
        stats = {"acceptance": chance, "divergent": divergent}
        stats["energy_error"] = errors.nan_to_num(_WORST_ERROR, _WORST_ERROR)
        stats["steps"] = torch.full_like(errors, steps, dtype=torch.int64)
        return state, Info(stats, end)


def _renew(
    _: View, state: _State, noise: Tensor, metric: Metric, time: Tensor, dynamics: Dynamics
) -> tuple[Phase, Tensor]:
    fresh = -(time * (-2 / _MEMORY)).expm1()
    velocity = (1 - fresh).sqrt() * state.velocity + fresh.sqrt() * noise
    return dynamics.launch(Point.of(state), velocity, metric), torch.zeros_like(state.log_density)


def _leap(
    target: View, carried: tuple[Phase, Tensor], metric: Metric, step: Tensor, dynamics: Dynamics
) -> tuple[Phase, Tensor]:
    before, errors = carried
    after = dynamics.leapfrog(target.evaluate, before, metric, step)
    return after, errors + (dynamics.energy(after) - dynamics.energy(before)).square()


def _finish(
    _: View, start: Phase, end: Phase, accurate: Tensor, uniform: Tensor, dynamics: Dynamics
) -> tuple[_State, Tensor, Tensor]:
    """A trajectory is as accurate as its reverse, so testing only the others keeps their balance.

    A chain that is rejected turns back from where it started.
    """
    gain = (dynamics.energy(start) - dynamics.energy(end)).masked_fill(accurate, 0)
    accepted, chance, divergent = verdict(gain, uniform, dynamics)
    velocity = end.momentum.where(accepted.unsqueeze(-1), -start.momentum)
    state = _State(*end.point.where(accepted, start.point), velocity)
    return state, chance, divergent
