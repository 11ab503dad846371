"""References that are fitted to the target: to draws of it, or at its modes.

Each Gaussian is mixed evenly with a Student t, which bounds the weights in the tails.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation.metric import shared_metric
from torchmc.adaptation.shared import PARTICLES_PER_DIMENSION
from torchmc.dynamics.metrics import Dense, Diagonal, Metric
from torchmc.dynamics.point import Point
from torchmc.errors import SamplingError
from torchmc.evidence.blend import Blend, GaussianPart, StudentPart
from torchmc.targets.space import Space
from torchmc.targets.view import View

_MOST_DENSE = 2048
_NEWTON_STEPS, _HALVINGS = 200, 16
_PROBE = 0.25
"""In standard deviations. So wide a difference is not troubled by rounding, or by kinks."""
_EVEN_SHARE = 0.1
"""Of a mixture of modes, in case Laplace's estimate of some mass is far too low."""


class Mode(NamedTuple):
    """With Laplace's estimate of the log of its mass."""

    gaussian: GaussianPart
    log_mass: Tensor


def fit_to(target: View, position: Tensor, gradient: bool) -> Blend:
    """The t has the draws' covariance. Given gradients, the Gaussian is exact for a Gaussian."""
    space, rows = _continuous(target.space), position.double()
    dense = space.dim <= min(len(rows) / PARTICLES_PER_DIMENSION, _MOST_DENSE)
    form, unit = "dense" if dense else "diagonal", Diagonal(rows.new_ones(1, 1))
    center, factor = rows.mean(0), _factor(shared_metric(form, rows, None, unit))
    student = StudentPart(center, factor)
    if gradient:
        slopes = target.evaluate(position).gradient.double().nan_to_num(0, 0, 0)
        metric = shared_metric(form, rows, slopes, unit)
        center = center + metric.push(metric.pull(slopes.mean(0, keepdim=True)))[0]
        factor = _factor(metric)
    return Blend([GaussianPart(center, factor), student], space.dtype)


def laplace(target: View) -> Blend:
    """At the mode nearest the start."""
    space = _continuous(target.space)
    if space.dim > _MOST_DENSE:
        raise ValueError(f"a Laplace fit takes at most {_MOST_DENSE} dimensions, got {space.dim}")
    if mode := climbed(target, target.problem.start()[0], _NEWTON_STEPS):
        return about([mode], space)
    raise SamplingError(
        "no mode was found for the Laplace fit: the density may be flat, or rise without bound, as "
        "a funnel does. Leave reference out, or pass draws from sample() as the reference."
    )


def about(modes: Sequence[Mode], space: Space) -> Blend:
    gaussians, log_masses = zip(*modes, strict=True)
    shares = torch.stack(log_masses).softmax(0) + _EVEN_SHARE / len(modes)
    students = [StudentPart(gaussian.center, gaussian.factor) for gaussian in gaussians]
    return Blend([*gaussians, *students], space.dtype, shares.repeat(2))


def climbed(target: View, start: Tensor, steps: int) -> Mode | None:
    """By Newton's method, with the curvature from differences of gradients along its own axes."""
    center = start.double()
    axes = torch.diag(0.01 * (1 + center.abs()))
    shares = 0.5 ** torch.arange(_HALVINGS, dtype=center.dtype, device=center.device).unsqueeze(-1)

    def at(rows: Tensor) -> Point:
        return target.evaluate(rows.to(start.dtype))

    for _ in range(steps):
        probes = at(center + _PROBE * torch.cat([axes, -axes, 0 * axes[:1]]))
        if not (probes.log_density.isfinite().all() and probes.gradient.isfinite().all()):
            axes = axes / 4
            continue
        height, slope = probes.log_density[-1], probes.gradient[-1].double()
        ahead, behind = (probes.gradient[:-1].double() @ axes.T).chunk(2)
        change = (behind - ahead) / (2 * _PROBE)
        signed, vectors = torch.linalg.eigh((change + change.T) / 2)
        curvatures, turned = signed.abs().clamp(min=1e-4).unsqueeze(-1), vectors.T @ axes
        # The probes take only half the change of scale, or they would swing about it.
        factor, axes = (turned * curvatures**-0.5).T, turned * curvatures**-0.25
        trials = center + shares * (factor @ (factor.T @ slope))
        gain, best = (at(trials).log_density.nan_to_num(-torch.inf) - height).max(0)
        center = trials[best] if gain > 0 else center
        if gain < 1e-3 and signed.min() > 0.5 and signed.max() < 2:
            gaussian = GaussianPart(center, factor)
            return Mode(gaussian, height - gaussian.evaluate(center[None], False).log_density[0])
        if gain < 1e-3 and signed.min() < 0:  # A saddle.
            center = center + factor[:, 0]
    return None


def _continuous(space: Space) -> Space:
    if space.ranges:
        raise ValueError(
            f"a fit needs real variables, and {list(space.ranges)} are discrete. Leave method and "
            "reference out, to anneal."
        )
    return space


def _factor(metric: Metric) -> Tensor:
    scale = metric.scale[0]
    return scale.unsqueeze(-1) * metric.root[0] if isinstance(metric, Dense) else scale
