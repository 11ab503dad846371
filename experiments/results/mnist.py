"""Minibatch samplers on MNIST, beside tuned SGD and a deep ensemble at equal compute.

Each run trains on 50,000 digits. Every setting is chosen by the log-likelihood of the other 10,000,
by climbing along one ladder of values at a time. The tables are of the test digits.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import torchmc
from experiments import datasets, tables
from experiments.results.training import Fit, Job, Recipe, fit
from torchmc import diagnostics

_HELD_OUT, _SEEDS = 10_000, 4
_BLOWN_UP = 2.2
"""An NLL near that of guessing."""
_TEMPERATURES = [1.0, 0.3, 0.1, 0.01]
_LADDERS: dict[str, list[Any]] = {
    "lr": [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20],
    "prior_std": [0.1, 0.2, 0.3, 0.5, 1, 2],
    "chains": [1, 2, 4, 8],
    "cycles": [2, 4, 8, 16, 32],
}
_SCORES = ["error, %", "NLL", "calibration error, %", "Fashion AUROC"]


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))


def cnn() -> nn.Module:
    convolutions = nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 5, stride=2), nn.ReLU()
    head = nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)
    model: Any = nn.Sequential(*convolutions, *head)
    return model.to(memory_format=torch.channels_last)


class Setting(NamedTuple):
    network: Callable[[], nn.Module]
    batch: int
    epochs: int
    first_lr: float


SETTINGS = {"MLP": Setting(mlp, 200, 40, 0.5), "CNN": Setting(cnn, 100, 12, 0.1)}


class Study:
    """Runs each recipe once for each seed, on one network."""

    def __init__(self, setting: Setting, quick: bool, seed: int, device: torch.device) -> None:
        (x, y), (x_test, y_test) = datasets.mnist("train"), datasets.mnist("test")
        self._part, rows = (100, 500) if quick else (_HELD_OUT, len(x) - _HELD_OUT)
        mean = torch.tensor(x[:rows].mean(0))

        def centred(images: Any) -> Tensor:
            return (torch.tensor(images) - mean).unsqueeze(1).to(device)

        tested = x_test[: self._part], datasets.fashion_mnist()[: self._part]
        self._held_out = centred(x[-self._part :]), torch.tensor(y[-self._part :])
        self._test = torch.cat([*map(centred, tested)]), torch.tensor(y_test[: self._part])
        steps = 40 if quick else setting.epochs * rows // setting.batch
        labels = torch.tensor(y[:rows], device=device)
        self._job = Job(setting.network, centred(x[:rows]), labels, setting.batch, steps)
        self._seed = seed
        self._fit, self.probs = cache(self._new_fit), cache(self._test_probs)
        self.validation_loss = cache(self._validation_loss)

    def _new_fit(self, recipe: Recipe, turn: int) -> Fit:
        try:
            return fit(self._job, recipe, self._seed + turn)
        except torchmc.SamplingError:
            return Fit(lambda x: torch.full((len(x), 10), math.nan).double(), warned=True)

    def _predicted(self, recipe: Recipe, turn: int, x: Tensor) -> Tensor:
        """A run that blew up predicts every class alike."""
        return self._fit(recipe, turn).probs(x).cpu().nan_to_num(0.1)

    def _test_probs(self, recipe: Recipe, turn: int) -> Tensor:
        """Of the test digits, and then of as many foreign images."""
        return self._predicted(recipe, turn, self._test[0])

    def _validation_loss(self, recipe: Recipe) -> float:
        """Every choice goes by this."""
        x, y = self._held_out
        return F.nll_loss(self._predicted(recipe, 0, x).log(), y).item()

    def climbed(self, recipe: Recipe, *fields: str) -> Recipe:
        for field in fields:
            ladder = _LADDERS[field]
            if field == "chains" and recipe.method == "SGD":
                ladder = ladder[1:]  # One member is no ensemble.
            at = ladder.index(getattr(recipe, field))
            for values in ladder[:at][::-1], ladder[at + 1 :]:
                for value in values:
                    other = recipe._replace(**{field: value})
                    if self.validation_loss(other) > self.validation_loss(recipe):
                        break
                    recipe = other
                if getattr(recipe, field) != ladder[at]:
                    break
        return recipe

    def at(self, recipe: Recipe, temperature: float) -> Recipe:
        """With a lower `lr`, if the run would else learn nothing."""
        ladder = _LADDERS["lr"]
        for lr in ladder[ladder.index(recipe.lr) :: -1]:
            recipe = recipe._replace(lr=lr, temperature=temperature)
            if self.validation_loss(recipe) < _BLOWN_UP:
                break
        return recipe

    def scores(self, probs: Tensor) -> list[float]:
        """Those of `_SCORES`. The entropy of a prediction tells a foreign image from a digit."""
        test, y = probs[: self._part], self._test[1]
        entropy = torch.special.entr(probs).sum(-1)
        return [
            100 * (1 - diagnostics.accuracy(test, y).item()),
            F.nll_loss(test.log(), y).item(),
            100 * diagnostics.calibration_error(test, y).item(),
            roc_auc_score(torch.arange(2 * self._part) >= self._part, entropy),
        ]

    def show(self, name: str, recipe: Recipe) -> None:
        figures = self.validation_loss(recipe), *self.scores(self.probs(recipe, 0))
        tables.row([name, str(recipe), *figures, "yes" if self._fit(recipe, 0).warned else ""])


def _tuned(study: Study, first_lr: float) -> dict[str, Recipe]:
    """At temperature 1. A search starts from what was best for the nearest method before it."""
    best: dict[str, Recipe] = {}

    def tune(name: str, start: Recipe, *fields: str) -> Recipe:
        best[name] = study.climbed(start, *fields)
        study.show(name, best[name])
        return best[name]

    sgd = tune("SGD", Recipe("SGD", first_lr, 0.3), "lr", "prior_std")
    tune("Deep ensemble", sgd._replace(chains=2), "chains", "lr", "prior_std")
    sghmc = tune("SGHMC", sgd._replace(method="SGHMC"), "lr", "prior_std", "chains")
    plain = sghmc._replace(method="SGLD", lr=round(10 * (sghmc.lr or 0), 1), chains=1)
    tune("SGLD, decaying", plain._replace(schedule="decay"), "lr")
    tune("PSGLD", plain._replace(method="PSGLD"), "lr")
    cyclical = sgd._replace(method="SGHMC", schedule="cosine", cycles=4, exploration=0.8)
    tune("Cyclical SGHMC", cyclical, "lr", "cycles", "prior_std", "chains")
    return best


def _swept(study: Study, samplers: dict[str, Recipe]) -> dict[str, list[Recipe]]:
    sweeps = {
        name: [study.at(recipe, temperature) for temperature in _TEMPERATURES]
        for name, recipe in samplers.items()
    }
    for name, (_, *colder) in sweeps.items():
        for recipe in colder:
            study.show(name, recipe)
    return sweeps


def _repeated(study: Study, finalists: dict[str, Recipe]) -> None:
    for name, recipe in finalists.items():
        runs = torch.stack([study.probs(recipe, turn) for turn in range(_SEEDS)])
        scores = torch.tensor([study.scores(probs) for probs in runs])
        errors = scores.std(0) / math.sqrt(_SEEDS)
        cells = [
            f"{mean:.3g} ± {error:.1g}" for mean, error in zip(scores.mean(0), errors, strict=True)
        ]
        tables.row([name, str(recipe), *cells])
        tables.row([f"All {_SEEDS} runs together", "", *study.scores(runs.mean(0))])


def _report(network: str, quick: bool, seed: int, device: torch.device) -> dict[str, list[float]]:
    """Print one network's tables, and return each method's test NLL by temperature."""
    setting = SETTINGS[network]
    study = Study(setting, quick, seed, device)
    tables.heading(
        f"{network}, {setting.epochs} epochs in all",
        ["method", "settings", "validation NLL", *_SCORES, "warns"],
    )
    samplers = _tuned(study, setting.first_lr)
    baselines = {name: samplers.pop(name) for name in ("SGD", "Deep ensemble")}
    if not quick:
        study.show("SGHMC", samplers["SGHMC"]._replace(lr=None, chains=1))
    sweeps = _swept(study, samplers)

    tried = [(name, recipe) for name, recipes in sweeps.items() for recipe in recipes]
    name, winner = min(tried, key=lambda pair: study.validation_loss(pair[1]))
    winner = study.climbed(winner, "prior_std", "chains")
    tables.heading(f"{network}, over {_SEEDS} seeds", ["method", "settings", *_SCORES])
    _repeated(study, baselines | {name: winner})
    curves = sweeps | {name: [recipe] for name, recipe in baselines.items()}
    return {name: [study.scores(study.probs(r, 0))[1] for r in rs] for name, rs in curves.items()}


def _figure(losses: dict[str, dict[str, list[float]]]) -> Figure:
    figure = Figure((10, 3.8))
    for axes, (network, curves) in zip(figure.subplots(1, 2), losses.items(), strict=True):
        for name, curve in curves.items():
            if len(curve) > 1:
                axes.semilogx(_TEMPERATURES, curve, "o-", label=name)
            else:
                axes.axhline(curve[0], color="0.3", ls="-" if name == "SGD" else ":", label=name)
        axes.set(title=network, xlabel="Temperature", ylabel="Test NLL")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure


def run(quick: bool, seed: int, device: torch.device) -> dict[str, Figure]:
    return {"mnist": _figure({name: _report(name, quick, seed, device) for name in SETTINGS})}
