"""Elementwise priors from `torch.distributions`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Transform, constraints


def elementwise(prior: Distribution) -> Distribution:
    """A private copy of `prior`, checked to be a density for single, unbounded weights.

    It is a copy so that `Normal(weight, 0.1)` stays where the weight was.
    """
    while isinstance(prior, Independent):
        prior = prior.base_dist
    name = type(prior).__name__
    if prior.event_shape:
        raise ValueError(
            f"the prior {name} is over vectors of shape {tuple(prior.event_shape)}, but prior= "
            "applies elementwise. Add -log_prob / num_data to the loss and pass prior='in_loss'."
        )
    if not _is_real(_support(prior)):
        raise ValueError(
            f"the prior {name} is bounded or discrete, and these samplers move over all real "
            "numbers. Sample an unconstrained parameter, such as a logarithm, and transform it "
            "in the model."
        )
    return map_tensors(prior, _constant)


def fits(prior: Distribution, shape: torch.Size) -> bool:
    """Whether the prior broadcasts to `shape`."""
    pairs = zip(reversed(prior.batch_shape), reversed(shape), strict=False)
    return len(prior.batch_shape) <= len(shape) and all(own in (1, other) for own, other in pairs)


def scores(prior: Distribution, points: Sequence[Tensor]) -> Sequence[Tensor]:
    """∇ log prior at each point, by autograd. Under a scalar prior, all go in one call."""
    if prior.batch_shape:
        return [_score(prior, point) for point in points]
    joint = _score(prior, torch.cat([point.reshape(-1) for point in points]))
    parts = joint.split([point.numel() for point in points])
    return [part.view(point.shape) for part, point in zip(parts, points, strict=True)]


def compact(tensor: Tensor) -> Tensor:
    """A detached view in which each broadcast dimension has length one."""
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def map_tensors(node: Any, convert: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """Copy a distribution, replacing each tensor within it by `convert(its path, tensor)`.

    The copy does not validate its arguments, which would wait for the device at every step.
    """
    if isinstance(node, Tensor):
        return convert(path, node)
    if type(node) in (list, tuple):
        return type(node)(map_tensors(item, convert, f"{path}.{i}") for i, item in enumerate(node))
    if not isinstance(node, Distribution | Transform):
        return node
    clone = copy.copy(node)
    for key, value in vars(clone).items():
        vars(clone)[key] = map_tensors(value, convert, f"{path}.{key}")
    if isinstance(clone, Distribution):
        clone._validate_args = False
    return clone


def _constant(path: str, tensor: Tensor) -> Tensor:
    if tensor.requires_grad and not path.endswith(".loc"):
        raise ValueError(
            f"prior{path} requires a gradient, but a prior is a constant copy. For a hierarchical "
            "prior, add -log_prob / num_data to the loss and pass prior='in_loss'. Else detach it."
        )
    return compact(tensor).clone().expand(tensor.shape)


def _score(prior: Distribution, point: Tensor) -> Tensor:
    with torch.enable_grad():
        point = point.detach().requires_grad_()
        return torch.autograd.grad(prior.log_prob(point).sum(), point)[0]


def _support(prior: Distribution) -> constraints.Constraint | None:
    try:
        return prior.support
    except NotImplementedError:  # A user's own class need define nothing but `log_prob`.
        return constraints.real


def _is_real(support: constraints.Constraint | None) -> bool:
    inner = getattr(support, "base_constraint", None)
    return _is_real(inner) if inner else isinstance(support, type(constraints.real))
