"""What every transition has in common."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from torchmc import arguments
from torchmc.dynamics.leapfrog import Phase
from torchmc.dynamics.metrics import Metric
from torchmc.dynamics.randomness import Randomness
from torchmc.targets.problem import Problem
from torchmc.targets.space import Space
from torchmc.targets.view import View

MetricName = Literal["auto", "identity", "diagonal", "low_rank", "dense"]


class Tuning(NamedTuple):
    """`step_size` is [chains, 1]. `steps` is the mean number in a trajectory of HMC.

    `most_steps` keeps trajectories short early in a warm-up, when long ones would be wasted.
    """

    step_size: Tensor
    metric: Metric
    steps: float
    most_steps: float = math.inf


class Info(NamedTuple):
    """What happened in a transition. `stats` has [chains] tensors; `end` is HMC's proposal.

    `parts` are the transitions of a composite kernel's members.
    """

    stats: dict[str, Tensor]
    end: Phase | None = None
    parts: tuple[Any, ...] = ()


class Transition(NamedTuple):
    before: Any
    after: Any
    info: Info


class Kernel(ABC):
    """Immutable configuration. A state is a named tuple with a `position`, [chains, dim]."""

    exact = True
    uses_gradient = True
    compares_densities = True
    """Whether a step rests on the log density of all the data, as a Metropolis test does."""

    def on(self, *names: str, repeat: int = 1) -> Kernel:
        """This kernel, `repeat` times over, on the variables that these names or globs match."""
        from torchmc.kernels.composition import Block

        return Block(self, names, repeat)

    def moves(self, problem: Problem, space: Space) -> list[str]:
        """The variables of `space` that it updates. It raises if it cannot run there."""
        if self.uses_gradient:
            refuse_discrete(self, space)
        return space.names

    def check_moves_all(self, problem: Problem, space: Space) -> None:
        moved = self.moves(problem, space)
        if still := [name for name in space.names if name not in moved]:
            raise ValueError(
                f"{still} would never move: add a kernel for them, as in "
                f"kernels.Cycle(…, kernels.Slice().on({still[0]!r}))"
            )

    def usual_warmup(self, problem: Problem) -> int:
        return 1000

    def init(self, target: View, position: Tensor, *, seed: int = 0, warmup: int = 0) -> Any:
        """The state at `position`, for a run with this seed and this many steps of warm-up."""
        return target.evaluate(position, self.uses_gradient)

    def refresh(self, target: View, state: Any) -> Any:
        """The state after the target has changed, or another kernel has set the position."""
        return self.init(target, state.position)

    @abstractmethod
    def step(
        self, target: View, state: Any, tuning: Tuning, randomness: Randomness
    ) -> tuple[Any, Info]:
        """One transition of every chain."""

    def _settle(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


def refuse_discrete(kernel: Kernel, space: Space) -> None:
    if space.ranges:
        raise ValueError(
            f"{type(kernel).__name__} cannot move the discrete {list(space.ranges)}. Leave method "
            "out, or put it on the other variables, as in Cycle(NUTS().on(…), Gibbs())."
        )


@dataclass(frozen=True, kw_only=True)
class TunedKernel(Kernel):
    """A kernel with a step size and a metric, which a warm-up tunes.

    Args:
        step_size: fixes it. The "auto" metric is then the identity.
        target_acceptance: the mean acceptance probability that the step size is tuned to.
        metric: the form of each chain's estimate of the covariance. "auto" goes by the dimension.
        estimator: "fisher" makes that estimate from draws and gradients, "variance" from draws.
    """

    step_size: float | None = None
    target_acceptance: float | None = None
    metric: MetricName = "auto"
    estimator: Literal["auto", "fisher", "variance"] = "auto"

    def __post_init__(self) -> None:
        if self.step_size is not None:
            self._settle(step_size=arguments.real("step_size", self.step_size, above=0))
        if self.target_acceptance is not None:
            aim = arguments.real("target_acceptance", self.target_acceptance, above=0, below=1)
            self._settle(target_acceptance=aim)
            if self.step_size is not None:
                raise ValueError("target_acceptance tunes the step size: give it or step_size")
        arguments.choice("metric", self.metric, MetricName.__args__)  # type: ignore[attr-defined]
        estimators = ["auto", "variance", "fisher"][: 2 + self.uses_gradient]
        arguments.choice("estimator", self.estimator, estimators)
        if self.estimator != "auto" and not self.tunes_metric:
            raise ValueError("estimator has no effect here: ask for a metric to be estimated")

    def moves(self, problem: Problem, space: Space) -> list[str]:
        names = super().moves(problem, space)
        if space.ranges and self.metric in ("dense", "low_rank"):
            raise ValueError(f"the discrete {list(space.ranges)} need a diagonal metric")
        return names

    @property
    def tunes_metric(self) -> bool:
        return self.metric != "identity" and (self.metric != "auto" or self.step_size is None)

    @abstractmethod
    def best_acceptance(self, dim: int) -> float | None:
        """The default of `target_acceptance`. None leaves the step size as it starts."""

    def success(self, info: Info) -> Tensor:
        """For each chain, what is tuned to that value. It falls from 1 to 0 as the step grows."""
        return info.stats["acceptance"]

    def unstable(self, info: Info) -> Tensor | None:
        """The chains whose transition calls for a higher acceptance than the default."""
        return None

    def first_step_size(self, dim: int) -> float:
        """A step that suits a standard normal."""
        return dim**-0.25
