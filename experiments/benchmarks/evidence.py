"""The time to a log evidence within 0.05 nats on Pima, beside BlackJAX and dynesty, on the CPU.

Each run is a new process, timed from after its imports. The peers have just the particles that this
error needs, and torchmc has its defaults. Then come its errors on problems with known answers.
"""

import argparse
import importlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch.nn.functional as F

import torchmc
from experiments import evidence_models, tables
from experiments.benchmarks import evidence_peers

CONTENDERS = ["torchmc", "blackjax", "dynesty"]
_REPEATS = 2
"""For each round: the runs in the same process, which show the error and the steady time."""


KNOWN: dict[str, Callable[[], evidence_models.Known]] = {
    "Radiata pine": lambda: evidence_models.radiata_pine(1),
    "Pima": lambda: evidence_models.pima(1),
    "Regression, 100 weights and 300 rows": lambda: evidence_models.regression(100, 300),
    "Network, 1-2-1": evidence_models.two_unit_network,
    "RBM, 784 × 20, on MNIST": evidence_models.mnist_rbm,
    "Ising, 4 × 4, at 2.269": lambda: evidence_models.lattice(4, 2.269),
}


def report(options: argparse.Namespace) -> None:
    _race(options.rounds)
    tables.heading("The defaults", ["problem", "method", "error", "stderr", "seconds"])
    for name, make in KNOWN.items():
        target, exact = make()
        start = time.perf_counter()
        result = torchmc.estimate_evidence(target, seed=0, progress=False)
        figures = result.log_evidence - exact, result.stderr, time.perf_counter() - start
        tables.row([name, result.method, *figures])


def _race(rounds: int) -> None:
    evidence_models.pima_table(1)  # Missing data is reported before any run.
    runs: dict[str, list[list[tuple[float, float]]]] = {name: [] for name in CONTENDERS}
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for turn in range(rounds):
            for name in CONTENDERS[: 2 if turn else 3]:  # dynesty is slow, so it runs once.
                count = 1 if name == "dynesty" else 1 + _REPEATS
                seeds = range(turn * count, (turn + 1) * count)
                runs[name].append(pool.submit(_run, name, seeds).result())
    columns = ["", "whole run, s", "over ours", "a later run, s", "RMS error, nats"]
    tables.heading("The evidence of Pima's first model", columns)
    whole = {name: statistics.median(own[0][0] for own in runs[name]) for name in runs}
    for name, turns in runs.items():
        later = [seconds for own in turns for seconds, _ in own[1:]]
        error = statistics.fmean(error**2 for own in turns for _, error in own) ** 0.5
        steady = statistics.median(later) if later else ""
        tables.row([name, whole[name], whole[name] / whole["torchmc"], steady, error])


def _run(contender: str, seeds: range) -> list[tuple[float, float]]:
    """The seconds and the error of each."""
    importlib.import_module(contender)
    x, y, exact = evidence_models.pima_table(1)
    signed = (F.pad(x, (0, 1), value=1.0) * (2 * y - 1).unsqueeze(-1)).numpy()
    start, results = time.perf_counter(), []
    if contender == "blackjax":
        run = evidence_peers.blackjax_smc(signed, evidence_models.PIMA_PRIOR_STD)
    elif contender == "dynesty":
        run = evidence_peers.dynesty_static(signed.astype(float), evidence_models.PIMA_PRIOR_STD)
    else:
        run = _ours
    for seed in seeds:
        error = run(seed) - exact
        results.append((time.perf_counter() - start, error))
        start = time.perf_counter()
    return results


def _ours(seed: int) -> float:
    target = evidence_models.pima(1).target
    return torchmc.estimate_evidence(target, seed=seed, progress=False).log_evidence
