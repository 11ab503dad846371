"""Priors from `torch.distributions`."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import (
    Beta,
    ComposeTransform,
    Distribution,
    Independent,
    LKJCholesky,
    MixtureSameFamily,
    Transform,
    TransformedDistribution,
    Uniform,
    VonMises,
    biject_to,
    constraints,
)
from torch.distributions.transforms import _InverseTransform

from torchmc.targets.hierarchy import SUFFIX, HierarchicalNormal
from torchmc.tensors import working_dtype


def elementwise(prior: Distribution, bounded: bool = False) -> Distribution:
    """A private copy of `prior`, checked to be a density for single weights, unbounded unless said.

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
    if support(prior).is_discrete or not (bounded or is_real(reach(prior))):
        raise ValueError(
            f"the prior {name} is bounded or discrete, and these samplers move over all real "
            "numbers. Sample an unconstrained parameter, such as a logarithm, and transform it "
            "in the model."
        )
    return map_tensors(prior, _constant)


class JointPrior:
    """Independent priors on named values. `centers` shifts some of them.

    A value under a `HierarchicalNormal` needs its precision among the values.
    """

    def __init__(
        self,
        priors: Mapping[str, Distribution],
        like: Mapping[str, Tensor],
        centers: Mapping[str, Tensor] | None = None,
        kind: str = "prior",
    ) -> None:
        self._centers = centers or {}
        self._shapes = {name: like[name].shape for name in priors}
        self._terms: dict[Any, tuple[Distribution, list[str]]] = {}
        self.supports = {}
        self.placed: dict[str, Distribution] = {}
        for name, prior in priors.items():
            if not isinstance(prior, Distribution):
                raise TypeError(
                    f"the {kind} of {name!r} must be a torch distribution, got {prior!r}"
                )
            if not fits(prior, like[name].shape):
                raise ValueError(
                    f"a {kind} of shape {list(prior.batch_shape + prior.event_shape)} does not fit "
                    f"{name!r}, of shape {list(like[name].shape)}: give it one of its own"
                )
            self.placed[name] = placed = _placed(prior, like[name])
            self.supports[name] = reach(placed)
            # Values that share a scalar prior go to it in one call.
            key = name if prior.batch_shape + prior.event_shape else (id(prior), like[name].dtype)
            self._terms.setdefault(key, (placed, []))[1].append(name)

    def log_prob(self, values: Mapping[str, Tensor]) -> Tensor | float:
        terms: list[Tensor] = []
        for prior, names in self._terms.values():
            parts = [
                values[n] - self._centers[n] if n in self._centers else values[n] for n in names
            ]
            if isinstance(prior, HierarchicalNormal):
                terms += map(
                    prior.log_prob_given, parts, [values[n + SUFFIX] for n in names], strict=True
                )
                continue
            joined = parts[0] if len(parts) == 1 else torch.cat([p.reshape(-1) for p in parts])
            terms.append(prior.log_prob(joined).sum(dtype=torch.float64))
        return sum(terms[1:], terms[0]) if terms else 0.0

    def sample(self, count: int) -> dict[str, Tensor]:
        """Each as [count, *shape], from torch's global generator."""
        values: dict[str, Tensor] = {}
        for name in reversed(self.placed):  # A precision is listed after its weights.
            prior, shape = self.placed[name], self._shapes[name]
            if isinstance(prior, HierarchicalNormal):
                values[name] = prior.sample_given(values[name + SUFFIX], shape)
                continue
            own = prior.batch_shape + prior.event_shape
            outer, inner = shape[: len(shape) - len(own)], shape[len(shape) - len(own) :]
            if own != inner:
                prior = prior.expand(inner[: len(prior.batch_shape)])
            values[name] = drawn(prior, (count, *outer))
        return values


def fits(prior: Distribution, shape: torch.Size) -> bool:
    """Whether the prior broadcasts to `shape`."""
    own = prior.batch_shape + prior.event_shape
    pairs = zip(reversed(own), reversed(shape), strict=False)
    return len(own) <= len(shape) and all(size in (1, other) for size, other in pairs)


def drawn(distribution: Distribution, shape: tuple[int, ...]) -> Tensor:
    """Its `sample`, but for LKJ, whose draws in torch do not follow its density."""
    if not isinstance(distribution, LKJCholesky):
        return distribution.sample(torch.Size(shape))
    # The onion method (Lewandowski, Kurowicka and Joe 2009): row k has k entries off the diagonal.
    dim, concentration = distribution.dim, distribution.concentration.unsqueeze(-1)
    k = torch.arange(dim, dtype=concentration.dtype, device=concentration.device)
    squares = Beta(k.clamp(min=1) / 2, concentration + (dim - 1 - k) / 2).sample(shape) * (k > 0)
    directions = F.normalize(squares.new_empty(*squares.shape, dim).normal_().tril(-1), dim=-1)
    return squares.sqrt().unsqueeze(-1) * directions + (1 - squares).sqrt().diag_embed()


def scores(prior: Distribution, points: Sequence[Tensor]) -> Sequence[Tensor]:
    """∇ log prior at each point, by autograd. Under a scalar prior, all go in one call."""
    if prior.batch_shape:
        return [_score(prior, point) for point in points]
    joint = _score(prior, torch.cat([point.reshape(-1) for point in points]))
    parts = joint.split([point.numel() for point in points])
    return [part.view(point.shape) for part, point in zip(parts, points, strict=True)]


def row_log_prob(distribution: Distribution, value: Tensor) -> Tensor:
    """Summed over each row; −∞ outside the support, where `log_prob` can return anything."""
    inside = support(distribution).check(value)
    if support(distribution).is_discrete and not distribution.event_shape:  # It may index by it.
        value = value.where(inside, getattr(support(distribution), "lower_bound", 0))
    terms = distribution.log_prob(value).double().where(inside, -math.inf)
    return terms.reshape(len(value), -1).sum(-1)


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
    if isinstance(node, _InverseTransform):
        vars(clone)["_inv"] = node.inv  # It is nothing but this, which a copy drops.
    for key, value in vars(clone).items():
        vars(clone)[key] = map_tensors(value, convert, f"{path}.{key}")
    if isinstance(clone, Distribution):
        clone._validate_args = False
    return clone


def in_float64(distribution: Distribution) -> Distribution:
    return map_tensors(distribution, lambda _, t: t.double() if t.is_floating_point() else t)


def _placed(prior: Distribution, like: Tensor) -> Distribution:
    """A constant copy, on the device and in the precision of `like`."""

    def convert(path: str, tensor: Tensor) -> Tensor:
        dtype = working_dtype(like.dtype) if tensor.is_floating_point() else tensor.dtype
        return _constant(path, tensor).to(like.device, dtype)

    return map_tensors(prior, convert)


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


def support(prior: Distribution) -> Any:
    if isinstance(prior, VonMises):  # torch gives all reals, over which its integral is infinite.
        return constraints.interval(-math.pi, math.pi)
    if isinstance(prior, MixtureSameFamily) and isinstance(prior.component_distribution, Uniform):
        parts = prior.component_distribution
        return constraints.interval(parts.low.amin(-1), parts.high.amax(-1))
    if isinstance(prior, Independent):
        return constraints.independent(support(prior.base_dist), prior.reinterpreted_batch_ndims)
    try:
        return prior.support or constraints.real
    except NotImplementedError:  # A user's own class need define nothing but `log_prob`.
        return constraints.real


def reach(prior: Distribution) -> Any:
    """Its support, or a `Transform` onto it where torch would overstate a transformed one."""
    if type(prior).support is TransformedDistribution.support:
        assert isinstance(prior, TransformedDistribution)
        base = reach(prior.base_dist)
        if getattr(base, "is_discrete", False):
            raise ValueError(
                f"{prior!r} transforms a discrete distribution, and so has no density. Give the "
                "base distribution, and transform its value where it is used."
            )
        if not is_real(base) and all(transform.bijective for transform in prior.transforms):
            inner = base if isinstance(base, Transform) else biject_to(base)
            return ComposeTransform([inner, *prior.transforms])
    return support(prior)


def is_real(constraint: Any) -> bool:
    inner = getattr(constraint, "base_constraint", None)
    return is_real(inner) if inner else isinstance(constraint, type(constraints.real))
