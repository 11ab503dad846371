"""Microcanonical dynamics (Robnik et al. 2023): the speed is constant, and the force only steers.

The velocity has the length √dim that a Gaussian momentum typically has, so a step size means what
it does in Hamiltonian dynamics. In one dimension there is nothing to steer.
"""

import torch
from torch import Tensor

from torchmc.dynamics.leapfrog import HAMILTONIAN, Dynamics, Phase
from torchmc.dynamics.metrics import Metric
from torchmc.dynamics.point import Evaluate, Point

_DIVERGENCE = 20.0
"""At a constant speed, an unstable step does not blow up: its error seldom nears 1000."""


def launch(point: Point, direction: Tensor, metric: Metric) -> Phase:
    work = torch.zeros_like(point.log_density)
    return Phase(point, _at_speed(direction), metric.pull(point.gradient), work)


def leapfrog(evaluate: Evaluate, phase: Phase, metric: Metric, step: Tensor) -> Phase:
    velocity, first = _steer(phase.momentum, phase.force, step / 2)
    point = evaluate(torch.addcmul(phase.point.position, step, metric.push(velocity)))
    force = metric.pull(point.gradient)
    velocity, second = _steer(velocity, force, step / 2)
    return Phase(point, velocity, force, phase.work + first + second)


def energy(phase: Phase) -> Tensor:
    """Its change along a trajectory is minus the log of the Metropolis ratio."""
    return phase.work - phase.point.log_density


_ISOKINETIC = Dynamics(launch, leapfrog, energy, _DIVERGENCE)


def dynamics(dim: int) -> Dynamics:
    return _ISOKINETIC if dim > 1 else HAMILTONIAN


def _steer(velocity: Tensor, force: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """The exact turn under a constant force, and the work done.

    With c the cosine of the angle between the two, and δ = √d·|force|·time / (d − 1), the work is
    (d − 1)·log(cosh δ + c·sinh δ). Here that is written so that it cannot overflow.
    """
    dim = velocity.shape[-1]
    strength = _dot(force, force).sqrt().clamp(min=torch.finfo(force.dtype).tiny ** 0.5)
    cosine = (_dot(velocity, force) / (strength * dim**0.5)).clamp(-1, 1)
    turn = strength * time * (dim**0.5 / (dim - 1))
    lost = -(-turn).expm1()
    work = (dim - 1) * (turn + (0.5 * (cosine - 1) * lost * (2 - lost)).log1p())
    towards = lost * (2 + lost * (cosine - 1)) * dim**0.5 / strength
    turned = torch.addcmul(
        (2 - 2 * lost).to(force.dtype) * velocity, towards.to(force.dtype), force
    )
    return _at_speed(turned), work.squeeze(-1)


def _at_speed(direction: Tensor) -> Tensor:
    return direction * (direction.shape[-1] / _dot(direction, direction)).sqrt().to(direction.dtype)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True, dtype=torch.float64)
