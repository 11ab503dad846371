"""Observation models. Each serves as a loss, and tells `Draws.predictive` what outputs mean."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmc import arguments
from torchmc.tensors import class_labels, shaped, widened


class Likelihood(ABC):
    """Targets may be arrays, of any dtype, and [N] against outputs [N, 1] or the reverse."""

    @abstractmethod
    def log_prob(self, output: Tensor, target: Any) -> Tensor:
        """The log-likelihood of each example."""

    def __call__(self, output: Tensor, target: Any) -> Tensor:
        """The loss that samplers expect: the mean negative log-likelihood."""
        return -self.log_prob(output, target).mean()


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Class labels, for logits. Each label counts as an example.

    `dim` holds the classes. Left out, it is the last of up to three dimensions.
    """

    dim: int | None = None

    def log_prob(self, output: Tensor, target: Any) -> Tensor:
        log_probs = self.log_probs(output)
        return log_probs.gather(-1, class_labels(target, log_probs).unsqueeze(-1)).squeeze(-1)

    def log_probs(self, output: Tensor) -> Tensor:
        """The log probability of every class, in the last dimension."""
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
        output = widened(output)
        target = shaped(target, output.shape, output.device).to(output.dtype)
        if (wrong := (target != 0) & (target != 1)).any():
            raise ValueError(f"Bernoulli targets must be 0 or 1, got {target[wrong][0].item():g}")
        return _per_row(-F.binary_cross_entropy_with_logits(output, target, reduction="none"))

    def log_probs(self, output: Tensor) -> Tensor:
        """The log probability of 0 and of 1, in a new last dimension."""
        return F.logsigmoid(widened(torch.stack([-output, output], dim=-1)))


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """The output plus noise of a known `std`. A row is an example, however many outputs it has."""

    std: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "std", arguments.real("std", self.std, above=0))

    def log_prob(self, output: Tensor, target: Any) -> Tensor:
        output = widened(output)
        residual = output - shaped(target, output.shape, output.device).to(output.dtype)
        constant = math.log(self.std * math.sqrt(2 * math.pi))
        return _per_row(residual.square() * (-0.5 / self.std**2) - constant)


def log_prob_by(function: Callable[..., Tensor], output: Tensor, target: Tensor) -> Tensor:
    """Each example's log-likelihood under a user's function of (output, target)."""
    if target.numel() == output.numel():
        target = shaped(target, output.shape, output.device)
    terms = function(output, target.to(output.dtype) if target.is_floating_point() else target)
    square = terms.ndim > 1 and terms.shape[1] == len(output) not in output.shape[1:]
    if terms.ndim == 0 or len(terms) != len(output) or (square and len(output) > 1):
        raise ValueError(
            f"the likelihood must give a log-likelihood for each of {len(output)} examples, but "
            f"gave shape {list(terms.shape)} for outputs {list(output.shape)} and targets "
            f"{list(target.shape)}. Look for a mean or a broadcast in it."
        )
    return _per_row(terms)


def _per_row(terms: Tensor) -> Tensor:
    return terms.flatten(1).sum(1) if terms.ndim > 1 else terms
