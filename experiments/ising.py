"""The Ising model: its energy beside Onsager's, and two samplers at the critical temperature."""

import argparse
import math
import time
import warnings

from scipy import special

import torchmc
from experiments import tables
from torchmc import diagnostics

CRITICAL = 2.269


def onsager_energy(temperature: float) -> float:
    """Per site, on an infinite square lattice."""
    double = 2 / temperature
    complement = 2 * math.tanh(double) ** 2 - 1
    return -(1 + 2 / math.pi * complement * special.ellipkm1(complement**2)) / math.tanh(double)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--draws", type=int, default=50_000)
    options = parser.parse_args(argv)

    def traces(temperature: float, method: str | None) -> torchmc.Draws:
        return torchmc.sample(
            torchmc.Ising(options.side, temperature),
            method,
            draws=options.draws,
            warmup=options.draws // 10,
            store=["energy", "magnetisation"],
            seed=0,
            progress=False,
        )

    tables.heading("Energy per site", ["T", "sampled", "standard error", "Onsager"])
    for temperature in (2.0, 8.0):
        energy = traces(temperature, None)["energy"]
        figures = energy.mean(), diagnostics.mcse(energy), onsager_energy(temperature)
        tables.row([temperature, *(f"{figure:.5f}" for figure in figures)])

    columns = ["method", "energy", "absolute magnetisation", "seconds"]
    tables.heading(f"Autocorrelation times at T = {CRITICAL}, in sweeps", columns)
    for method in ("gibbs", "swendsen_wang"):
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=torchmc.SamplingWarning):
            draws = traces(CRITICAL, method)
        series = draws["energy"], draws["magnetisation"].abs()
        times = [diagnostics.autocorrelation_time(trace).item() for trace in series]
        tables.row([method, *times, time.perf_counter() - start])


if __name__ == "__main__":
    main()
