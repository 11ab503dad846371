"""The test of every exact kernel: chains that start at exact draws must move, and stay exact."""

import torch
from torch import nn
from torch.distributions import Normal

import torchmc
from torchmc.dynamics.metrics import Dense, Diagonal, LowRank
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.kernel import Tuning
from torchmc.targets.target import Target

CHAINS = 6000


class Banana:
    """A curved, skewed target in three dimensions, made from independent normals."""

    def __init__(self, device):
        self.problem = torchmc.Density(self._log_prob, torch.zeros(3, device=device))

    def _log_prob(self, x):
        return -self.normals(x).square().sum() / 2 + x[2].div(2).cosh().log()

    def normals(self, x):
        first, second, third = x.unbind(-1)
        return torch.stack([first, 1.5 * (second - 0.4 * first**2), 2 * (third / 2).sinh()], -1)

    def exact(self, z):
        first, second, third = z.unbind(-1)
        return torch.stack([first, second / 1.5 + 0.4 * first**2, 2 * (third / 2).asinh()], -1)


class Regression:
    """A conjugate posterior, for kernels that take the data in parts."""

    def __init__(self, device):
        x, y = 0.3 * torch.randn(11, 3, device=device), torch.randn(11, device=device)
        model, likelihood = nn.Linear(3, 1, bias=False), torchmc.likelihoods.Gaussian(1.0)
        self.problem = torchmc.Posterior(
            model.to(device), (x, y), likelihood=likelihood, prior=Normal(0.0, 1.0)
        )
        precision = x.T @ x + torch.eye(3, device=device)
        self._mean, self._root = precision.inverse() @ x.T @ y, torch.linalg.cholesky(precision)

    def normals(self, x):
        return (x - self._mean) @ self._root

    def exact(self, z):
        return self._mean + z @ self._root.inverse()


def metric(form, device):
    scale = torch.tensor([1.0, 0.7, 1.2], device=device).expand(CHAINS, 3)
    direction = torch.tensor([[0.6], [0.8], [0.0]], device=device).expand(CHAINS, 3, 1)
    if form == "dense":
        return Dense(scale, torch.eye(3, device=device) - 0.4 * direction @ direction.mT)
    return LowRank(scale, direction, 0.3 * direction.mT) if form == "low rank" else Diagonal(scale)


def check(kernel, step, case=Banana, form="diagonal", device="cpu", noise=Randomness, steps=12):
    """Each statistic must be within 4.5 standard errors, at several moments of the run."""
    case = case(device)
    target, start = Target(case.problem, CHAINS), torch.randn(CHAINS, 3, device=device)
    state, randomness = kernel.init(target, case.exact(start)), noise(0, start.device)
    tuning = Tuning(torch.full_like(start[:, :1], step), metric(form, device), 3)
    for number in range(steps):
        randomness.begin(number)
        state, _ = kernel.step(target, state, tuning, randomness)
        z = case.normals(state.position).double()
        if number in (0, 3, steps - 1):
            for scores in statistics(z):
                assert scores.mean(0).abs().max() < 4.5 / CHAINS**0.5, "not invariant"
    assert (z - start).square().mean(0).min() > 0.5, "did not move"
    torch.testing.assert_close(
        state.log_density, target.evaluate(state.position).log_density, atol=1e-4, rtol=1e-4
    )


def statistics(z):
    """Each has mean 0 and variance 1 under independent standard normals."""
    squares, tail = (z**2 - 1) / 2**0.5, 0.0455
    yield from (z, squares, z * z.roll(1, -1), squares * z.roll(1, -1))
    yield squares.sum(-1) / z.shape[-1] ** 0.5
    yield ((z.abs() > 2).double() - tail) / (tail * (1 - tail)) ** 0.5
