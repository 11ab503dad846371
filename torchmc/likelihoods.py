"""Observation models. Each serves as a loss, and tells `Draws.predictive` what outputs mean."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution, LogNormal

from torchmc import arguments
from torchmc.tensors import all_true, as_tensor, class_labels, logits_of, shaped, widened

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Likelihood"]

_LOG_ROOT_TAU = math.log(2 * math.pi) / 2


class Likelihood(ABC):
    """Targets may be arrays, of any dtype, and [N] against outputs [N, 1] or the reverse."""

    @abstractmethod
    def log_prob(self, output: Tensor, target: Any) -> Tensor:
        """The log-likelihood of each example."""

    def __call__(self, output: Tensor, target: Any) -> Tensor:
        """The loss that samplers expect: the mean negative log-likelihood."""
        return -self.log_prob(output, target).mean()

    def identified(self, output: Any, target: Tensor) -> Tensor:
        """What the data determines of an output, on which chains should therefore agree."""
        return output

    def given(self, noise_std: Tensor) -> Likelihood:
        """The likelihood under one draw of a sampled noise scale."""
        return self

    def by_draw(self, noise_stds: Tensor | None) -> Iterator[Likelihood]:
        return itertools.repeat(self) if noise_stds is None else map(self.given, noise_stds)


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Class labels, for logits. Each label counts as an example.

    `dim` holds the classes. Left out, it is the last of up to three dimensions.
    """

    dim: int | None = None

    def log_prob(self, output: Tensor, target: Any) -> Tensor:
        log_probs = self.log_probs(output)
        return log_probs.gather(-1, class_labels(target, log_probs).unsqueeze(-1)).squeeze(-1)

    def identified(self, output: Tensor, target: Tensor) -> Tensor:
        return self.log_probs(output)

    def log_probs(self, output: Tensor) -> Tensor:
        """The log probability of every class, in the last dimension."""
        output = logits_of(output)
        if self.dim is not None:
            output = output.movedim(self.dim, -1)
        elif output.ndim > 3:
            raise ValueError(
                f"which dimension of outputs shaped {list(output.shape)} holds the classes? Pass "
                "Categorical(dim=1), as F.cross_entropy has them, or Categorical(dim=-1)."
            )
        if output.ndim == 0 or output.shape[-1] < 2:
            raise ValueError(
                f"Categorical needs a logit for each class, but the outputs have shape "
                f"{list(output.shape)}. For a single logit, use Bernoulli."
            )
        return widened(output).log_softmax(-1)


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """Targets of 0 or 1, for logits. A row is an example, however many outputs it has."""

    def log_prob(self, output: Tensor, target: Any) -> Tensor:
        output = widened(logits_of(output))
        target = shaped(target, output.shape, output.device).to(output.dtype)
        if not all_true(valid := (target == 0) | (target == 1)):
            raise ValueError(f"Bernoulli targets must be 0 or 1, got {target[~valid][0].item():g}")
        return _per_row(F.logsigmoid(output * (2 * target - 1)))

    def log_probs(self, output: Tensor) -> Tensor:
        """The log probability of 0 and of 1, in a new last dimension."""
        return F.logsigmoid(widened(torch.stack([-output, output], dim=-1)))


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """The output plus noise. A row is an example, however many outputs it has.

    `std` is a number, or a prior, LogNormal(0, 2) by default. A `Posterior` then samples it.
    """

    std: float | Distribution = field(default_factory=lambda: LogNormal(0.0, 2.0))

    def __post_init__(self) -> None:
        if not isinstance(self.std, Distribution):
            object.__setattr__(self, "std", arguments.real("std", self.std, above=0))
        elif not torch.as_tensor(getattr(self.std.support, "lower_bound", -1.0)).ge(0).all():
            raise ValueError(f"a prior on std must be over positive numbers, got {self.std!r}")

    @property
    def fixed_std(self) -> float:
        if isinstance(self.std, Distribution):
            raise ValueError(
                "only a torchmc.Posterior samples the noise: here, give a number, as Gaussian(0.5)"
            )
        return self.std

    def log_prob(self, output: Tensor, target: Any) -> Tensor:
        constant = math.log(self.fixed_std) + _LOG_ROOT_TAU
        return _per_row(_squares(output, target) * (-0.5 / self.fixed_std**2) - constant)

    def given(self, noise_std: Tensor) -> Likelihood:
        return _SampledNoise(noise_std) if isinstance(self.std, Distribution) else self


@dataclass(frozen=True)
class _SampledNoise(Likelihood):
    std: Tensor

    def log_prob(self, output: Tensor, target: Any) -> Tensor:
        # Every example shares the rounding of these two factors, so it would not average out.
        std = self.std.to(output.device, torch.float64)
        terms = _squares(output, target).double() * (-0.5 / std.square())
        return _per_row(terms - (std.log() + _LOG_ROOT_TAU))


@dataclass(frozen=True)
class _Function(Likelihood):
    function: Callable[..., Tensor]

    def log_prob(self, output: Any, target: Any) -> Tensor:
        target, shape = as_tensor(target), None
        if isinstance(output, Tensor):
            shape = output.shape
            if target.numel() == output.numel():
                target = shaped(target, shape, output.device)
            target = target.to(output.dtype) if target.is_floating_point() else target
        terms, rows = self.function(output, target), len(target)
        square = terms.ndim > 1 and terms.shape[1] == rows not in (shape or target.shape)[1:]
        if terms.ndim == 0 or len(terms) != rows or (square and rows > 1):
            raise ValueError(
                f"the likelihood must give a log-likelihood for each of {rows} examples, but gave "
                f"shape {list(terms.shape)} for targets {list(target.shape)}. Look for a mean or a "
                "broadcast in it."
            )
        return _per_row(terms)

    def identified(self, output: Any, target: Tensor) -> Tensor:
        return self.log_prob(output, target)


def as_likelihood(likelihood: Any) -> Likelihood:
    """One of the classes here, or a user's function of (output, target)."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    if callable(likelihood) and not isinstance(likelihood, type | torch.nn.modules.loss._Loss):
        return _Function(likelihood)
    raise (ValueError if likelihood is None else TypeError)(
        "this needs the likelihood that the loss stands for: Categorical(), Bernoulli() or "
        "Gaussian(std) from torchmc.likelihoods, or a function from (output, target) to "
        f"log-likelihoods. Got {likelihood!r}."
    )


def _squares(output: Tensor, target: Any) -> Tensor:
    output = widened(logits_of(output))
    residual = output - shaped(target, output.shape, output.device).to(output.dtype)
    return residual * residual


def _per_row(terms: Tensor) -> Tensor:
    return terms.flatten(1).sum(1) if terms.ndim > 1 else terms
