"""Annealed importance sampling (Neal 2001) and SMC, on the schedule that a pilot run found."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from torchmc.diagnostics import weights
from torchmc.evidence.job import Job
from torchmc.evidence.particles import Group, Particles
from torchmc.evidence.pilot import Pilot
from torchmc.evidence.population import Population
from torchmc.evidence.results import Evidence, faulted, weighed
from torchmc.evidence.schedule import Schedule, Step
from torchmc.kernels.kernel import Kernel
from torchmc.targets.path import Path

_NAMES = {"ais": "annealed importance sampling", "smc": "tempered SMC"}

_VARIANCES = {"ais": 0.5, "smc": 2.0}
"""Of the relative weights. At less, more particles are as good a use of time as more steps."""
_LEAST_GROWTH, _MOST_GROWTH, _LEAST_FALL = 3, 8, 0.8
_FEWEST_STEPS, _RETRIES = 64, 2
"""With fewer steps, weights of little variance can still have a heavy tail."""
_SCOUTING_SECONDS, _MOST_SCOUTS = 0.25, 1 << 15
_PLANNING_INTERVAL = 200
_KEPT_ELEMENTS = 1 << 24
_REMEDY = "Use more steps and particles, or in their place set tolerance=, which takes any time."

_Run = tuple[Population, list[float]]
"""The particles at the end, and the variance that each stage gave their log weights."""


class Annealing:
    """Batches of particles, each of which follows the same schedule, independently of the rest."""

    def __init__(self, job: Job, path: Path, kernel: Kernel, pilot: Pilot, method: str) -> None:
        self._job, self._path, self._kernel, self._pilot = job, path, kernel, pilot
        self._method, self._size, self._schedule = method, job.batch_size, pilot.schedule
        self._kept: list[tuple[Group, Tensor]] = []

    def estimate(self, steps: int | None) -> Evidence:
        """With no `steps`, weights that collapse are tried again more slowly, if there is time."""
        self._schedule = self._schedule.stretched(steps) if steps else self._rehearsed()
        for _ in range(0 if steps else _RETRIES):
            result, longer = self._gathered(), _MOST_GROWTH * self._schedule.steps
            if result.reliable or self._job.is_interrupted or longer > self._affordable():
                return result
            self._schedule = self._schedule.stretched(longer)
        return self._gathered()

    def scouts(self) -> Tensor:
        """Where particles end if annealed quickly, and never resampled, so that none is lost."""
        quick = Schedule([stage._replace(steps=1) for stage in self._pilot.schedule.stages])
        seconds = _SCOUTING_SECONDS / (quick.steps * self._pilot.evaluations)
        count = self._job.afforded(seconds, self._job.most_at_once, _MOST_SCOUTS)
        run, _ = self._forward(count, quick, resamples=False)
        return run.position[run.log_weights.isfinite()]

    def bounded(self, forward: Evidence, exact: Tensor) -> Evidence:
        """By running backwards from exact draws too (Grosse, Ghahramani and Adams 2015)."""
        count = len(forward.log_weights)
        picks = torch.arange(count, device=exact.device) * len(exact) // count
        runs = (
            self._run(exact[own], 1.0, self._schedule.backwards(), False)[0]
            for own in picks.split(self._size)
        )
        try:
            backward = torch.cat([run.log_weights.cpu() for run in runs])
        except KeyboardInterrupt:
            self._job.interrupt("there are no bounds")
            return forward
        # It ends at the part of the reference in which the target is not zero.
        backward = backward - forward.log_weights.isfinite().double().mean().log()
        bounds = _mean_log(forward.log_weights), -_mean_log(backward)
        result = replace(forward, bounds=bounds)
        gap = -weights.log_mean(backward) - forward.log_evidence
        if abs(gap) < 0.1 + 4 * math.hypot(forward.stderr, weights.relative_error(backward)):
            return result
        return faulted(
            result,
            f"The backward run differs by {gap:+.2f}, so the forward one misses mass that the "
            "draws have, or they are not exact draws of this target. Check them, or raise steps.",
        )

    def _gathered(self) -> Evidence:
        seconds, self._kept = self._schedule.steps * self._step_cost(self._size), []
        log_weights = self._job.gathered(self._batch, self._size, seconds, fewest=1)
        groups, own = zip(*self._kept, strict=True)
        particles = Particles(self._path.problem, torch.cat(own), groups)
        how = f"{_NAMES[self._method]} in {self._schedule.steps} steps"
        return weighed(log_weights, particles, self._method, how, self._path.scope, _REMEDY)

    def _affordable(self) -> float:
        """The most steps for which there is time to run the least batches, and a rehearsal."""
        final = self._job.batches(self._size, 1) * self._step_cost(self._size)
        return self._job.budget / (final + self._step_cost(len(self._pilot.population.families)))

    def _step_cost(self, size: int) -> float:
        return self._pilot.evaluations * self._job.target.cost(size)

    def _rehearsed(self) -> Schedule:
        """Ever slower runs show where the weights' variance arises, until it is at the aim."""
        job, schedule, size = self._job, self._schedule, len(self._pilot.population.families)
        if schedule.steps < (fewest := int(min(_FEWEST_STEPS, self._affordable()))):
            schedule = schedule.stretched(fewest)
        shorter, earlier = schedule, math.inf
        while True:
            run, variances = self._forward(size, schedule, self._method == "smc")
            job.spend(schedule.steps * self._step_cost(size))
            if sum(variances) > _LEAST_FALL * earlier:  # It comes of modes that no move crosses.
                return shorter
            spread = size * min(weights.relative_error(run.family_weights()), 1) ** 2
            total = max(spread if self._method == "smc" else math.log1p(spread), sum(variances))
            shares = schedule.difficulties(variances)
            wanted = schedule.steps * total * schedule.saving(shares) / _VARIANCES[self._method]
            steps = max(
                schedule.steps, min(wanted, self._affordable(), _MOST_GROWTH * schedule.steps)
            )
            longer = schedule.stretched(math.ceil(steps), shares)
            if steps < _LEAST_GROWTH * schedule.steps:
                return longer
            shorter, earlier, schedule = schedule, sum(variances), longer

    def _batch(self) -> Tensor:
        run, _ = self._forward(self._size, self._schedule, self._method == "smc")
        if len(self._kept) * run.position.numel() < _KEPT_ELEMENTS:
            self._kept.append(
                (Group(run.position.cpu(), run.families.cpu()), run.log_weights.cpu())
            )
        return run.family_weights()

    def _forward(self, size: int, schedule: Schedule, resamples: bool) -> _Run:
        return self._run(self._path.draw(size, self._job.stream()), 0.0, schedule, resamples)

    def _run(self, start: Tensor, beta: float, steps: Iterable[Step], resamples: bool) -> _Run:
        population = Population(
            self._path, self._kernel, start, beta, resamples, self._job.stream()
        )
        variances = []
        for count, step in enumerate(steps, 1):
            if not population.is_extinct:
                population.reweight(step.beta)
                population.move(step.tuning)
            if step.ends_stage:
                variances.append(population.recent_variance())
            if count % _PLANNING_INTERVAL == 0:
                ahead = self._job.batches(self._size, 2) * self._schedule.steps - count
                self._job.target.inner.expect(ahead / _PLANNING_INTERVAL)
            self._job.advance()
        return population, variances


def _mean_log(log_weights: Tensor) -> float:
    """A lower bound on the log of the mean weight, which zeros do not make −∞."""
    alive = log_weights.isfinite()
    return (log_weights[alive].mean() + alive.double().mean().log()).item()
