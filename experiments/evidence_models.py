"""Models whose evidence is known. The first two are the benchmarks of Friel and Wyse (2012)."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Gamma, LowRankMultivariateNormal, Normal, constraints

import torchmc
from experiments.datasets import locate
from torchmc.likelihoods import Bernoulli, Gaussian

PIMA_PRIOR_STD = 10.0


class Known(NamedTuple):
    target: Any
    log_evidence: float


def pima_table(model: int) -> tuple[Tensor, Tensor, float]:
    """The covariates, the outcomes and the log evidence."""
    record = _read(f"pima_model{model}")
    data, names = record["data"], ["NP", "PGC", "BMI", "DP", "AGE"][: 3 + model]
    x, y = torch.tensor([data[name] for name in names]).T, torch.tensor(data["y"]).float()
    return x, y, record["log_evidence"]["value"]


def pima(model: int) -> Known:
    x, y, exact = pima_table(model)
    prior = Normal(0.0, PIMA_PRIOR_STD)
    layer = nn.Linear(x.shape[1], 1)
    return Known(torchmc.Posterior(layer, (x, y), likelihood=Bernoulli(), prior=prior), exact)


def radiata_pine(model: int) -> Known:
    """Its priors depend on each other, so it is a `Density`."""
    record = _read(f"radiata_pine_model{model}")
    x, y = (torch.tensor(record["data"][name]) for name in ("xz"[model - 1], "y"))

    def log_prob(v: dict[str, Tensor]) -> Tensor:
        std = v["tau"].rsqrt()
        return (
            Gamma(3.0, 180_000.0).log_prob(v["tau"])
            + Normal(3000.0, std / 0.06**0.5).log_prob(v["alpha"])
            + Normal(185.0, std / 6**0.5).log_prob(v["beta"])
            + Normal(v["alpha"] + v["beta"] * (x - x.mean()), std).log_prob(y).sum()
        )

    init = {"alpha": 3000.0, "beta": 185.0, "tau": 1e-5}
    density = torchmc.Density(log_prob, init, constraints={"tau": constraints.positive})
    return Known(density, record["log_evidence"]["value"])


def regression(dim: int, rows: int, std: float = 0.5) -> Known:
    """With correlated inputs, and a standard normal prior."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, dim, generator=generator) + torch.randn(rows, 1, generator=generator)
    y = x @ torch.randn(dim, generator=generator) + std * torch.randn(rows, generator=generator)
    layer, prior = nn.Linear(dim, 1, bias=False), Normal(0.0, 1.0)
    posterior = torchmc.Posterior(layer, (x, y), likelihood=Gaussian(std), prior=prior)
    return Known(posterior, _linear_evidence(x, y, std).item())


def two_unit_network(rows: int = 20, std: float = 0.2) -> Known:
    """1-2-1 with tanh, whose eight modes lie apart. The last layer is integrated out exactly."""
    generator = torch.Generator().manual_seed(0)
    x = torch.linspace(-2, 2, rows).unsqueeze(-1)
    y = (1.5 * (2 * x + 2).tanh() - 1.5 * (2 * x - 1).tanh()).squeeze(-1)
    y += std * torch.randn(rows, generator=generator)
    network = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1))
    posterior = torchmc.Posterior(network, (x, y), likelihood=Gaussian(std), prior=Normal(0.0, 1.0))
    return Known(posterior, _by_quadrature(x, y, std))


def mnist_rbm(persistent: bool = True) -> Known:
    """784 × 20, on thresholded digits."""
    digits = np.load(locate("mnist.npz"))["x_train"] > 127
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        rbm = torchmc.RBM(784, 20).fit(digits, persistent=persistent, seed=0, progress=False)
    return Known(rbm, rbm.log_partition().item())


def lattice(side: int, temperature: float, **options: Any) -> Known:
    """By enumeration."""
    ising = torchmc.Ising(side, temperature, **options)
    states = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * side**2).view(-1, side, side)
    free = (states != -torch.as_tensor(options.get("clamp", 0))).flatten(1).all(1)
    return Known(ising, (-ising.energy(states[free]) / temperature).logsumexp(0).item())


def _by_quadrature(x: Tensor, y: Tensor, std: float, spacing: float = 0.2) -> float:
    """Over a grid of each unit's weight and bias. Changing both their signs changes nothing."""
    line = torch.arange(spacing / 2, 5, spacing, dtype=torch.float64)
    grid = torch.cartesian_prod(line, torch.cat([-line, line]))
    masses = Normal(0.0, 1.0).log_prob(grid).sum(-1) + math.log(2 * spacing**2)
    units = (grid[:, :1] * x.T + grid[:, 1:]).tanh()
    totals = []
    for unit in units:
        features = torch.stack([units, unit.expand_as(units), torch.ones_like(units)], dim=-1)
        totals.append((_linear_evidence(features, y, std) + masses).logsumexp(0))
    return (torch.stack(totals) + masses).logsumexp(0).item()


def _linear_evidence(features: Tensor, y: Tensor, std: float) -> Tensor:
    """Under a standard normal prior on the coefficients."""
    y = y.double()
    marginal = LowRankMultivariateNormal(0 * y, features.double(), torch.full_like(y, std**2))
    return marginal.log_prob(y)


def _read(name: str) -> Any:
    return json.loads(locate(f"evidence/{name}.json").read_text("utf-8"))
