"""The least bulk ESS a second on posteriordb, beside Pyro and NumPyro. It runs on the CPU.

Each run is a new process with empty caches, timed from after the import of torch, which this module
needs. Pyro's chains share no work, so it runs one, and is credited with one on every core.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

import torchmc
from experiments import posteriordb, tables

CHAINS = 4
CONTENDERS = ["torchmc", "Pyro", "NumPyro", "NumPyro, dense"]


def report(options: argparse.Namespace) -> None:
    for name in options.posteriors:
        posteriordb.read(name)  # Missing data is reported before any run.
    ratios = [f"ours / {peer}" for peer in CONTENDERS[1:]]
    tables.heading("Least ESS a second, whole run", ["posterior", "seconds", *CONTENDERS, *ratios])
    table = []
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in options.posteriors:
            runs = [pool.submit(_run, who, name, options.draws).result() for who in CONTENDERS]
            rates = [ess / seconds for ess, seconds in runs]
            table.append([runs[0][1], *rates, *(rates[0] / rate for rate in rates[1:])])
            tables.row([name, *table[-1]])
    tables.row(["geometric mean", *map(statistics.geometric_mean, zip(*table, strict=True))])


def _run(contender: str, name: str, draws: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings(action="ignore"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        start = time.perf_counter()
        if contender == "torchmc":
            density = posteriordb.density(posteriordb.model(name))
            values: Any = torchmc.sample(density, draws=draws, warmup=draws, seed=0, progress=False)
        elif contender == "Pyro":
            values = _pyro(name, draws)
        else:
            values = _numpyro(name, draws, dense="dense" in contender)
        seconds = time.perf_counter() - start
    names = list(posteriordb.read(name)["reference"])
    ess = torchmc.diagnostics.ess(posteriordb.reported(posteriordb.model(name), values, names))
    copies = min(CHAINS, len(os.sched_getaffinity(0))) if contender == "Pyro" else 1
    return copies * max(1.0, ess.min().item()), seconds


def _potential(model: posteriordb.Model, maps: dict[str, Any]) -> Any:
    """Given as a potential, a model spares the peers the cost of their effect handlers."""

    def potential(free: dict[str, Any]) -> Any:
        values = {name: maps[name](value) for name, value in free.items()}
        jacobians = (maps[n].log_abs_det_jacobian(free[n], values[n]).sum() for n in free)
        return -(model.log_prob(values) + sum(jacobians))

    return potential


def _starts(model: posteriordb.Model, *chains: int) -> dict[str, Any]:
    maps, generator = posteriordb.transforms(model), np.random.default_rng(0)
    return {
        name: generator.uniform(-2, 2, (*chains, *maps[name].inverse_shape(shape)))
        for name, (shape, _) in model.parameters.items()
    }


def _pyro(name: str, draws: int) -> dict[str, Any]:
    import pyro

    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    pyro.enable_validation(False)
    model = posteriordb.model(name)
    maps = posteriordb.transforms(model)
    start = {key: torch.tensor(value) for key, value in _starts(model).items()}
    kernel = pyro.infer.NUTS(potential_fn=_potential(model, maps))
    run = pyro.infer.MCMC(kernel, draws, draws, initial_params=start, disable_progbar=True)
    run.run()
    return {key: torch.vmap(maps[key])(free)[None] for key, free in run.get_samples().items()}


def _numpyro(name: str, draws: int, dense: bool) -> dict[str, Any]:
    import jax
    import numpyro
    from numpyro import distributions, infer

    numpyro.set_platform("cpu")
    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    model = posteriordb.model(name, jax.numpy, distributions)
    maps = {
        key: distributions.biject_to(getattr(distributions.constraints, kind))
        for key, (_, kind) in model.parameters.items()
    }
    kernel = infer.NUTS(potential_fn=_potential(model, maps), dense_mass=dense)
    run = infer.MCMC(
        kernel, num_warmup=draws, num_samples=draws, num_chains=CHAINS, progress_bar=False
    )
    run.run(jax.random.key(0), init_params=_starts(model, CHAINS))
    found = run.get_samples(group_by_chain=True)
    return {key: torch.tensor(np.array(maps[key](free))) for key, free in found.items()}
