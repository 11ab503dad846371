"""Schedules the tuning of a kernel over its warm-up."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc.adaptation.length import MOST_STEPS, Length
from torchmc.adaptation.metric import Window
from torchmc.adaptation.step_size import StepSize
from torchmc.dynamics import metrics
from torchmc.dynamics.point import Point
from torchmc.kernels.hmc import HMC
from torchmc.kernels.kernel import Info, Kernel, TunedKernel, Tuning
from torchmc.kernels.nuts import NUTS
from torchmc.targets.space import Space

_UNTUNED_STEPS = 8
"""The mean length of HMC's trajectory, when it is neither given nor tuned."""
_LAST_SHARE = 0.15
"""The end of the warm-up, in which the metric is fixed and the step size settles."""
_CAUTION, _LAST_CAUTION = 0.1, 0.5
_PARTS = ("_step_size", "_window", "_length")


class Warmup:
    """Holds the `tuning`, which `observe` changes for `steps` transitions, and never after.

    The metric is estimated anew from each of a series of growing windows. If `tempered`, a chain
    hops between modes, so the metric is estimated from the kernel's own moves within them.
    """

    def __init__(
        self,
        kernel: Kernel,
        space: Space,
        position: Tensor,
        steps: int,
        first_step: float | None = None,
        tempered: bool = False,
    ) -> None:
        self._steps, self._count, self._tempered = steps, 0, tempered
        self._step_size: StepSize | None = None
        self._window: Window | None = None
        self._length: Length | None = None
        self._dim, self._space = position.shape[1], space
        step = torch.ones_like(position[:, :1])
        if isinstance(kernel, TunedKernel):
            step *= kernel.step_size or first_step or kernel.first_step_size(self._dim)
        length = getattr(kernel, "steps", None) or _UNTUNED_STEPS
        self.tuning = Tuning(step, metrics.Diagonal(position.new_ones(1, 1)), length)
        if not isinstance(kernel, TunedKernel):
            return
        if not steps:
            _refuse_tuning(kernel)
            return
        self._kernel = kernel
        aim = kernel.target_acceptance or kernel.best_acceptance(self._dim)
        if kernel.step_size is None and aim:
            self._step_size = StepSize(step[:, 0], aim)
        if kernel.tunes_metric:
            self._form, self._fisher = _metric_kind(kernel, space, tempered)
            self._ends = _window_ends(steps, self._fisher)
            if len(self._ends) < (1 if self._fisher else 2) and _asks_for_metric(kernel):
                raise ValueError(f"warmup={steps} is too short to estimate a metric: give 100")
            self._open_window()
            self.tuning = self.tuning._replace(most_steps=self._most_steps())
        if isinstance(kernel, HMC) and kernel.steps is None:
            self._length = Length(position)

    def observe(self, before: Any, after: Any, info: Info) -> None:
        """Learn from a transition between two states."""
        self._count += 1
        step, metric, length, _ = self.tuning
        last = self._count == self._steps
        if self._length:
            self._observe_length(self._length, before, info)
        if self._step_size:
            heeds = self._kernel.target_acceptance is None and 3 * self._count > self._steps
            if heeds and (unstable := self._kernel.unstable(info)) is not None:
                self._step_size.heed(unstable)
            self._step_size.observe(self._kernel.success(info))
        if self._window:
            by_moves = self._tempered and self._fisher
            self._window.observe(Point.of(after).since(Point.of(before)) if by_moves else after)
            if self._count in self._ends:
                if self._count != self._ends[0] or self._fisher:
                    metric = reaching_neighbours(self._window.metric(metric), self._space)
                self._open_window()
                if self._step_size:
                    caution = _CAUTION if self._window else _LAST_CAUTION
                    self._step_size.restart(self._step_size.settled, caution)
        if self._step_size:
            size = self._step_size.settled if last else self._step_size.current
            step = size.unsqueeze(-1).to(step.dtype)
        if self._length:
            time = self._length.settled if last else self._length.current
            length = min(max(1.0, time / step.median().item()), MOST_STEPS)
        self.tuning = Tuning(step, metric, length, self._most_steps())
        if last:
            self._step_size = self._window = self._length = None

    def state_dict(self) -> dict[str, Any]:
        step, metric, length, _ = self.tuning
        parts = {name: dict(vars(part)) for name in _PARTS if (part := getattr(self, name))}
        return {"count": self._count, "tuning": [step, list(metric), length], "parts": parts}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Into a new warm-up of the same kernel."""
        step, metric, length = saved["tuning"]
        self._count = saved["count"]
        for name in _PARTS:
            if name in saved["parts"]:
                vars(getattr(self, name)).update(saved["parts"][name])
            else:
                setattr(self, name, None)
        self.tuning = Tuning(step, metrics.from_tensors(metric), length, self._most_steps())

    def _most_steps(self) -> float:
        """It rises from 15 to 1023 over the first fifth of the warm-up."""
        progress = 5 * self._count / max(1, self._steps)
        waits_for_metric = self._window is not None and progress < 1
        return 2 ** (4 + 6 * progress) - 1 if waits_for_metric else math.inf

    def _open_window(self) -> None:
        ends = [end for end in self._ends if end > self._count]
        self._window = None
        if ends:
            self._window = Window(self._form, self._fisher, ends[0] - self._count, self._dim)

    def _observe_length(self, length: Length, before: Point, info: Info) -> None:
        assert info.end is not None
        step, metric, *_ = self.tuning
        length.observe(
            before.position,
            info.end.point.position,
            metric.push(info.end.momentum),
            self._kernel.success(info),
            time=info.stats["steps"] * step[:, 0],
            step=step.median().item(),
        )


def _asks_for_metric(kernel: TunedKernel) -> bool:
    return kernel.metric not in ("auto", "identity") or kernel.estimator != "auto"


def _refuse_tuning(kernel: TunedKernel) -> None:
    if kernel.target_acceptance or _asks_for_metric(kernel):
        raise ValueError(
            "with warmup=0 nothing is tuned: leave out target_acceptance, metric and estimator, "
            "or give a warmup"
        )


def _metric_kind(kernel: TunedKernel, space: Space, tempered: bool) -> tuple[str, bool]:
    """The form of the metric, and whether gradients help to estimate it.

    A network's correlations change from place to place. `experiments.metric_choice` has the
    measurements.
    """
    network = space.is_network
    form: str = kernel.metric
    if form == "auto" and space.ranges:
        form = "diagonal"
    elif form == "auto":
        dense, low_rank = (0, 0) if network else (64, 1000) if kernel.uses_gradient else (5, 0)
        form = (
            "dense" if space.dim <= dense else "low_rank" if space.dim <= low_rank else "diagonal"
        )
    if kernel.estimator != "auto":
        return form, kernel.estimator == "fisher"
    # Only long trajectories move far enough for their variance to do as well.
    roams = network and isinstance(kernel, HMC | NUTS) and not tempered
    return form, kernel.uses_gradient and not roams


def reaching_neighbours(metric: metrics.Metric, space: Space) -> metrics.Metric:
    """However little a discrete value has varied, a step must be able to change it."""
    if not space.ranges:
        return metric
    return metrics.Diagonal(metric.scale.clamp(min=0.5 * space.is_discrete))


def _window_ends(steps: int, fisher: bool) -> list[int]:
    """Draws alone need longer windows, and the first, spent arriving, is passed over."""
    shortest, growth = (10, 1.4) if fisher else (25, 2.0)
    ends = [steps - max(10, round(_LAST_SHARE * steps))]
    while (earlier := min(round(ends[-1] / growth), ends[-1] - shortest)) >= shortest:
        ends.append(earlier)
    return ends[::-1] if ends[0] >= shortest else []
