"""Which form and estimator of the metric give NUTS the most effective draws for its gradients."""

import argparse
import itertools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

import torchmc
from experiments import posteriordb, tables
from experiments.datasets import locate

Judged = tuple[Any, Callable[[torchmc.Draws], Tensor]]
"""A target, and the quantities whose ESS counts."""

FORMS = {"posteriordb": ["diagonal", "dense"], "networks": ["diagonal", "low_rank"]}
NETWORKS = {
    "yacht, 6-10-1": ("uci/yacht.npz", 10),
    "concrete, 8-20-1": ("uci/concrete.npz", 20),
    "credit, 24-5-1": ("german_credit.npz", 5),
    "credit, 24-20-1": ("german_credit.npz", 20),
}


def reference(name: str) -> Judged:
    model, names = posteriordb.model(name), list(posteriordb.read(name)["reference"])
    return posteriordb.density(model), lambda draws: posteriordb.reported(model, draws, names)


def network(name: str) -> Judged:
    """A tanh network on 250 rows, judged on its outputs for 50 others."""
    file, hidden = NETWORKS[name]
    with np.load(locate(file)) as arrays:
        rows = torch.randperm(len(arrays["y"]))[:300]
        x, y = (torch.tensor(arrays[key]).float()[rows] for key in "xy")
    x = (x - x.mean(0)) / x.std(0)
    likelihood: Any = torchmc.likelihoods.Bernoulli()
    if "uci" in file:
        y, likelihood = (y - y.mean()) / y.std(), torchmc.likelihoods.Gaussian(0.2)
    model = nn.Sequential(nn.Linear(x.shape[1], hidden), nn.Tanh(), nn.Linear(hidden, 1))
    target = torchmc.Posterior(model, (x[50:], y[50:]), likelihood=likelihood, prior=Normal(0, 1.0))
    return target, lambda draws: draws.outputs(x[:50])


def efficiency(judged: Judged, form: Any, estimator: Any, draws: int) -> float:
    """The least bulk ESS for a thousand gradients, after the warm-up."""
    target, quantities = judged
    kernel = torchmc.kernels.NUTS(metric=form, estimator=estimator)
    with warnings.catch_warnings(action="ignore"):
        found = torchmc.sample(target, kernel, draws=draws, warmup=draws, seed=0, progress=False)
    least = torchmc.diagnostics.ess(quantities(found)).min()
    return 1000 * (least / found.stats["steps"].sum()).item()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=FORMS)
    parser.add_argument("--draws", type=int, default=500, help="and as many steps of warm-up")
    parser.add_argument("--only", nargs="+", help="names of problems in the suite")
    options = parser.parse_args(argv)
    choices = list(itertools.product(FORMS[options.suite], ["variance", "fisher"]))
    tables.heading("Least ESS for 1000 gradients", ["problem", *map(", ".join, choices)])
    names, build = (
        (NETWORKS, network) if options.suite == "networks" else (posteriordb.MODELS, reference)
    )
    table = []
    for name in options.only or names:
        torch.manual_seed(0)
        judged = build(name)
        table.append([efficiency(judged, *choice, options.draws) for choice in choices])
        tables.row([name, *table[-1]])
    tables.row(["geometric mean", *map(statistics.geometric_mean, zip(*table, strict=True))])


if __name__ == "__main__":
    main()
