"""The posterior predictive: a mixture, over the draws, of the likelihood at each one's output."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmc import arguments, diagnostics
from torchmc.draws import intervals
from torchmc.draws.averages import log_mean_exp, moments
from torchmc.draws.ensemble import Ensemble, Outputs
from torchmc.draws.inputs import batches
from torchmc.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, as_likelihood
from torchmc.tensors import as_tensor, working_dtype

Transform = Callable[[Any], Any] | None

_MOST_HELD = 1 << 24
"""Of all the draws' outputs, for an interval to be found from one run of the model."""


class Uncertainty(NamedTuple):
    """For each prediction, the part due to noise in the data, and that due to unknown weights."""

    data: Tensor
    model: Tensor

    @property
    def total(self) -> Tensor:
        return self.data + self.model


class Predictive:
    """Under any likelihood. It keeps the inputs, and runs the draws again for each question."""

    def __init__(
        self,
        ensemble: Ensemble,
        x: Any,
        likelihood: Likelihood,
        transform: Transform,
        noise_stds: Tensor | None = None,
    ) -> None:
        self._ensemble, self._x = ensemble, list(x) if isinstance(x, Iterator) else x
        self._likelihood, self._transform, self._noise_stds = likelihood, transform, noise_stds

    def log_prob(self, y: Any) -> Tensor:
        """The log predictive density of each example's target."""

        def mixture(outputs: Outputs, targets: Tensor) -> Tensor:
            pairs = zip(outputs, self._likelihood.by_draw(self._noise_stds), strict=False)
            return log_mean_exp(
                (own.log_prob(out, targets).to(working_dtype(out.dtype)), weight)
                for (out, weight), own in pairs
            )

        return self._against(torch.atleast_1d(as_tensor(y)), mixture)

    def log_likelihood(self, y: Any) -> float:
        """The test log-likelihood: the mean of `log_prob`."""
        return self.log_prob(y).mean().item()

    def _against(self, rows: Tensor, reducer: Callable[[Outputs, Tensor], Tensor]) -> Tensor:
        """Reduce each batch's outputs together with its share of `rows`."""
        done = 0

        def with_rows(outputs: Outputs) -> list[Tensor]:
            nonlocal done
            first = next(outputs)
            start, done = done, done + len(first[0])
            if done > len(rows):
                raise ValueError(f"x has more rows than the {len(rows)} targets")
            return [reducer(chain([first], outputs), rows[start:done].to(first[0].device))]

        (result,) = self._ensemble.reduce(self._batches(), with_rows, self._transform)
        if done < len(rows):
            raise ValueError(f"x has {done} rows, but there are {len(rows)} targets")
        return result

    def _batches(self) -> Iterator[Any]:
        return batches(self._x, self._ensemble.inputs)


class GaussianPredictive(Predictive):
    """`mean`, `var` and `std` include the observation noise; `uncertainty` splits `var`."""

    def __init__(
        self,
        ensemble: Ensemble,
        x: Any,
        likelihood: Gaussian,
        transform: Transform,
        noise_stds: Tensor | None,
    ) -> None:
        super().__init__(ensemble, x, likelihood, transform, noise_stds)
        self.mean, spread = ensemble.reduce(self._batches(), moments, transform)
        weights = spread.new_tensor(ensemble.weights)
        if noise_stds is None or not isinstance(likelihood.std, Distribution):
            noise_stds = torch.full_like(weights, likelihood.fixed_std)
        self._noise = noise_stds.to(spread)
        noise = torch.tensordot(weights, self._noise.square(), dims=1)
        self.uncertainty = Uncertainty(noise.expand_as(spread).clone(), spread)
        self.var = self.uncertainty.total
        self.std = self.var.sqrt()

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval of the mixture itself, which need not be Gaussian or symmetric."""
        tail = (1 - arguments.real("level", level, above=0, below=1)) / 2
        weights, noise = self.mean.new_tensor(self._ensemble.weights), self._noise.movedim(0, -1)
        if len(weights) * self.mean.numel() <= _MOST_HELD:
            (table,) = self._ensemble.reduce(self._batches(), _side_by_side, self._transform)
            held = partial(intervals.tail_masses, table, noise, weights)
            return intervals.central(held, self.mean, self.std, tail, bits=1)

        def streamed(outputs: Outputs, points: Tensor) -> Tensor:
            total = torch.zeros_like(points)
            parts = zip(outputs, noise.split(1, -1), weights.split(1), strict=True)
            for (output, _), std, weight in parts:
                total += intervals.tail_masses(output.unsqueeze(-1), std, weight, points)
            return total

        # Each pass runs the model again, so it tries more points.
        masses = partial(self._against, reducer=streamed)
        return intervals.central(masses, self.mean, self.std, tail, bits=4)


class ClassPredictive(Predictive):
    """`probs` is [..., classes], and `uncertainty` splits its entropy, in nats.

    The data's part is the mean entropy of a draw. The model's is the rest: the mutual information
    between the label and the weights.
    """

    def __init__(
        self, ensemble: Ensemble, x: Any, likelihood: Categorical | Bernoulli, transform: Transform
    ) -> None:
        super().__init__(ensemble, x, likelihood, transform)

        def mix(outputs: Outputs) -> tuple[Tensor, Tensor]:
            entropy: Any = 0.0

            def log_probs() -> Outputs:
                nonlocal entropy
                for output, weight in outputs:
                    values = likelihood.log_probs(output)
                    entropy = entropy + weight * _entropy(values)
                    yield values, weight

            return log_mean_exp(log_probs()), entropy

        mixed, data = ensemble.reduce(self._batches(), mix, transform)
        self._log_probs = mixed.log_softmax(-1)
        self._table = self._log_probs.exp()
        self.uncertainty = Uncertainty(data, (_entropy(self._log_probs) - data).clamp(min=0))

    @property
    def probs(self) -> Tensor:
        return self._table

    def log_prob(self, y: Any) -> Tensor:
        return Categorical(-1).log_prob(self._log_probs, y)

    def accuracy(self, y: Any) -> float:
        return diagnostics.accuracy(self._table, y).item()

    def brier_score(self, y: Any) -> float:
        return diagnostics.brier_score(self._table, y).item()

    def calibration_error(self, y: Any, bins: int = 15) -> float:
        return diagnostics.calibration_error(self._table, y, bins).item()

    def reliability(self, y: Any, bins: int = 15) -> diagnostics.Reliability:
        return diagnostics.reliability(self._table, y, bins)


class BinaryPredictive(ClassPredictive):
    """`probs` is the probability of a 1, shaped as the outputs. Each output is scored alone."""

    @property
    def probs(self) -> Tensor:
        return self._table[..., 1]

    def log_prob(self, y: Any) -> Tensor:
        # The outputs of a row are independent under each draw, but not under the mixture.
        return Predictive.log_prob(self, y)

    def brier_score(self, y: Any) -> float:
        """The mean of (probs − y)², as is usual for two classes."""
        return super().brier_score(y) / 2


def predictive(
    ensemble: Ensemble, x: Any, likelihood: Any, transform: Transform, noise_stds: Tensor | None
) -> Predictive:
    """The predictive that suits the likelihood. `noise_stds` has each draw's, if it was sampled."""
    if isinstance(likelihood, Categorical):
        return ClassPredictive(ensemble, x, likelihood, transform)
    if isinstance(likelihood, Bernoulli):
        return BinaryPredictive(ensemble, x, likelihood, transform)
    if isinstance(likelihood, Gaussian):
        return GaussianPredictive(ensemble, x, likelihood, transform, noise_stds)
    return Predictive(ensemble, x, as_likelihood(likelihood), transform)


def _side_by_side(outputs: Outputs) -> list[Tensor]:
    return [torch.stack([output for output, _ in outputs]).movedim(0, -1)]


def _entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(-1)
