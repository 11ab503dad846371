"""The reference that a user states, as a prior or by distributions."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.targets import priors
from torchmc.targets.box import Box, broad
from torchmc.targets.data import Batch
from torchmc.targets.edges import extremes, headroom
from torchmc.targets.patterns import assigned_priors
from torchmc.targets.posterior import Posterior
from torchmc.targets.problem import Problem
from torchmc.targets.propriety import require_proper
from torchmc.targets.reference import Reference
from torchmc.targets.space import Space, Values
from torchmc.targets.target import Target
from torchmc.targets.view import View

_ALL = "all the values"


class Stated(Reference):
    """Distributions from `torch.distributions`, of the constrained values.

    torch clamps a draw that underflows, as most of a vague Gamma's do. Such a pile is not the
    reference's, so its density is taken for zero wherever a value is not resolved.
    """

    def __init__(self, problem: Problem, joint: priors.JointPrior) -> None:
        self._alone = _PriorAlone(problem, joint)
        self._target = Target(self._alone, 1, compile=False, patient=True)

    def draw(self, count: int, randomness: Randomness) -> Tensor:
        with randomness.lent():
            return self._alone.space.unconstrain_all(self._alone.sample(count))

    def evaluate(self, position: Tensor, gradient: bool) -> Point:
        point = self._target.evaluate(position, gradient)
        resolved = headroom(self._alone.space, position) > 0
        return point._replace(log_density=point.log_density.where(resolved, -math.inf))


def reference_for(target: View, given: Any) -> Reference:
    """By default a `Posterior`'s prior, or else a broad one."""
    problem = target.problem
    if isinstance(given, Reference):
        return given
    if given is None and not isinstance(problem, Posterior):
        return broad(target)
    if given is None or (isinstance(given, str) and given == "prior"):
        if not isinstance(problem, Posterior):
            raise ValueError("a Density has no prior of its own: pass a distribution as reference=")
        require_proper(problem.prior, problem.space.device)
        if normal := problem.normal_prior(problem.space.names):
            return Box(problem.space, normal.loc, normal.scale)
        return Stated(problem, problem.prior)
    if not isinstance(given, Distribution | Mapping):
        raise TypeError(
            f"reference must be a torch distribution, or a dict of them by name; got {given!r}"
        )
    values, _ = problem.space.constrain(problem.start()[0])
    like = {n: v if v.is_floating_point() else v.to(problem.space.dtype) for n, v in values.items()}
    if _is_of_all(given, problem.space):
        like = {_ALL: _flattened(like)}
    joint = priors.JointPrior(
        assigned_priors(given, list(like), "reference"), like, kind="reference"
    )
    require_proper(joint, problem.space.device, "reference")
    _require_cover(problem.space, joint)
    return Stated(problem, joint)


class _PriorAlone(Problem):
    remedy_for_noise = "The reference's log_prob must depend on its argument alone."

    def __init__(self, problem: Problem, joint: priors.JointPrior) -> None:
        self.space, self._problem, self._joint = problem.space, problem, joint

    def start(self) -> tuple[Tensor, Tensor]:
        return self._problem.start()

    def log_prior(self, values: Values) -> Tensor | float:
        whole = {name: values[name].to(self.space.dtype) for name in self.space.ranges}
        return self._joint.log_prob(_as_stated(values | whole, self._joint))

    def sample(self, count: int) -> Values:
        drawn, shapes = self._joint.sample(count), self.space.shapes
        if _ALL not in drawn:
            return drawn
        parts = drawn[_ALL].split([shape.numel() for shape in shapes.values()], dim=1)
        return {name: p.view(-1, *shapes[name]) for name, p in zip(shapes, parts, strict=True)}

    def log_likelihood(self, values: Values, batch: Batch) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.space.device)


def _is_of_all(given: Any, space: Space) -> bool:
    """Whether it is one joint distribution of all the values, flattened."""
    if not isinstance(given, Distribution) or space.ranges:
        return False
    return given.event_shape == (space.dim,) and list(space.shapes.values()) != [(space.dim,)]


def _flattened(values: Values) -> Tensor:
    return torch.cat([value.reshape(-1) for value in values.values()])


def _as_stated(values: Values, joint: priors.JointPrior) -> Values:
    return {_ALL: _flattened(values)} if _ALL in joint.placed else values


def _require_cover(space: Space, joint: priors.JointPrior) -> None:
    """Mass outside the reference's support would be left out, with no sign of it."""
    for name, distribution in joint.placed.items():
        if priors.support(distribution).is_discrete != (name in space.ranges):
            kind = "whole numbers" if name in space.ranges else "real numbers"
            raise ValueError(f"the reference of {name!r} must be over {kind}, as the variable is")
    for values in extremes(space):
        for name, value in _as_stated(values, joint).items():
            reach = joint.supports[name]
            if name in space.transforms and joint.placed[name].event_shape:
                continue  # So far out, a simplex or a correlation rounds to its border.
            if isinstance(reach, torch.distributions.Transform):
                inside = reach.inv(value).isfinite()
            else:
                inside = reach.check(value)
            if not inside.all():
                raise ValueError(
                    f"the reference of {name!r} has no mass at some values that the variable may "
                    "take. Use a wider one, or give the variable the same bounds as a constraint."
                )
