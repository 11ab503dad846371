"""Test log-likelihood on four UCI regressions, over the standard 20 splits.

The network has 50 ReLU units, N(0, 1) weights and a sampled noise. One recipe serves all the sets.
It is the best of a few, of equal cost, on rows held out from the training rows.
"""

import math
import time
import warnings
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.distributions import Distribution, Gamma, PowerTransform, TransformedDistribution

import torchmc
from experiments import tables
from experiments.benchmarks.tasks import UCI_SETS, Task, uci_task
from experiments.benchmarks.torchmc_runs import posterior_for
from torchmc.kernels import MAMS, MCLMC, Kernel

_SPLITS = 20
_VALIDATION_SPLITS = {"yacht": 8, "concrete": 2, "energy": 2}
"""A single row of yacht can cost hundreds of nats, so it needs more."""
_DRAWS, _STEPS = 2000, 32
"""The draws of all the chains together, after as many transitions of warm-up."""


class Recipe(NamedTuple):
    """With a `rate`, the noise's precision is Gamma(1, rate). Else its logarithm is N(0, 2²)."""

    kernel: Kernel
    chains: int
    rate: float | None = None

    def __str__(self) -> str:
        noise = f"precision Gamma(1, {self.rate})" if self.rate else "default noise"
        return f"{type(self.kernel).__name__}, {self.chains} chains, {noise}"

    def noise(self) -> Distribution | None:
        if self.rate is None:
            return None
        return TransformedDistribution(Gamma(1.0, self.rate), PowerTransform(torch.tensor(-0.5)))


class Score(NamedTuple):
    """In the targets' own units. `covered` is the share of them in a 90% predictive interval."""

    log_likelihood: float
    rmse: float
    covered: float
    seconds: float


RECIPES = [
    *(Recipe(MCLMC(steps=_STEPS), 8, rate) for rate in (None, 3e-4, 1e-3)),
    *(Recipe(MCLMC(steps=_STEPS), chains, 1e-3) for chains in (4, 16)),
    Recipe(MAMS(steps=_STEPS), 8, 1e-3),
]


def score(task: Task, recipe: Recipe, draws: int, seed: int, device: torch.device) -> Score:
    assert task.y_scale
    start, length = time.perf_counter(), draws // recipe.chains
    torch.manual_seed(seed)
    # Chains this short have not mixed, and say so.
    with warnings.catch_warnings(action="ignore", category=torchmc.SamplingWarning):
        found = torchmc.sample(
            posterior_for(task, device, recipe.noise()),
            recipe.kernel,
            chains=recipe.chains,
            warmup=length,
            draws=length,
            seed=seed,
            progress=False,
        )
    predictive = found.predictive(task.x_test)
    log_likelihood = predictive.log_likelihood(task.y_test) - math.log(task.y_scale)
    seconds = time.perf_counter() - start
    mean, low, high = (
        values.flatten().numpy(force=True)
        for values in (predictive.mean, *predictive.interval(0.9))
    )
    rmse = task.y_scale * np.sqrt(np.mean((mean - task.y_test) ** 2))
    covered = np.mean((low <= task.y_test) & (task.y_test <= high))
    return Score(log_likelihood, rmse, covered, seconds)


def chosen(splits: dict[str, int], draws: int, seed: int, device: torch.device) -> Recipe:
    tables.heading("Validation log-likelihood", ["recipe", *splits, "mean"])
    tasks = [[uci_task(name, i, validation=True) for i in range(n)] for name, n in splits.items()]
    totals = {}
    for recipe in RECIPES:
        means = [
            np.mean([score(task, recipe, draws, seed, device).log_likelihood for task in each])
            for each in tasks
        ]
        totals[recipe] = float(np.mean(means))
        tables.row([str(recipe), *(f"{mean:.2f}" for mean in (*means, totals[recipe]))])
    return max(totals, key=totals.__getitem__)


def run(quick: bool, seed: int, device: torch.device) -> dict[str, Figure]:
    splits, draws = (2, _DRAWS // 20) if quick else (_SPLITS, _DRAWS)
    recipe = chosen({"yacht": 1} if quick else _VALIDATION_SPLITS, draws, seed, device)
    tables.heading(
        f"{recipe}: the mean over {splits} splits, and its standard error",
        [
            "set",
            "log-likelihood",
            "median split",
            "worst",
            "RMSE",
            "in the 90% interval",
            "seconds a split",
        ],
    )
    for name in UCI_SETS:
        scores = np.array(
            [score(uci_task(name, split), recipe, draws, seed, device) for split in range(splits)]
        )
        mean, error = Score(*scores.mean(0)), Score(*scores.std(0, ddof=1) / math.sqrt(splits))
        tables.row(
            [
                name,
                f"{mean.log_likelihood:.2f} ± {error.log_likelihood:.2f}",
                *(f"{figure:.2f}" for figure in np.quantile(scores[:, 0], [0.5, 0])),
                f"{mean.rmse:.2f} ± {error.rmse:.2f}",
                f"{mean.covered:.0%}",
                f"{mean.seconds:.1f}",
            ]
        )
    return {}
