"""What every transition has in common."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor

from torchmc import arguments
from torchmc.dynamics.leapfrog import Phase
from torchmc.dynamics.metrics import Metric
from torchmc.dynamics.randomness import Randomness
from torchmc.targets.target import Target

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
    """What happened in a transition. `stats` has [chains] tensors; `end` is HMC's proposal."""

    stats: dict[str, Tensor]
    end: Phase | None = None


class Kernel(ABC):
    """Immutable configuration. A state has a `position`, [chains, dim]."""

    exact: ClassVar[bool] = True
    uses_gradient: ClassVar[bool] = True

    def init(self, target: Target, position: Tensor, *, seed: int = 0, warmup: int = 0) -> Any:
        """The state at `position`, for a run with this seed and this many steps of warm-up."""
        return target.evaluate(position, self.uses_gradient)

    def refresh(self, target: Target, state: Any) -> Any:
        """The state after the target has changed."""
        return self.init(target, state.position)

    @abstractmethod
    def step(
        self, target: Target, state: Any, tuning: Tuning, randomness: Randomness
    ) -> tuple[Any, Info]:
        """One transition of every chain."""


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

    @property
    def tunes_metric(self) -> bool:
        return self.metric != "identity" and (self.metric != "auto" or self.step_size is None)

    @abstractmethod
    def best_acceptance(self, dim: int) -> float:
        """The default of `target_acceptance`."""

    def first_step_size(self, dim: int) -> float:
        """A step that suits a standard normal."""
        return dim**-0.25

    def _settle(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)
