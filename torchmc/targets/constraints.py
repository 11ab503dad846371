"""A torch constraint, as a map from real numbers or as a range of whole ones."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import StickBreakingTransform, Transform, biject_to, constraints

from torchmc.targets.priors import is_real

Range = tuple[Any, Any]
"""The least and the greatest value of a discrete variable, as numbers or tensors."""


def range_for(name: str, constraint: Any) -> Range | None:
    """None unless the constraint is to whole numbers."""
    if not isinstance(constraint, constraints.Constraint) or not constraint.is_discrete:
        return None
    if isinstance(constraint, constraints.independent):
        return range_for(name, constraint.base_constraint)
    if isinstance(constraint, type(constraints.boolean)):
        return 0, 1
    bounds = vars(constraint)
    if constraint.event_dim or "lower_bound" not in bounds:
        raise ValueError(
            f"{name!r} is constrained to {constraint}. A discrete variable needs boolean, "
            "integer_interval, nonnegative_integer or positive_integer."
        )
    return bounds["lower_bound"], bounds.get("upper_bound", math.inf)


def transform_for(name: str, constraint: Any) -> Transform | None:
    """The map from real numbers onto a constraint, or None if they satisfy it already."""
    if isinstance(constraint, Transform):
        return constraint
    if not isinstance(constraint, constraints.Constraint):
        raise TypeError(f"{name!r} needs a torch constraint or Transform, got {constraint!r}")
    if is_real(constraint):
        return None
    if isinstance(constraint, constraints.MixtureSameFamilyConstraint):
        constraint = constraint.base_constraint
    if isinstance(constraint, type(constraints.simplex)):
        return _Simplex()
    try:
        return biject_to(constraint)
    except NotImplementedError:
        raise ValueError(
            f"{name!r} is constrained to {constraint}, which torch cannot reach by a bijection "
            "from real numbers. Give a Transform. Only a Density can have discrete variables."
        ) from None


class _Simplex(StickBreakingTransform):
    """The same map, without the subtractions from 1 in which a small share is lost."""

    def _call(self, x: Tensor) -> Tensor:
        logits = x - self._offsets(x)
        left = F.pad(F.logsigmoid(-logits).cumsum(-1), (1, 0))
        shares = (left + F.pad(F.logsigmoid(logits), (0, 1))).softmax(-1)
        return shares.clamp(min=torch.finfo(x.dtype).tiny)

    def _inverse(self, y: Tensor) -> Tensor:
        own, left = y[..., :-1], y.flip(-1).cumsum(-1).flip(-1)[..., 1:]
        return own.log() - left.log() + self._offsets(own)

    def _offsets(self, like: Tensor) -> Tensor:
        return torch.arange(like.shape[-1], 0, -1, dtype=like.dtype, device=like.device).log()
