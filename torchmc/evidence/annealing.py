"""Annealed importance sampling (Neal 2001) and SMC, on the schedule that a pilot run found."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchmc.diagnostics import weights
from torchmc.evidence.job import Job
from torchmc.evidence.particles import Batch, Particles
from torchmc.evidence.pilot import Pilot
from torchmc.evidence.population import Population
from torchmc.evidence.results import Evidence, weighed
from torchmc.kernels.kernel import Kernel
from torchmc.targets.path import Path

NAMES = {"ais": "annealed importance sampling", "smc": "tempered SMC"}

_VARIANCES = {"ais": 0.5, "smc": 2.0}
"""Of the relative weights. At less, more particles are as good a use of time as more steps."""
_KEPT_ELEMENTS = 1 << 24
_REMEDY = "Anneal more slowly, with a larger steps=, or set tolerance= to lift the limit on time."


class Annealing:
    """Batches of particles, each of which follows the same `steps`, independently of the rest."""

    def __init__(self, job: Job, path: Path, kernel: Kernel, pilot: Pilot, method: str) -> None:
        self._job, self._path, self._kernel, self._pilot = job, path, kernel, pilot
        self._method, self._size = method, job.batch_size
        self._kept: list[tuple[Batch, Tensor]] = []
        self._steps, self._trial = pilot.steps, list[Population]()

    def estimate(self, steps: int | None) -> Evidence:
        """With no `steps`, it takes as many as bring the weights' variance down to the aim."""
        self._steps = steps or self._lengthened(self._pilot.population, self._job.budget)
        while not steps and not self._trial:
            trial = self._forward()
            self._job.budget -= self._seconds
            if (longer := self._lengthened(trial, self._job.budget)) < 3 * self._steps:
                self._job.budget += self._seconds
                self._trial = [trial]
            else:
                self._steps = longer
        log_weights = self._job.gathered(self._batch, self._size, self._seconds, fewest=1)
        batches, own = zip(*self._kept, strict=True)
        particles = Particles(self._path.problem, torch.cat(own), batches.__iter__)
        how = f"{NAMES[self._method]} in {self._steps} steps"
        return weighed(log_weights, particles, self._method, how, self._path.scope, _REMEDY)

    def scouts(self) -> Population:
        """Annealed quickly, and never resampled, so that none that finds a mode is lost."""
        start = self._path.draw(self._job.most_at_once, self._job.stream())
        return self._run(start, 0.0, self._pilot.schedule(len(self._pilot.stages)), False)

    def bounded(self, forward: Evidence, exact: Tensor) -> Evidence:
        """By running backwards from exact draws too (Grosse, Ghahramani and Adams 2015)."""
        betas, tunings = zip(*self._pilot.schedule(self._steps), strict=True)
        # The last move of the way up changes no weight, so the way down has no use for it.
        schedule = [*zip([0.0, *betas[:-1]], [tunings[0], *tunings[:-1]], strict=True)][::-1]
        count = len(forward.log_weights)
        picks = torch.arange(count, device=exact.device) * len(exact) // count
        runs = [self._run(exact[own], 1.0, schedule, False) for own in picks.split(self._size)]
        backward = torch.cat([run.log_weights.cpu() for run in runs])
        bounds, faults = (_mean_log(forward.log_weights), -_mean_log(backward)), forward.faults
        gap = -weights.log_mean(backward) - forward.log_evidence
        if gap > 0.1 + 4 * math.hypot(forward.stderr, weights.relative_error(backward)):
            faults = [
                *faults,
                f"The backward run gives {gap:.2f} more, so the forward one misses mass that the "
                "draws have, or they are not exact. Use more steps.",
            ]
        return dataclasses.replace(forward, bounds=bounds, faults=faults)

    @property
    def _seconds(self) -> float:
        return self._size * self._steps * self._pilot.seconds

    def _lengthened(self, run: Population, budget: float) -> int:
        """The variance of the log weights falls in proportion to the steps."""
        variance = len(run.families) * min(weights.relative_error(run.family_weights()), 1) ** 2
        if self._method == "ais" and run is not self._pilot.population:
            variance = run.log_weights[run.log_weights.isfinite()].var().nan_to_num(0).item()
        affordable = budget / (self._job.batches(self._size, 2) * self._seconds)
        factor = variance / _VARIANCES[self._method]
        return math.ceil(self._steps * max(1, min(factor, affordable)))

    def _batch(self) -> Tensor:
        run = self._trial.pop() if self._trial else self._forward()
        if len(self._kept) * run.position.numel() < _KEPT_ELEMENTS:
            self._kept.append(
                (Batch(run.position.cpu(), run.families.cpu()), run.log_weights.cpu())
            )
        return run.family_weights()

    def _forward(self) -> Population:
        self._job.target.target.expect(self._job.batches(self._size, 2))
        start = self._path.draw(self._size, self._job.stream())
        return self._run(start, 0.0, self._pilot.schedule(self._steps), self._method == "smc")

    def _run(
        self, start: Tensor, beta: float, schedule: Iterable[tuple[float, Any]], resamples: bool
    ) -> Population:
        population = Population(
            self._path, self._kernel, start, beta, resamples, self._job.stream()
        )
        for beta, tuning in () if population.is_extinct else schedule:
            population.reweight(beta)
            population.move(tuning)
            self._job.bar.update()
        return population


def _mean_log(log_weights: Tensor) -> float:
    """A lower bound on the log of the mean weight, which zeros do not make −∞."""
    alive = log_weights.isfinite()
    return (log_weights[alive].mean() + alive.double().mean().log()).item()
