"""Small problems and loops that many tests share."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

import torchmc

SAMPLERS = [torchmc.SGLD, torchmc.PSGLD, torchmc.SGHMC, torchmc.SGNHT]
each_sampler = pytest.mark.parametrize("cls", SAMPLERS)


def build(cls, params, lr=1e-3, **options):
    """A sampler with settings for tests of mechanics, and a short warm-up."""
    defaults = {"num_data": 64, "seed": 0}
    if "weight_decay" not in options:
        defaults["prior"] = Normal(0.0, 1.0)
    if cls is torchmc.PSGLD:
        defaults["warmup"] = 10
    return cls(params, lr=lr, **(defaults | options))


def network(seed=0, batch_norm=False):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(6)] if batch_norm else []
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


_generator = torch.Generator().manual_seed(1)
X = torch.randn(64, 4, generator=_generator)
Y = torch.randint(3, (64,), generator=_generator)


def backward(model, optimizer):
    like = next(model.parameters())
    optimizer.zero_grad()
    loss = F.cross_entropy(model(X.to(like.device, like.dtype)), Y.to(like.device))
    loss.backward()
    return loss


def train(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        backward(model, optimizer)
        optimizer.step()
        if scheduler:
            scheduler.step()


def flat(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def coast(sampler, steps):
    """Steps on a loss of zero, so that only the prior acts."""
    for group in sampler.param_groups:
        for param in group["params"]:
            param.grad = torch.zeros_like(param)
    for _ in range(steps):
        sampler.step()


def assert_identical(actual, expected):
    """Bit for bit, through nested containers."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        assert actual == expected


def assert_gaussian(values, mean, variance, bias=0.0):
    """Rows are independent draws. Bounds are 4.5 standard errors, plus a known relative bias."""
    values, count = values.detach().double().cpu(), len(values)
    scores = (values - mean) / torch.as_tensor(variance).sqrt()
    assert scores.mean(0).abs().max() < 4.5 / count**0.5
    assert (scores.square().mean(0) - 1).abs().max() < 4.5 * (2 / count) ** 0.5 + bias


class Regression:
    """y = x·w + unit noise. With a Gaussian prior the posterior is known."""

    def __init__(self, rows, scales, truth=1.0):
        self.generator = torch.Generator().manual_seed(2)
        scales = torch.tensor(scales)
        self.x = torch.randn(rows, len(scales), generator=self.generator) * scales
        self.y = truth * self.x.sum(1) + torch.randn(rows, generator=self.generator)

    def posterior(self, prior_mean, prior_std):
        x, y = self.x.double(), self.y.double()
        precision = torch.as_tensor(prior_std).double().expand(x.shape[1]) ** -2
        covariance = (x.T @ x + precision.diag()).inverse()
        return covariance @ (x.T @ y + precision * prior_mean), covariance.diagonal()

    def loss(self, weights, batch):
        """Each row of `weights` is a chain of its own, on a minibatch of its own."""
        rows = torch.randint(len(self.x), (len(weights), batch), generator=self.generator)
        x, y = self.x[rows].to(weights.device), self.y[rows].to(weights.device)
        return ((x * weights[:, None]).sum(-1) - y).square().mean(1).sum() / 2

    def run(self, sampler, params, steps, batch):
        for _ in range(steps):
            sampler.zero_grad()
            self.loss(torch.cat(params, dim=1), batch).backward()
            sampler.step()
