"""Estimates of a log integral or of a log ratio, each with its error and a verdict."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from torchmc import arguments
from torchmc.diagnostics import weights
from torchmc.draws.averages import Estimate
from torchmc.draws.draws import Draws
from torchmc.dynamics.randomness import Randomness
from torchmc.errors import warn
from torchmc.evidence.particles import Particles
from torchmc.models.visible import VisibleUnits


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Judged:
    stderr: float
    faults: list[str]
    basis: str
    scope: str = ""

    @property
    def reliable(self) -> bool:
        """Whether no fault was found with the estimate or its error."""
        return not self.faults

    def _interval(self, center: float, level: float) -> tuple[float, float]:
        level = arguments.real("level", level, above=0, below=1)
        reach = NormalDist().inv_cdf((1 + level) / 2) * self.stderr
        return center - reach, center + reach

    def _text(self, name: str, center: float, note: str = "") -> str:
        digits = 1 - math.floor(math.log10(self.stderr)) if 1e-7 < self.stderr < 1 else 2
        verdict = "Reliable" if self.reliable else "Unreliable"
        figures = f"{name} {center:.{digits}f} ± {self.stderr:.{digits}f}"
        return "\n".join(
            [figures, f"{verdict}: {self.basis}.", *self.faults, *filter(None, [note, self.scope])]
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ratio(_Judged):
    """The logarithm of one integral over another, with `stderr` and a verdict as in `Evidence`."""

    log_ratio: float

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        return self._interval(self.log_ratio, level)

    def __repr__(self) -> str:
        return self._text("log ratio", self.log_ratio)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evidence(_Judged):
    """What `estimate_evidence` returns. It prints as the estimate and a verdict.

    Attributes:
        log_evidence: in nats, with the standard error `stderr`.
        faults: why not to believe them. It is empty if the result is `reliable`.
        scope: what the integral may leave out, if it was not annealed from a prior or a reference.
        method: the one that gave the estimate.
        log_weights: one for each particle that was drawn; under SMC, the total of its descendants.
        bounds: from bidirectional AIS, a lower and an upper bound that hold in expectation.
    """

    log_evidence: float
    method: str
    log_weights: Tensor
    bounds: tuple[float, float] | None = None
    weighted: Particles

    @property
    def ess(self) -> float:
        """Of the weights."""
        return weights.weight_ess(self.log_weights)

    @property
    def pareto_k(self) -> float:
        """Of the weights. Above 0.5, their variance is infinite."""
        return weights.pareto_k(self.log_weights)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        return self._interval(self.log_evidence, level)

    def expectation(
        self, function: Callable[[Any], Any], *, self_normalize: bool = True, smooth: bool = False
    ) -> Estimate:
        """The `.mean` under the target of a function of one point, and its `.stderr`.

        Args:
            function: takes what a `Density`'s `log_prob` does, and else a dict of values by name.
            self_normalize: False gives the plain mean of weight × function. It is unbiased for the
                integral of the function times the target, however that is normalised.
            smooth: use Pareto-smoothed weights, which trade a little bias for less variance.
        """
        particles = self.weighted.smoothed() if smooth else self.weighted
        return particles.expectation(function, self_normalize)

    def resample(
        self, draws: int = 1000, *, smooth: bool = False, seed: int | None = None
    ) -> Draws:
        """So many particles, picked in proportion to their weights, as one chain."""
        draws = arguments.whole("draws", draws, at_least=1)
        offset = Randomness(arguments.seed(seed), self.log_weights.device).shared.random()
        return (self.weighted.smoothed() if smooth else self.weighted).resampled(draws, offset)

    def log_likelihood(self, v: Any) -> Tensor:
        """log p(v) of each example under an `RBM`, as it then was. All share the one `stderr`."""
        if not isinstance(problem := self.weighted.problem, VisibleUnits):
            raise TypeError("only the evidence of an RBM gives log-likelihoods")
        return problem.log_marginal(v) - self.log_evidence

    def __repr__(self) -> str:
        bounds = self.bounds and "It is bounded by {:.3f} and {:.3f}.".format(*self.bounds)
        return self._text("log evidence", self.log_evidence, bounds or "")


@torch.inference_mode(False)
def weighed(
    log_weights: Tensor, particles: Particles, method: str, how: str, scope: str, remedy: str
) -> Evidence:
    """The mean of independent weights. `remedy` is what to do if they have collapsed."""
    log_evidence, fault = weights.log_mean(log_weights), weights.collapse(log_weights)
    effective = weights.weight_ess(log_weights)
    return Evidence(
        log_evidence=log_evidence,
        stderr=with_rounding(weights.relative_error(log_weights), log_evidence, particles),
        faults=[f"{fault} {remedy}"] if fault else [],
        basis=f"{how}, with {len(log_weights)} particles worth {effective:.0f}",
        method=method,
        scope=scope,
        log_weights=log_weights.clone(),
        weighted=particles,
    )


def faulted(result: Evidence, *faults: str) -> Evidence:
    return replace(result, faults=[*result.faults, *faults])


def reported[Result: _Judged](result: Result) -> Result:
    """The result, with a warning if it is unreliable."""
    if result.faults:
        warn("this estimate is unreliable. " + " ".join(result.faults))
    return result


def with_rounding(stderr: float, log_evidence: float, particles: Particles) -> float:
    """All the weights share the rounding of the density's constants."""
    eps = torch.finfo(particles.problem.space.dtype).eps
    return math.hypot(stderr, eps * (1 + abs(log_evidence)))
