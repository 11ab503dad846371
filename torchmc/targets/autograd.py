"""A problem's density by plain autograd, a chain at a time: for any model, and as the oracle."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.errors import SamplingError
from torchmc.targets.data import Batch
from torchmc.targets.problem import Problem
from torchmc.targets.space import Values


class Term(NamedTuple):
    """prior · (log prior + log Jacobian) + likelihood · the log-likelihood of a batch."""

    prior: float
    likelihood: float
    gradient: bool
    per_chain: bool = False
    """Whether each chain has a batch of its own."""

    def prior_part(self, problem: Problem, position: Tensor) -> tuple[Values, Tensor | float]:
        values, log_jacobian = problem.space.constrain(position)
        return values, self.prior and self.prior * (problem.log_prior(values) + log_jacobian)


class Autograd:
    """An error at a position counts as a density of zero there, unless `strict` is set."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.strict = False
        self.last_error: str | None = None
        self.found_gradient = False

    def __call__(self, term: Term, position: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        values = torch.full_like(position[:, 0], -math.inf, dtype=torch.float64)
        slopes = torch.zeros_like(position if term.gradient else position[:, :0])
        for chain, finite in enumerate(position.isfinite().all(-1).tolist()):
            own = tuple(tensor[chain] for tensor in batch) if term.per_chain else batch
            try:
                if finite:
                    values[chain] = self._one(term, position[chain], own, slopes[chain])
            except (SamplingError, torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except (ValueError, ArithmeticError, RuntimeError) as error:
                if self.strict:
                    raise
                self.last_error = f"{type(error).__name__}: {error}".splitlines()[0]
        return values, slopes

    def _one(self, term: Term, position: Tensor, batch: Batch, slope: Tensor) -> Tensor:
        position = position.detach().requires_grad_(term.gradient)
        with torch.set_grad_enabled(term.gradient):
            values, prior = term.prior_part(self._problem, position)
        likelihood, slopes = self._problem.differentiate(values, batch, term.gradient)
        pairs = [
            (value, part.to_dense() * term.likelihood)
            for value, part in zip(values.values(), slopes, strict=True)
            if part is not None
        ]
        self.found_gradient |= bool(pairs)
        if isinstance(prior, Tensor):
            pairs += [(prior, torch.ones_like(prior))] if prior.requires_grad else []
            prior = prior.detach()
        if pairs:
            outputs, weights = zip(*pairs, strict=True)
            slope.copy_(torch.autograd.grad(outputs, position, weights)[0])
        return likelihood * term.likelihood + prior
