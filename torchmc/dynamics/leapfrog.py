"""Hamiltonian dynamics, with H = −log density + |momentum|²/2."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.dynamics.metrics import Metric
from torchmc.dynamics.point import Evaluate, Point

DIVERGENCE = 1000.0
"""A trajectory has diverged if its energy rises by more than this."""


class Phase(NamedTuple):
    """`force` is the metric's pull on the point's gradient."""

    point: Point
    momentum: Tensor
    force: Tensor


def launch(point: Point, momentum: Tensor, metric: Metric) -> Phase:
    return Phase(point, momentum, metric.pull(point.gradient))


def leapfrog(evaluate: Evaluate, phase: Phase, metric: Metric, step: Tensor) -> Phase:
    """Half a kick, a drift and half a kick. `step` is [chains, 1], and negative to go back."""
    momentum = torch.addcmul(phase.momentum, step, phase.force, value=0.5)
    point = evaluate(torch.addcmul(phase.point.position, step, metric.push(momentum)))
    force = metric.pull(point.gradient)
    return Phase(point, momentum.addcmul_(step, force, value=0.5), force)


def energy(log_density: Tensor, momentum: Tensor) -> Tensor:
    return momentum.square().sum(-1, dtype=torch.float64).mul_(0.5).sub_(log_density)
