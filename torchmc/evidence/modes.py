"""Finds a target's modes by climbing, and tells whether some particles have missed one."""

import math

import torch
from torch import Tensor

from torchmc.diagnostics import weights
from torchmc.dynamics import metropolis
from torchmc.dynamics.randomness import Randomness
from torchmc.evidence.fits import Mode, about, climbed
from torchmc.targets.view import View

_MATERIAL_SHARE = 0.015
_MOST_MODES, _NEWTON_STEPS, _MOST_CLIMBED = 32, 40, 256
_LOCAL_DRAWS = 256


def can_climb(target: View, gradient: bool) -> bool:
    return gradient and not target.space.ranges and target.space.dim <= _MOST_CLIMBED


def at_start(target: View) -> list[Mode]:
    """That of the problem's start, if there is one. It may be too narrow for annealing to meet."""
    mode = climbed(target, target.problem.start()[0], _NEWTON_STEPS)
    return [mode] if mode else []


def among(target: View, found: Tensor, modes: list[Mode]) -> list[Mode]:
    """Those and more, each climbed from the point that the rest fit worst, until none is new."""
    heights = metropolis.admissible(target.evaluate(found, gradient=False).log_density)
    while len(modes) < _MOST_MODES:
        fitted = about(modes, target.space).evaluate(found, False).log_density if modes else 0
        mode = climbed(target, found[(heights - fitted).argmax()], _NEWTON_STEPS)
        if not mode or any(old.gaussian.distance(mode.gaussian.center) < 1 for old in modes):
            break
        modes = [*modes, mode]
    return modes


def is_missed(
    mode: Mode, target: View, position: Tensor, log_evidence: float, randomness: Randomness
) -> bool:
    """Whether far fewer of these draws are near it than its mass calls for."""
    if mode.log_mass < log_evidence + math.log(_MATERIAL_SHARE):
        return False
    # Laplace's mass can be far too high. Importance sampling with capped weights is not.
    drawn = mode.gaussian.draw(_LOCAL_DRAWS, randomness).to(position.dtype)
    heights = (side.evaluate(drawn, False).log_density for side in (target, mode.gaussian))
    logs = metropolis.admissible(torch.sub(*heights)).clamp(max=mode.log_mass + 1)
    share = math.exp(min(0, weights.log_mean(logs) - log_evidence))
    near = mode.gaussian.distance(position) < target.space.dim**0.5 + 4
    return share > _MATERIAL_SHARE and near.double().mean().item() < share / 4
