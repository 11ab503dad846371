import warnings

import torch
from torch import nn
from torch.distributions import Normal

import torchmc
from torchmc import diagnostics


def run(target, method=None, **options):
    return torchmc.sample(target, method, **{"seed": 0, "progress": False, **options})


def quietly(target, method=None, **options):
    """For runs that are too short to be healthy."""
    with warnings.catch_warnings(action="ignore", category=torchmc.SamplingWarning):
        return run(target, method, **{"draws": 10, "warmup": 10, **options})


def standard(dim=2, **like):
    return torchmc.Density(lambda x: -x.square().sum() / 2, torch.zeros(dim, **like))


def assert_moments(draws, mean, variance):
    """[chains, draws, ...], within 4.5 Monte Carlo errors, which must themselves be small."""
    z = (draws.double() - mean) / torch.as_tensor(variance).sqrt()
    for values, expected in [(z, 0), (z.square(), 1)]:
        error = diagnostics.mcse(values)
        assert error.max() < 0.2
        assert ((values.mean((0, 1)) - expected).abs() < 4.5 * error).all()


class Line:
    """A regression with a bias, noise of std 0.5 and a known posterior."""

    def __init__(self, rows=50, device="cpu"):
        self.x = torch.randn(rows, 2, device=device) * torch.tensor([1.0, 3.0], device=device) + 0.5
        self.y = self.x.sum(1) + 0.5 * torch.randn(rows, device=device)
        self.model, self.loss = nn.Linear(2, 1).to(device), torchmc.likelihoods.Gaussian(0.5)

    def target(self, data=None, **options):
        options = {"likelihood": self.loss, "prior": Normal(0.0, 1.0), **options}
        return torchmc.Posterior(self.model, (self.x, self.y) if data is None else data, **options)

    def closure(self, rows=slice(None)):
        loss = self.loss(self.model(self.x[rows]), self.y[rows])
        loss.backward()
        return loss

    def check(self, draws, temperature=1.0, prior_std=(1.0, 1.0, 1.0), prior_mean=0.0):
        design = nn.functional.pad(self.x, (0, 1), value=1.0).double().cpu()
        precision = torch.tensor(prior_std).double() ** -2
        covariance = (4 * design.T @ design + precision.diag()).inverse()
        mean = covariance @ (4 * design.T @ self.y.double().cpu() + precision * prior_mean)
        found = torch.cat([draws["weight"][:, :, 0], draws["bias"]], dim=-1)
        assert_moments(found, mean, temperature * covariance.diagonal())
