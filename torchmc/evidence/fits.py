"""Heavy-tailed references that are fitted to the target: at its mode, or to draws of it."""

import math

import torch
from torch import Tensor

from torchmc.adaptation.metric import shared_metric
from torchmc.dynamics.metrics import Dense, Diagonal, Metric
from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.errors import SamplingError
from torchmc.targets.references import Reference
from torchmc.targets.space import Space
from torchmc.targets.view import View

_DEGREES = 4
_MOST_DENSE = 2048
_NEWTON_STEPS, _HALVINGS = 200, 16
_PROBE = 0.25
"""In standard deviations. So wide a difference is not troubled by rounding, or by kinks."""


class _Ellipsoid:
    """The map z ↦ center + factor·z, in float64. A vector stands for a diagonal factor."""

    def __init__(self, center: Tensor, factor: Tensor) -> None:
        self.center, self._factor = center.double(), factor.double()
        if factor.ndim == 1:
            self._inverse, self.log_volume = 1 / self._factor, self._factor.log().sum()
        else:
            self._inverse, self.log_volume = self._factor.inverse(), self._factor.slogdet()[1]

    def placed(self, z: Tensor) -> Tensor:
        return self.center + _times(z, self._factor.t())

    def standardised(self, position: Tensor) -> Tensor:
        return _times(position - self.center, self._inverse.t())

    def slope(self, by_z: Tensor) -> Tensor:
        return _times(by_z, self._inverse)


class Fit(Reference):
    """An even mixture of a Gaussian and a Student t. The t bounds the weights in the tails."""

    scope = "It covers only the modes that were found, as it rests on a fit to the target."

    def __init__(self, space: Space, normal: _Ellipsoid, student: _Ellipsoid) -> None:
        self._space, self._normal, self._student = space, normal, student

    def draw(self, count: int, randomness: Randomness) -> Tensor:
        like = self._normal.center.new_empty(count, self._space.dim + _DEGREES)
        z, extra = randomness.normal(like).split([self._space.dim, _DEGREES], dim=1)
        heavy = self._student.placed(z * extra.square().mean(1, keepdim=True).rsqrt())
        drawn = heavy.where(randomness.uniform(like[:, :1]) < 0.5, self._normal.placed(z))
        return drawn.to(self._space.dtype)

    def evaluate(self, position: Tensor, gradient: bool) -> Point:
        dim, normal, student = self._space.dim, self._normal, self._student
        z, t = normal.standardised(position), student.standardised(position)
        power, stretch = (_DEGREES + dim) / 2, 1 + t.square().sum(-1) / _DEGREES
        constant = math.lgamma(power) - math.lgamma(_DEGREES / 2)
        light = z.square().sum(-1) / -2 - dim / 2 * math.log(math.tau) - normal.log_volume
        heavy = constant - dim / 2 * math.log(_DEGREES * math.pi) - power * stretch.log()
        heavy = heavy - student.log_volume
        height = light.logaddexp(heavy) - math.log(2)
        if not gradient:
            return Point(position, height, position[:, :0])
        pull = student.slope(t * (2 * power / _DEGREES / stretch).unsqueeze(-1))
        slope = pull.lerp(normal.slope(z), (light - heavy).sigmoid().unsqueeze(-1))
        return Point(position, height, -slope.to(position.dtype))


def fit_to(target: View, position: Tensor, gradient: bool) -> Fit:
    """The t has the draws' covariance. Given gradients, the Gaussian is exact for a Gaussian."""
    space = _continuous(target.space)
    count, rows = len(position), position.double()
    form = "dense" if space.dim <= min(count / 4, _MOST_DENSE) else "diagonal"
    unit = Diagonal(rows.new_ones(1, 1))
    normal = student = _Ellipsoid(rows.mean(0), _factor(shared_metric(form, rows, None, unit)))
    if gradient:
        slopes = target.evaluate(position).gradient.double().nan_to_num(0, 0, 0)
        metric = shared_metric(form, rows, slopes, unit)
        shift = metric.push(metric.pull(slopes.mean(0, keepdim=True)))[0]
        normal = _Ellipsoid(rows.mean(0) + shift, _factor(metric))
    return Fit(space, normal, student)


def laplace(target: View) -> Fit:
    """At the mode that Newton's method reaches from the start, with the curvature there."""
    space = _continuous(target.space)
    if space.dim > _MOST_DENSE:
        raise ValueError(f"a Laplace fit takes at most {_MOST_DENSE} dimensions, got {space.dim}")
    center = target.problem.start()[0].double()
    axes = torch.diag(0.01 * (1 + center.abs()))
    shares = 0.5 ** torch.arange(_HALVINGS).to(center).unsqueeze(-1)

    def at(rows: Tensor) -> Point:
        return target.evaluate(rows.to(space.dtype))

    for _ in range(_NEWTON_STEPS):
        here = at(center.unsqueeze(0))
        probes = at(center + _PROBE * torch.cat([axes, -axes]))
        if not (probes.log_density.isfinite().all() and probes.gradient.isfinite().all()):
            axes = axes / 4
            continue
        ahead, behind = (probes.gradient.double() @ axes.T).chunk(2)
        change = (behind - ahead) / (2 * _PROBE)
        signed, vectors = torch.linalg.eigh((change + change.T) / 2)
        curvatures, turned = signed.abs().clamp(min=1e-4).unsqueeze(-1), vectors.T @ axes
        # The probes take only half the change of scale, or they would swing about it.
        factor, axes = (turned * curvatures**-0.5).T, turned * curvatures**-0.25
        trials = center + shares * (factor @ (factor.T @ here.gradient[0].double()))
        gain, best = (at(trials).log_density.nan_to_num(-math.inf) - here.log_density).max(0)
        center = trials[best] if gain > 0 else center
        if gain < 1e-3 and signed.min() > 0.5 and signed.max() < 2:
            ellipsoid = _Ellipsoid(center, factor)
            return Fit(space, ellipsoid, ellipsoid)
        if gain < 1e-3 and signed.min() < 0:  # A saddle.
            center = center + factor[:, 0]
    raise SamplingError(
        "no mode was found for the Laplace fit: the density may be flat, or rise without bound, as "
        "a funnel does. Leave reference out, or pass draws from sample() as the reference."
    )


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


def _times(rows: Tensor, factor: Tensor) -> Tensor:
    return rows * factor if factor.ndim == 1 else rows @ factor
