"""Named, shaped and constrained values, as one unconstrained vector."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from torchmc.targets.priors import is_real
from torchmc.tensors import as_tensor, working_dtype

Values = dict[str, Tensor]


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
    try:
        return biject_to(constraint)
    except NotImplementedError:
        raise ValueError(
            f"{name!r} is constrained to {constraint}, which torch cannot reach by a bijection "
            "from real numbers. Sum out a discrete variable; for another, give a Transform."
        ) from None


class Space:
    """The vector has the widest dtype of the values in `like`, and at least float32."""

    def __init__(self, like: Values, transforms: Mapping[str, Transform | None]) -> None:
        devices = {value.device for value in like.values()}
        if len(devices) > 1:
            raise ValueError(f"the sampled values must be on one device, but are on {devices}")
        self.names = list(like)
        self.shapes = {name: value.shape for name, value in like.items()}
        self.transforms = {name: t for name, t in transforms.items() if t is not None}
        self._dtypes = {name: working_dtype(value.dtype) for name, value in like.items()}
        self._free_shapes = self.shapes | {
            name: torch.Size(t.inverse_shape(self.shapes[name]))
            for name, t in self.transforms.items()
        }
        self.sizes = [shape.numel() for shape in self._free_shapes.values()]
        self.dim = sum(self.sizes)
        if not self.dim:
            raise ValueError("there is nothing to sample: the values hold no elements")
        self.device = devices.pop()
        self.dtype = torch.float64 if torch.float64 in self._dtypes.values() else torch.float32

    def constrain(self, position: Tensor) -> tuple[Values, Tensor | float]:
        """The values at one position, and the log Jacobian of the map to them."""
        values: Values = {}
        log_jacobian: Tensor | float = 0.0
        for name, free in self._parts(position).items():
            value = free
            if transform := self.transforms.get(name):
                value = transform(free)
                term = transform.log_abs_det_jacobian(free, value).sum(dtype=torch.float64)
                log_jacobian = term + log_jacobian if isinstance(log_jacobian, Tensor) else term
            values[name] = value.to(self._dtypes[name])
        return values, log_jacobian

    def constrain_all(self, positions: Tensor) -> Values:
        """The values at [chains, draws, dim]. Those without a transform are views of it."""
        values = self._parts(positions)
        for name, transform in self.transforms.items():
            rows = values[name].flatten(0, 1).to(self.device)
            try:  # A user's transform may be written for one point alone.
                mapped = torch.vmap(transform)(rows)
            except RuntimeError:
                mapped = torch.stack([transform(row) for row in rows])
            values[name] = mapped.detach().unflatten(0, positions.shape[:2]).to(positions.device)
        return {name: value.to(self._dtypes[name]) for name, value in values.items()}

    def unconstrain(self, values: Mapping[str, Any]) -> Tensor:
        """The position of `values`. It is not finite where a value is outside its constraint."""
        if missing := [name for name in self.names if name not in values]:
            raise ValueError(f"values are needed for all of {self.names}, and {missing} have none")
        parts = []
        for name, shape in self.shapes.items():
            value = as_tensor(values[name]).detach().to(self.device, self.dtype)
            if value.shape != shape:
                raise ValueError(f"{name!r} must have shape {list(shape)}, got {list(value.shape)}")
            if transform := self.transforms.get(name):
                free = transform.inv(value).detach()
                # Some inverses clamp a value that is out of range.
                slack = 1e-4 * value.abs().max()
                reached = ((transform(free) - value).abs() <= slack).all()
                value = free.where(reached, torch.nan)
            parts.append(value.reshape(-1))
        return torch.cat(parts)

    def inside(self, values: Mapping[str, Any]) -> Tensor:
        """As `unconstrain`, with the middle of its constraint for a value that is outside it."""
        position = self.unconstrain(values)
        for name, part in zip(self.names, position.split(self.sizes), strict=True):
            if name in self.transforms:
                part.nan_to_num_(0, 0, 0)
        return position

    def _parts(self, position: Tensor) -> Values:
        parts = zip(self._free_shapes.items(), position.split(self.sizes, dim=-1), strict=True)
        return {name: part.view((*position.shape[:-1], *shape)) for (name, shape), part in parts}
