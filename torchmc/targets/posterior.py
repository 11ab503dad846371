"""The posterior of a model's parameters."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Gamma, Normal

from torchmc import arguments
from torchmc.likelihoods import Gaussian, as_likelihood
from torchmc.targets import priors
from torchmc.targets.constraints import transform_for
from torchmc.targets.data import Batch, Data, read
from torchmc.targets.hierarchy import SUFFIX, HierarchicalNormal
from torchmc.targets.lending import borrowed, evaluating, named_tensors
from torchmc.targets.patterns import assigned_priors, chosen_parameters
from torchmc.targets.problem import Problem
from torchmc.targets.space import Space, Values
from torchmc.tensors import as_tensor, spaced, widened, working_dtype
from torchmc.wrappers import bare_model

NOISE = "noise_std"

_ACTIVATION_BYTES = 1 << 27
"""What a batch may save for the backward pass, over all the chains."""
_PROBE_ROWS = 16


class Posterior(Problem):
    """The posterior of a model given data. The model runs in eval mode, and is left as it was.

    Args:
        model: any module. One in half precision is evaluated in float32.
        data: a tuple (inputs…, targets) of tensors or arrays, or a `Dataset` or `DataLoader` of
            such tuples. Every row counts once, whatever a loader shuffles or drops.
        likelihood: one from `torchmc.likelihoods`, or a function from (output, target) to each
            example's log-likelihood.
        prior: a distribution, or a mapping from glob patterns to distributions that covers each
            sampled parameter exactly once. A bounded one is sampled through its transform.
            Under a `HierarchicalNormal`, each tensor's precision is sampled too.
        parameters: glob patterns of those to sample. By default, all that require a gradient.
        batch_size: the most rows to run at once. By default, what the activations leave room for.
    """

    remedy_for_noise = (
        "The model must be deterministic in eval mode, which F.dropout without "
        "training=self.training is not, and the data must not be augmented at random."
    )

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        likelihood: Any,
        prior: Distribution | Mapping[str, Distribution],
        parameters: str | Iterable[str] | None = None,
        batch_size: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        if batch_size is not None:
            batch_size = arguments.whole("batch_size", batch_size, at_least=1)
        model = bare_model(model)
        self.model, self.likelihood, self._batch_size = model, as_likelihood(likelihood), batch_size
        self._sampled = chosen_parameters(model, parameters)
        like: Values = dict(self._sampled)
        distributions = assigned_priors(prior, list(like))
        first = next(iter(like.values()))
        self._dtype, self._device = working_dtype(first.dtype), first.device
        extras: dict[str, Distribution] = {}
        self._hierarchical = [n for n in like if isinstance(distributions[n], HierarchicalNormal)]
        for name in self._hierarchical:
            extras[name + SUFFIX] = distributions[name].precision  # type: ignore[attr-defined]
        if isinstance(likelihood, Gaussian) and isinstance(likelihood.std, Distribution):
            extras[NOISE] = likelihood.std
        self.samples_noise = NOISE in extras
        if taken := extras.keys() & named_tensors(model).keys():
            raise ValueError(f"the model has a parameter {taken.pop()!r}, a name that is needed")
        self._extras = {name: first.new_ones(d.batch_shape) for name, d in extras.items()}
        like, distributions = like | self._extras, distributions | extras
        self.prior = priors.JointPrior(distributions, like)
        self.space = Space(like, {n: transform_for(n, s) for n, s in self.prior.supports.items()})
        self.data = read(data, self._convert)

    def start(self) -> tuple[Tensor, Tensor]:
        """The model's own weights, or the middle of a prior that excludes them."""
        position = self.space.inside(self._sampled | self._extras)
        for name, given in self.conditionals.items():
            position[self.space.span(name)] = self.space.free(name, given(position[None]).mean[0])
        reach = torch.ones_like(position)
        parts = position.split(self.space.sizes), reach.split(self.space.sizes)
        for name, part, distance in zip(self.space.names, *parts, strict=True):
            if name not in self.space.transforms:
                distance.copy_(part.square().mean().sqrt().clamp(0.01, 2))
        return position, reach

    def log_prior(self, values: Values) -> Tensor | float:
        return self.prior.log_prob(values)

    @property
    def conditionals(self) -> Mapping[str, Callable[[Tensor], Distribution]]:
        return {name + SUFFIX: partial(self._precision, name) for name in self._hierarchical}

    def normal_prior(self, names: Sequence[str]) -> Normal | None:
        normals = {n: p for n in names if type(p := self.prior.placed[n]) is Normal}
        if len(normals) < len(names):
            return None
        parts = [normal.expand(self.space.shapes[name]) for name, normal in normals.items()]
        loc = torch.cat([part.loc.flatten() for part in parts])
        return Normal(loc, torch.cat([part.scale.flatten() for part in parts]), validate_args=False)

    def log_likelihood(self, values: Values, batch: Batch, weights: Tensor | None = None) -> Tensor:
        with evaluating(self.model):
            live = named_tensors(self.model)
            tensors = {name: values.get(name, _constant(t)) for name, t in live.items()}
            output = torch.func.functional_call(self.model, tensors, *self.arguments(batch))
        return self._total(output, batch, values, weights)

    def differentiate(
        self, values: Values, batch: Batch, gradient: bool
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        with borrowed(self.model) as live, torch.enable_grad():
            leaves = self._load(live, values, gradient)
            args, kwargs = self.arguments(batch)
            total = self._total(self.model(*args, **kwargs), batch, leaves)
            if gradient and total.requires_grad:
                total.backward()
            return total.detach(), [leaves[name].grad for name in values]

    def batches(self, chains: int) -> Iterable[Batch]:
        if self._batch_size or not self._row_bytes:
            return self.data.stream(self._batch_size)
        return self.data.stream(max(1, _ACTIVATION_BYTES // (chains * self._row_bytes)))

    @property
    def most_rows(self) -> int:
        """That may be run at once, apart from the others; or 0, if they must stay together."""
        return (self._batch_size or sys.maxsize) if self._row_bytes else 0

    def table(self) -> Data:
        return self.data

    def split(self, batch_size: int | None) -> Sequence[Batch]:
        return super().split(batch_size or self._batch_size)

    def probe(self, rows: int) -> Batch:
        """About so many rows from all over the data, or one batch if they cannot be picked."""
        if self.data.held and self._row_bytes:
            return self.data.rows(spaced(self.data.size, rows).to(self._device))
        return next(iter(self.batches(1)))

    @cached_property
    def inputs(self) -> int:
        """The fields of an example that go to the model. A dict of keywords is one."""
        return 1 if self.data.keywords else len(next(iter(self.batches(1)))) - 1

    def arguments(self, batch: Batch) -> tuple[Batch, dict[str, Tensor]]:
        """A batch's inputs for the model. They are copies, which it may change in place."""
        inputs = tuple(tensor.clone() for tensor in batch[:-1])
        if self.data.keywords is None:
            return inputs, {}
        return (), dict(zip(self.data.keywords, inputs, strict=True))

    @cached_property
    @torch.inference_mode(False)
    def _row_bytes(self) -> int | None:
        """What one more row saves for the backward pass. None leaves the batches as they come."""
        if self.data.size <= 2 * _PROBE_ROWS or (self.data.batch_size and not self.data.held):
            return None
        values, _ = self.space.constrain(self.start()[0])

        def saved(rows: int) -> int:
            sizes = []

            def pack(tensor: Tensor) -> Tensor:
                sizes.append(tensor.numel() * tensor.element_size())
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                self.differentiate(values, self.data.span(0, rows), gradient=True)
            return sum(sizes)

        with suppress(RuntimeError, ValueError, IndexError):  # A model may need all its rows.
            if self._rows_are_independent(values):
                return max(1, (saved(2 * _PROBE_ROWS) - saved(_PROBE_ROWS)) // _PROBE_ROWS)
        return None

    def _rows_are_independent(self, values: Values) -> bool:
        """Whether two batches have the gradient of their union, near the start."""
        values = {
            name: value + 0.01 * (name not in self.space.transforms)
            for name, value in values.items()
        }

        def slope(start: int, stop: int) -> Tensor:
            _, parts = self.differentiate(values, self.data.span(start, stop), gradient=True)
            return torch.cat([part.to_dense().flatten() for part in parts if part is not None])

        whole = slope(0, 2 * _PROBE_ROWS)
        gap = whole - slope(0, _PROBE_ROWS) - slope(_PROBE_ROWS, 2 * _PROBE_ROWS)
        return bool(gap.norm() <= 1e-3 * whole.norm())

    def _load(self, live: Values, values: Values, gradient: bool) -> Values:
        for name, tensor in live.items():
            tensor.grad = None
            tensor.data = values[name].detach().clone() if name in values else _constant(tensor)
            tensor.requires_grad = gradient and name in values
        for module in self.model.modules() if self._device.type == "cuda" else ():
            if isinstance(module, nn.RNNBase) and not module.dropout:
                module.training = True  # cuDNN has no backward pass in eval mode.
        return live | {n: values[n].detach().requires_grad_(gradient) for n in self._extras}

    def _precision(self, name: str, positions: Tensor) -> Gamma:
        prior = self.prior.placed[name]
        assert isinstance(prior, HierarchicalNormal)
        weights = positions[:, self.space.span(name)]
        return prior.conditional(weights.square().sum(1), weights.shape[1])

    def _total(
        self, output: Any, batch: Batch, values: Values, weights: Tensor | None = None
    ) -> Tensor:
        likelihood = self.likelihood.given(values[NOISE]) if self.samples_noise else self.likelihood
        terms = likelihood.log_prob(output, batch[-1])
        if weights is not None:
            terms = terms.movedim(0, -1) * weights
        return terms.sum(dtype=torch.float64)

    def _convert(self, column: Any) -> Tensor:
        tensor = as_tensor(column).detach()
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else tensor.dtype)


def _constant(tensor: Tensor) -> Tensor:
    return widened(tensor.detach()) if tensor.is_floating_point() else tensor
