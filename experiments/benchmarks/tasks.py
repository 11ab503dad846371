"""A dense network on a table, stated once for numpy and JAX, and without torch."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from experiments.datasets import locate

LOG_NOISE_STD = 2.0
UCI_SETS = ["yacht", "concrete", "energy", "power-plant"]


@dataclass(frozen=True)
class Task:
    """The weights are N(0, 1), and a regression's log noise is N(0, 2²). All is in float32.

    A position holds each layer's weight and bias in torch's order, then any log noise.
    `y_scale` is what a regression's targets were divided by, and None for two classes.
    """

    x: Any
    y: Any
    x_test: Any
    y_test: Any
    y_scale: float | None
    hidden: tuple[int, ...]
    activation: str

    @property
    def regression(self) -> bool:
        return self.y_scale is not None

    @property
    def layers(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise([self.x.shape[1], *self.hidden, 1]))

    def starts(self, chains: int) -> Any:
        """As torch initialises its layers."""
        bounds = [np.full((a + 1) * b, a**-0.5) for a, b in self.layers]
        bound = np.concatenate([*bounds, np.zeros(int(self.regression))])
        return np.random.default_rng(0).uniform(-bound, bound, (chains, len(bound))).astype("f4")

    def output(self, position: Any, x: Any, xp: Any = np) -> Any:
        """Rows go last, along the vector lanes, which is XLA's quicker layout."""
        x, used = x.T, 0
        for index, (a, b) in enumerate(self.layers):
            if index:
                x = xp.tanh(x) if self.activation == "Tanh" else xp.where(x > 0, x, 0)
            weight, bias = position[used : used + a * b], position[used + a * b :][:b]
            x, used = weight.reshape(b, a) @ x + bias[:, None], used + (a + 1) * b
        return x[0]

    def log_likelihoods(self, position: Any, x: Any, y: Any, xp: Any = np) -> Any:
        output = self.output(position, x, xp)
        if not self.regression:
            return y * output - xp.logaddexp(0, output)
        residual = (output - y) * xp.exp(-position[-1])
        return -(residual**2 + math.log(math.tau)) / 2 - position[-1]

    def log_density(self, position: Any, xp: Any = np) -> Any:
        scales = np.ones(len(position), "f4")
        scales[-1] = LOG_NOISE_STD if self.regression else 1
        fit = self.log_likelihoods(position, self.x, self.y, xp).sum()
        return fit - ((position / scales) ** 2).sum() / 2

    def test_outputs(self, draws: Any) -> Any:
        """[chains, draws, rows], from positions [chains, draws, dim]."""
        return np.array([[self.output(draw, self.x_test) for draw in chain] for chain in draws])

    def test_log_likelihood(self, draws: Any) -> float:
        """Of the posterior predictive, in nats a row and the targets' own units."""
        pooled = itertools.chain.from_iterable(draws)
        terms = np.array([self.log_likelihoods(draw, self.x_test, self.y_test) for draw in pooled])
        total = np.logaddexp.reduce(terms.astype(float)).mean()
        return float(total - math.log(len(terms) * (self.y_scale or 1)))


def standardised(
    x: Any, y: Any, train: Any, test: Any, hidden: tuple[int, ...], activation: str
) -> Task:
    """Targets that are all 0 or 1 are classes."""
    x = ((x - x[train].mean(0)) / x[train].std(0)).astype("f4")
    scale = None if np.isin(y, (0, 1)).all() else float(y[train].std())
    y = (y if scale is None else (y - y[train].mean()) / scale).astype("f4").ravel()
    return Task(x[train], y[train], x[test], y[test], scale, hidden, activation)


def uci_task(name: str, split: int, validation: bool = False) -> Task:
    """One of the standard splits, for 50 ReLU units.

    For `validation`, a fifth of its training rows stand in for the test rows.
    """
    with np.load(locate(f"uci/{name}.npz")) as arrays:
        train, test = arrays["train_index"][split], arrays["test_index"][split]
        if validation:
            test, train = np.split(train, [len(train) // 5])
        return standardised(arrays["x"], arrays["y"], train, test, (50,), "ReLU")
