"""A prior's parameters as one vector of real numbers, in which proposals are made."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Uniform
from torch.distributions.transforms import identity_transform

from torchmc.direct.batches import Source
from torchmc.dynamics import metropolis
from torchmc.dynamics.randomness import Randomness
from torchmc.targets.constraints import range_for, transform_for
from torchmc.targets.priors import in_float64, reach
from torchmc.targets.space import Values

_LARGEST_LOG = 700.0
_ROUNDINGS, _BLUR = 16, 0.1
"""A value is too near a bound if so many roundings move its coordinate this far."""


class Coordinates:
    """Positions are [count, dim], in float64.

    A whole number stands for the unit interval about it, over which its probability is spread. So
    a discrete parameter needs no proposal of its own. A uniform one is left as it is, since a
    transform would bend its posterior; proposals outside its bounds are not simulated.

    A vague prior has mass too near a bound for floats to tell its values apart. There its draws
    pile up on a few values, which no density describes, so only the prior itself may propose them.
    """

    def __init__(self, prior: Source) -> None:
        self._prior, self._exact = prior, copy.copy(prior)
        self._exact.parts = {name: in_float64(part) for name, part in prior.parts.items()}
        supports = {name: reach(part) for name, part in self._exact.parts.items()}
        self._whole = [name for name, support in supports.items() if range_for(name, support)]
        plain = self._whole + [name for name, part in prior.parts.items() if _is_flat(part)]
        self._transforms = {
            name: (name not in plain and transform_for(name, support)) or identity_transform
            for name, support in supports.items()
        }
        self._shapes = {
            name: torch.Size(transform.inverse_shape(prior.example[name].shape[1:]))
            for name, transform in self._transforms.items()
        }
        self.dim = sum(shape.numel() for shape in self._shapes.values())

    def draw(self, count: int, randomness: Randomness) -> Tensor:
        """From the prior."""
        parts = []
        for name, value in self._prior.draw(count, randomness).items():
            free = self._transforms[name].inv(value.double()).reshape(count, -1)
            free = free.nan_to_num(0, _LARGEST_LOG, -_LARGEST_LOG)
            parts.append(free + randomness.uniform(free) - 0.5 if name in self._whole else free)
        return torch.cat(parts, dim=1)

    def values(self, position: Tensor) -> Values:
        """The parameters, in the prior's dtypes."""
        parts = self._parts(position)
        return {name: value.to(self._prior.example[name].dtype) for name, _, value in parts}

    def log_prior(self, position: Tensor) -> Tensor:
        """The density at each position: NaN where it is too near a bound to have one."""
        values, log_jacobian = {}, position.new_zeros(len(position))
        resolved = torch.ones_like(log_jacobian, dtype=torch.bool)
        for name, free, value in self._parts(position):
            values[name], transform = value, self._transforms[name]
            if transform is identity_transform:
                continue
            terms = transform.log_abs_det_jacobian(free, value)
            log_jacobian += terms.reshape(len(free), -1).sum(1)
            limits = torch.finfo(self._prior.example[name].dtype)
            # torch clamps a draw before it scales it, so the piles can be far from `tiny`.
            nudged = value * (1 + _ROUNDINGS * limits.eps) + limits.tiny**0.75
            sharp = (transform.inv(nudged) - free).abs() < _BLUR
            resolved &= sharp.reshape(len(free), -1).all(1)
            resolved &= (value.abs() < limits.max**0.75).reshape(len(free), -1).all(1)
        density = metropolis.admissible(self._exact.log_prob(values) + log_jacobian)
        return density.where(resolved, torch.nan)

    def _parts(self, position: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        parts = position.split([shape.numel() for shape in self._shapes.values()], dim=1)
        for (name, transform), part in zip(self._transforms.items(), parts, strict=True):
            free = part.reshape(len(part), *self._shapes[name])
            yield name, free, free.round() if name in self._whole else transform(free)


def _is_flat(prior: Distribution) -> bool:
    return (
        _is_flat(prior.base_dist) if isinstance(prior, Independent) else isinstance(prior, Uniform)
    )
