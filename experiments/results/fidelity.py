"""How near each sampler's predictions come to those of long HMC, against compute.

The network is 49-16-10 with tanh and N(0, 1) weights, on 2000 MNIST digits at 7 × 7 pixels. The
scores are those of Izmailov et al. (2021), on the 10,000 test digits.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributions import Normal

import torchmc
from experiments import datasets, tables
from experiments.results.training import Job, Recipe, fit
from torchmc import kernels

_ROWS, _BATCH, _CHAINS = 2000, 250, 4
_STEPS_A_PASS = _ROWS // _BATCH
_PASSES = [500, 2000, 8000]
"""The budgets: gradients on all the data for each chain, the warm-up included."""
_MOST_IN_A_LOOP = 2000
"""A training loop spends all the chains' budget in turn, and is spared the largest."""
_LENGTH, _TRAINED_START = 16, 300
_REFERENCE_TRANSITIONS, _REFERENCE_LENGTH = 1000, 100
_KEPT, _SGD_LR = 250, 0.3


class Digits(NamedTuple):
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor


class Nearness(NamedTuple):
    agreement: float
    variation: float


Method = Callable[[Digits, int, int], Tensor]
"""From the data, a budget and a seed to the test probabilities."""


def nearness(probs: Tensor, reference: Tensor) -> Nearness:
    """The share with the same top class, and the mean total variation distance."""
    same = probs.argmax(-1) == reference.argmax(-1)
    return Nearness(
        same.double().mean().item(), (probs - reference).abs().sum(-1).mean().item() / 2
    )


def _load(device: torch.device) -> Digits:
    x, y, x_test, y_test = (
        torch.tensor(array, device=device)
        for part in ("train", "test")
        for array in datasets.mnist(part)
    )
    x, x_test = (F.avg_pool2d(images, 4).flatten(1) for images in (x[:_ROWS], x_test))
    return Digits(x - x.mean(0), y[:_ROWS], x_test - x.mean(0), y_test)


def _network() -> nn.Module:
    return nn.Sequential(nn.Linear(49, 16), nn.Tanh(), nn.Linear(16, 10))


def _draws(
    kernel: kernels.Kernel, data: Digits, transitions: int, seed: int, kept: int = _KEPT
) -> torchmc.Draws:
    """Half of the transitions are the warm-up."""
    torch.manual_seed(seed)
    model, likelihood = _network().to(data.x.device), torchmc.likelihoods.Categorical()
    posterior = torchmc.Posterior(model, data[:2], likelihood=likelihood, prior=Normal(0.0, 1.0))
    half = max(1, transitions // 2)
    thin = max(1, half // kept)
    with warnings.catch_warnings(action="ignore", category=torchmc.SamplingWarning):
        return torchmc.sample(
            posterior, kernel, warmup=half, draws=half // thin, thin=thin, progress=False
        )


def _full_batch(kind: type[kernels.HMC], data: Digits, passes: int, seed: int) -> Tensor:
    """The starts take five steps of Adam for each transition of warm-up, and 300 at most."""
    transitions = max(round(passes / (_LENGTH + 2.5)), (passes - _TRAINED_START) // _LENGTH)
    return _draws(kind(steps=_LENGTH), data, transitions, seed).predictive(data.x_test).probs


def _minibatch(kernel: kernels.Kernel, data: Digits, passes: int, seed: int) -> Tensor:
    return _draws(kernel, data, passes * _STEPS_A_PASS, seed).predictive(data.x_test).probs


def _looped(recipe: Recipe, data: Digits, passes: int, seed: int) -> Tensor:
    job = Job(_network, data.x, data.y, _BATCH, _CHAINS * passes * _STEPS_A_PASS, _CHAINS * _KEPT)
    return fit(job, recipe, seed).probs(data.x_test)


def _cyclical(data: Digits, passes: int, seed: int) -> Tensor:
    recipe = Recipe("SGHMC", _SGD_LR, 1.0, schedule="cosine", exploration=0.8)
    return _looped(recipe._replace(cycles=_trainings(passes)), data, passes, seed)


def _ensemble(data: Digits, passes: int, seed: int) -> Tensor:
    return _looped(Recipe("SGD", _SGD_LR, 1.0, chains=_trainings(passes)), data, passes, seed)


def _trainings(passes: int) -> int:
    """The members or cycles that all the chains' budget buys, at 125 passes each."""
    return max(1, _CHAINS * passes // 125)


_SAMPLED: dict[str, Method] = {
    "HMC": partial(_full_batch, kernels.HMC),
    "MAMS": partial(_full_batch, kernels.MAMS),
    "MCLMC": partial(_full_batch, kernels.MCLMC),
    "SGLD, tuned lr": partial(_minibatch, kernels.SGLD(batch_size=_BATCH)),
    "PSGLD, tuned lr": partial(_minibatch, kernels.PSGLD(batch_size=_BATCH)),
    "SGHMC, tuned lr": partial(_minibatch, kernels.SGHMC(batch_size=_BATCH)),
    "SGNHT, tuned lr": partial(_minibatch, kernels.SGNHT(batch_size=_BATCH)),
    "SGHMC, SGD's lr": partial(_minibatch, kernels.SGHMC(_SGD_LR, batch_size=_BATCH)),
}
_LOOPED: dict[str, Method] = {"Cyclical SGHMC": _cyclical, "Deep ensemble": _ensemble}


def run(quick: bool, seed: int, device: torch.device) -> dict[str, Figure]:
    data, budgets = _load(device), [20, 40] if quick else _PASSES
    transitions = 20 if quick else 2 * _REFERENCE_TRANSITIONS
    tables.heading(
        f"Two references: HMC, {_CHAINS} chains of {transitions * _REFERENCE_LENGTH} gradients",
        ["median R-hat of probabilities", "worst", "median ESS", "accuracy"],
    )
    reference, again = (_reference(data, transitions, seed + 1 + turn) for turn in range(2))
    ceiling = nearness(again, reference)

    columns = ["method", "passes a chain", "seconds", "agreement", "total variation"]
    tables.heading("Beside the first reference", columns)
    tables.row(["The second", str(transitions * _REFERENCE_LENGTH), "", *ceiling])
    curves: dict[str, list[tuple[float, ...]]] = {}
    for name, method in (_SAMPLED | _LOOPED).items():
        if not quick:
            method(data, budgets[0], seed)  # Compilation is not timed.
        for passes in (b for b in budgets if name in _SAMPLED or b <= _MOST_IN_A_LOOP):
            start = time.perf_counter()
            probs = method(data, passes, seed)
            point = time.perf_counter() - start, *nearness(probs, reference)
            curves.setdefault(name, []).append((passes, *point))
            tables.row([name, str(passes), *point])
    return {"fidelity": _figure(curves, ceiling)}


def _reference(data: Digits, transitions: int, seed: int) -> Tensor:
    draws = _draws(kernels.HMC(steps=_REFERENCE_LENGTH), data, transitions, seed, kept=transitions)
    top = draws.outputs(data.x_test[:500]).softmax(-1)[:, :, range(500), data.y_test[:500]]
    rhat, predictive = torchmc.diagnostics.rhat(top), draws.predictive(data.x_test)
    mixing = rhat.median(), rhat.max(), torchmc.diagnostics.ess(top).median()
    tables.row([*(f"{figure:.4g}" for figure in mixing), predictive.accuracy(data.y_test)])
    return predictive.probs


def _figure(curves: dict[str, list[tuple[float, ...]]], ceiling: Nearness) -> Figure:
    figure = Figure((11.5, 3.9))
    agreement, by_passes, by_time = figure.subplots(1, 3)
    styles = ["o-"] * 3 + ["s--"] * 5 + ["^:"] * 2
    for (name, points), style in zip(curves.items(), styles, strict=True):
        passes, seconds, agreements, variations = zip(*points, strict=True)
        agreement.semilogx(passes, agreements, style, markersize=4, label=name)
        by_passes.loglog(passes, variations, style, markersize=4)
        by_time.loglog(seconds, variations, style, markersize=4)
    agreement.axhline(ceiling.agreement, color="0.3", linewidth=1, label="Long HMC, again")
    agreement.set(xlabel="Passes over the data, a chain", ylabel="Agreement with long HMC")
    for axes, label in (by_passes, "Passes over the data, a chain"), (by_time, "Seconds"):
        axes.axhline(ceiling.variation, color="0.3", linewidth=1)
        axes.set(xlabel=label, ylabel="Total variation from long HMC")
    budgets = [point[0] for point in curves["HMC"]]
    for axes in agreement, by_passes:
        axes.set_xticks(budgets, [f"{passes:g}" for passes in budgets])
    for axes in by_passes, by_time:
        axes.set_yticks(ticks := [0.005, 0.01, 0.02, 0.05], map(str, ticks))
    for axes in figure.axes:
        axes.minorticks_off()
    figure.legend(loc="outside right center")
    return figure
