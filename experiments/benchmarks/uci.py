"""The time to the test log-likelihood of BlackJAX's NUTS, on UCI regressions. It runs on the CPU.

Each contender doubles its run, of n steps of warm-up and n draws, until it is within the tolerance.
Its time is that of the first run that is, alone. Every run is a new process with empty caches.
A step of BlackJAX's MCLMC has two gradients and a transition of ours 32, so our n starts lower.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from experiments import tables
from experiments.benchmarks import jax_runs, torchmc_runs
from experiments.benchmarks.fresh import whole_runs
from experiments.benchmarks.tasks import Task, uci_task
from torchmc.kernels import MCLMC

_STEPS = 32
_CHAINS, _DEPTH = 4, 8
_MOST_SCORED = 1000
"""Longer chains are thinned to about so many draws for the score."""

_COLUMNS = ["set", "split", "contender", "n", "test log-likelihood", "reached"]
_TIMES = ["seconds", "without imports", "this / ours", "this / ours, without imports"]


class _Attempt(NamedTuple):
    n: int
    score: float
    times: Any


def report(options: argparse.Namespace) -> None:
    tasks = {(n, split): uci_task(n, split) for n in options.sets for split in options.splits}
    title = f"Time to within {options.tolerance:g} nats a row of NUTS's test log-likelihood"
    tables.heading(f"{title}, whole run", _COLUMNS + _TIMES)
    for (name, split), task in tasks.items():
        _measure([name, str(split)], task, options)


def _measure(case: list[str], task: Task, options: argparse.Namespace) -> None:
    def attempt(library: str, job: Callable[..., Any], n: int, count: int = 1) -> _Attempt:
        job = partial(job, chains=_CHAINS, warmup=n, draws=n)
        run = whole_runs(library, job, count, **jax_runs.environment(_CHAINS, "cpu"))[-1]
        thinned = run.result[:, :: math.ceil(n / _MOST_SCORED)]
        return _Attempt(n, task.test_log_likelihood(thinned), np.array([run.seconds, run.working]))

    def climb(library: str, job: Callable[..., Any], first: int) -> _Attempt:
        last = attempt(library, job, first)
        most = first * options.ladder[1] / options.ladder[0]
        while not last.score >= goal and 2 * last.n <= most:
            last = attempt(library, job, 2 * last.n)
        return last

    def show(label: str, this: _Attempt) -> None:
        """The ratios of a peer that fell short are lower bounds. If ours did, there are none."""
        ratios = this.times / ours.times if ours.score >= goal else ["", ""]
        verdict = f"{this.score:.3f}", "yes" if this.score >= goal else "no"
        tables.row([*case, label, str(this.n), *verdict, *this.times, *ratios])

    nuts = attempt("blackjax", partial(jax_runs.nuts, task, depth=_DEPTH), options.nuts_draws)
    goal = nuts.score - options.tolerance
    sample = partial(torchmc_runs.sample, task, MCLMC(steps=_STEPS), "cpu")
    ours = climb("torchmc", sample, max(1, 2 * options.ladder[0] // _STEPS))
    show("torchmc", ours)
    if options.warm:
        show("torchmc, warm caches", attempt("torchmc", sample, ours.n, count=2))
    show("BlackJAX NUTS", nuts)
    show("BlackJAX MCLMC", climb("blackjax", partial(jax_runs.mclmc, task), options.ladder[0]))
