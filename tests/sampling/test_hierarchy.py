import copy
import io

import pytest
import torch
from torch import nn
from torch.distributions import Gamma, Normal

import torchmc
from tests.sampling.common import assert_moments, quietly, run
from torchmc import HierarchicalNormal, kernels

PRIOR = HierarchicalNormal(Gamma(3.0, 2.0))
LOSS = torchmc.likelihoods.Gaussian(1.0)


class TwoLayers(nn.Module):
    """Linear in two tensors, of which the data wants one large and one small."""

    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(5))

    def forward(self, x):
        return x @ torch.cat([self.large, self.small])


class Case:
    """Each weight is seen once, so that the posterior is a sum over a grid of each precision."""

    def __init__(self, device="cpu"):
        self.model, self.x = TwoLayers().to(device), torch.eye(8, device=device)
        self.y = torch.tensor([3.0, -4, 2, 0.3, -0.2, 0, 0.5, -0.4], device=device)

    def target(self, prior=PRIOR):
        return torchmc.Posterior(self.model, (self.x, self.y), likelihood=LOSS, prior=prior)

    def closure(self):
        self.model.zero_grad()
        loss = LOSS(self.model(self.x), self.y)
        loss.backward()
        return loss

    def check(self, draws, temperature=1.0, anchor=0.0):
        log = torch.linspace(-8, 5, 4000, dtype=torch.float64)[:, None]
        tau = log.exp()
        for name, y in zip(["large", "small"], self.y.cpu().split([3, 5]), strict=True):
            y = y - anchor
            energy = 2 * tau - 3 * log + (y**2 * tau / (1 + tau) - log).sum(1, True) / 2
            mass = (-energy / temperature - len(y) / 2 * tau.log1p()).softmax(0)
            mean = (mass * log).sum()
            assert_moments(draws[f"{name}_precision"].log(), mean, (mass * (log - mean) ** 2).sum())
            mean = (mass * y / (1 + tau)).sum(0)
            variance = (mass * (temperature / (1 + tau) + (y / (1 + tau) - mean) ** 2)).sum(0)
            assert_moments(draws[name], mean + anchor, variance)


WEIGHTS = "large", "small"
METHODS = {
    "default": None,
    "joint": "nuts",
    "hmc": kernels.Cycle(kernels.HMC(steps=3).on(*WEIGHTS), kernels.Gibbs()),
    "sghmc": kernels.Cycle(
        kernels.SGHMC(0.1, batch_size=8, momentum=0.7).on(*WEIGHTS, repeat=10), kernels.Gibbs()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_sample(name, device):
    case = Case(device)
    draws = run(case.target(), METHODS[name], chains=8, warmup=200, draws=500)
    case.check(draws)
    assert draws.predict(case.x).mean.shape == (8,)


def test_minibatch_kernels_in_a_cycle_never_see_all_the_data(monkeypatch):
    case, evaluate, calls = Case(), torchmc.targets.target.Target.evaluate, []
    monkeypatch.setattr(
        torchmc.targets.target.Target, "evaluate", lambda *a: calls.append(1) or evaluate(*a)
    )
    first, second = (kernels.SGLD(0.01, batch_size=4, recenter=50).on(name) for name in WEIGHTS)
    quietly(case.target(), kernels.Cycle(first, second, kernels.Gibbs()), draws=50)
    assert len(calls) < 15  # For the starts and the centers.


@pytest.mark.slow
def test_a_minibatch_kernel_goes_on_from_where_another_left_it():
    case, slow = Case(), kernels.SGLD(1e-6, batch_size=8)
    method = kernels.Cycle(kernels.NUTS(), slow)
    case.check(run(case.target(), method, chains=8, warmup=150, draws=600))


def test_it_mixes_with_other_priors_and_a_sampled_noise():
    case = Case()
    prior, noise = {"large": PRIOR, "small": Normal(0.0, 1.0)}, torchmc.likelihoods.Gaussian()
    posterior = torchmc.Posterior(case.model, (case.x, case.y), likelihood=noise, prior=prior)
    draws = quietly(posterior)
    assert draws.names == ["large", "small", "large_precision", "noise_std"]
    assert draws.predictive(case.x).std.isfinite().all()
    with pytest.raises(ValueError, match="whole"):
        quietly(posterior, store="large")


def loop(case, sampler, steps, thin):
    draws = torchmc.record(case.model, sampler, burn_in=10 * thin, thin=thin)
    for _ in range(steps):
        sampler.step(case.closure)
    return draws


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"temperature": 0.5, "anchored": True}], ids=str)
@pytest.mark.parametrize("cls", [torchmc.SGHMC, torchmc.HMC])
def test_the_users_own_loop(cls, options, device):
    case, exact = Case(device), cls is torchmc.HMC
    own = {"lr": 0.6, "steps": 2} if exact else {"lr": 0.1, "momentum": 0.7}
    sampler = cls(case.model, num_data=8, prior=PRIOR, seed=0, **own, **options)
    draws = loop(case, sampler, *((1200, 1) if exact else (20_000, 10)))
    case.check(draws, options.get("temperature", 1.0), float(bool(options)))
    assert draws["large_precision"][0, -1] == sampler.precisions[case.model.large].cpu()
    assert draws.predict(case.x).mean.shape == (8,)


def test_groups_get_independent_draws():
    params = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
    sampler = torchmc.SGLD([{"params": p} for p in params], 0.0, num_data=1, prior=PRIOR)
    for _ in range(10):
        sampler.step(lambda: sum(p.sum() for p in params).backward())
    first, second = sampler.precisions.values()
    assert len({first.item(), second.item(), 4 / 2}) == 3


def test_at_temperature_zero_it_finds_the_mode_with_the_precisions_summed_out():
    case = Case()
    sampler = torchmc.SGLD(case.model, 1.0, num_data=8, prior=PRIOR, temperature=0)
    loop(case, sampler, 400, 1)
    w = case.model.large.detach()
    torch.testing.assert_close(case.y[:3] - w, 4.5 * w / (2 + w @ w / 2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("cls", [torchmc.SGHMC, torchmc.MALA])
def test_a_resumed_run_is_exact(cls):
    def build(case):
        return cls(case.model, 0.05, num_data=8, prior=PRIOR, seed=1)

    first, file = Case(), io.BytesIO()
    loop(first, sampler := build(first), 25, 1)
    torch.save(sampler.state_dict(), file)
    second = copy.deepcopy(first)
    resumed = build(second)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    expected, found = loop(first, sampler, 20, 1), loop(second, resumed, 20, 1)
    assert all(found[name].equal(expected[name]) for name in expected.names)


@pytest.mark.parametrize("precision", [Normal(1.0, 1.0), Gamma(torch.ones(2), 1.0), 1.0])
def test_the_hyperprior_must_be_one_gamma(precision):
    with pytest.raises(TypeError, match="one Gamma"):
        HierarchicalNormal(precision)
