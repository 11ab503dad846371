"""The samplers against known distributions. Each row of a parameter is a chain of its own."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import distributions as dist
from torch import nn

import torchmc
from tests.problems import (
    Regression,
    assert_gaussian,
    build,
    coast,
    each_sampler,
    flat,
    network,
    train,
)

CHAINS = 4000


def momentum_of(cls):
    return 0.9 if issubclass(cls, torchmc.SGHMC) else 0.0


def conjugate_check(cls, temperature, device="cpu"):
    problem = Regression(rows=64, scales=[1.0, 1.2, 0.9])
    first, second = (torch.zeros(CHAINS, n, device=device, requires_grad=True) for n in (2, 1))
    # Heat is about lr·N·λ / (2·batch·(1 − momentum)·temperature): under 3%, then under 1%.
    lr = 0.015 * temperature * (1 - momentum_of(cls))
    groups = [
        {"params": [first], "prior": dist.Normal(0.5, 0.2)},
        {"params": [second], "weight_decay": 0.5, "lr": 1.5 * lr},
    ]
    sampler = cls(groups, lr=lr, num_data=64, temperature=temperature, seed=0)
    mean, variance = problem.posterior(torch.tensor([0.5, 0.5, 0]), [0.2, 0.2, 32**-0.5])

    problem.run(sampler, [first, second], sampler.warmup + round(500 / temperature), batch=32)
    assert_gaussian(torch.cat([first, second], 1), mean, temperature * variance, bias=0.03)
    for group in sampler.param_groups:
        group["lr"] /= 4
    for steps in (15, 150):
        problem.run(sampler, [first, second], steps, batch=32)
        assert_gaussian(torch.cat([first, second], 1), mean, temperature * variance, bias=0.03)


@pytest.mark.slow
@each_sampler
@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_conjugate_regression_with_two_groups_and_a_change_of_lr(cls, temperature, device):
    conjugate_check(cls, temperature, device)


def test_the_conjugate_check_catches_noise_that_is_a_tenth_too_large():
    class Loud(torchmc.SGLD):
        def _rule(self, group, lr):
            rule = super()._rule(group, lr)
            return rule._replace(noise=1.1 * rule.noise)

    with pytest.raises(AssertionError):
        conjugate_check(Loud, 1.0)


@pytest.mark.slow
@each_sampler
def test_one_recorded_chain_of_a_module_with_a_mean_loss(cls):
    problem = Regression(rows=200, scales=[1.0, 1.0])
    model = nn.Linear(2, 1, bias=False)
    lr, steps = (0.02, 20_000) if momentum_of(cls) else (0.05, 20_000)
    sampler = cls(model, lr=lr, num_data=200, prior=dist.Normal(0.0, 1.0), seed=0)
    draws = torchmc.record(model, sampler, burn_in=500, thin=5)
    for _ in range(steps):
        sampler.zero_grad()
        torchmc.likelihoods.Gaussian(1.0)(model(problem.x), problem.y).backward()
        sampler.step()
    mean, variance = problem.posterior(0.0, 1.0)
    independent = steps / 40  # No sampler's autocorrelation time is longer than 2 / (0.05 · λ).
    assert ((draws.mean("weight") - mean) / variance.sqrt()).abs().max() < 4 / independent**0.5
    ratio = draws.std("weight") ** 2 / variance
    assert (ratio - 1).abs().max() < 4 / independent**0.5 + 0.03


@pytest.mark.parametrize(
    ("cls", "options", "variance"),
    [
        (torchmc.SGLD, {}, 1 / (1 - 0.3 / 2)),
        (torchmc.SGHMC, {"momentum": 0.0}, 1.0),
        (torchmc.SGHMC, {"momentum": 0.9}, 1.0),
        (torchmc.SGNHT, {"momentum": 0.9}, 1.0),
    ],
)
def test_the_exact_discretised_variance_at_a_large_step(cls, options, variance):
    weights = torch.randn(400_000, requires_grad=True)
    coast(cls([weights], lr=0.3, num_data=1, prior=dist.Normal(0, 1), seed=0, **options), 400)
    assert_gaussian(weights, 0.0, variance)


@pytest.mark.parametrize("cls", [torchmc.SGHMC, torchmc.SGNHT])
def test_a_chain_that_starts_in_equilibrium_stays_there_whatever_lr_does(cls):
    weights = (torch.randn(200_000) * 0.5**0.5).requires_grad_()
    sampler = build(cls, [weights], num_data=10, temperature=0.5)
    for lr in (0.02, 0.02, 0.0002, 0.02):
        sampler.param_groups[0]["lr"] = lr
        coast(sampler, 6)
        assert_gaussian(weights, 0.0, 0.5)
        assert_gaussian(sampler.state[weights]["velocity"], 0.0, 0.05)


@pytest.mark.parametrize(
    ("cls", "options"), [(torchmc.SGLD, {}), (torchmc.SGHMC, {"momentum": 0.8})]
)
def test_temperature_zero_is_sgd(cls, options, device):
    ours = network().double().to(device)
    theirs = copy.deepcopy(ours)
    settings = {"lr": 0.1, "weight_decay": 0.01, **options}
    train(ours, cls(ours, num_data=64, temperature=0, **settings), 60)
    train(theirs, torch.optim.SGD(theirs.parameters(), **settings), 60)
    torch.testing.assert_close(flat(ours), flat(theirs), rtol=1e-10, atol=1e-12)


def mixture():
    components = dist.Normal(torch.zeros(2), torch.tensor([0.6, 1.5]))
    return dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.7, 0.3])), components)


@pytest.mark.parametrize(
    ("prior", "cdf"),
    [
        (dist.Laplace(1.0, 0.7), stats.laplace(1, 0.7).cdf),
        (dist.StudentT(5.0), stats.t(5).cdf),
        (mixture(), lambda x: 0.7 * stats.norm.cdf(x / 0.6) + 0.3 * stats.norm.cdf(x / 1.5)),
    ],
    ids=["laplace", "student", "mixture"],
)
def test_other_priors_are_sampled(prior, cdf, device):
    weights = torch.zeros(20_000, device=device, requires_grad=True)
    coast(build(torchmc.SGHMC, [weights], lr=0.05, num_data=10, prior=prior), 600)
    assert stats.kstest(weights.detach().cpu(), cdf).pvalue > 1e-3
    assert not weights.grad.any()


@each_sampler
@pytest.mark.parametrize("way", ["live loc", "anchored", "anchored laplace"])
def test_a_prior_around_the_pretrained_weights(cls, way):
    weights = nn.Parameter(torch.linspace(-5, 5, 20_000))
    pretrained = weights.detach().clone()
    options = {
        "live loc": {"prior": dist.Normal(weights, 1.0)},
        "anchored": {"weight_decay": 1.0, "anchored": True},
        "anchored laplace": {"prior": dist.Laplace(0.0, math.sqrt(0.5)), "anchored": True},
    }[way]
    coast(build(cls, [weights], lr=0.01 * (1 - momentum_of(cls)), num_data=1, **options), 800)
    offset = (weights - pretrained).detach()
    assert abs(offset.mean()) < 4.5 / 20_000**0.5
    # A Laplace's squares have variance 5. The step adds up to 2% at its kink.
    assert abs(offset.var() - 1) < 4.5 * (5 / 20_000) ** 0.5 + 0.02


@each_sampler
def test_the_ways_to_state_one_prior_give_one_chain(cls):
    def chain(penalty=0.0, **prior):
        model = network().double()
        sampler = build(cls, model, **prior)
        sampler.register_step_pre_hook(
            lambda *_: (penalty * sum(p.square().sum() for p in model.parameters())).backward()
        )
        train(model, sampler, 30)
        return flat(model)

    class Unfolded(dist.Normal):
        pass

    expected = chain(prior=dist.Normal(0.0, 0.25))
    torch.testing.assert_close(chain(weight_decay=16 / 64), expected)
    torch.testing.assert_close(chain(penalty=8 / 64, prior="in_loss"), expected)
    torch.testing.assert_close(chain(prior=Unfolded(0.0, 0.25)), expected)
    torch.testing.assert_close(chain(prior=dist.Normal(0.0, 0.25).expand([1])), expected)


@pytest.mark.parametrize("anchored", [False, True])
def test_a_gaussian_with_a_mean_and_scale_for_each_column(anchored):
    loc, scale = torch.tensor([1.0, -2.0]), torch.tensor([0.5, 1.0])
    weights = torch.full((CHAINS, 2), 3.0, requires_grad=True)
    prior = dist.Independent(dist.Normal(loc, scale), 1)
    coast(build(torchmc.SGHMC, [weights], 0.02, num_data=1, prior=prior, anchored=anchored), 300)
    assert_gaussian(weights, loc + 3 * anchored, scale**2)


def test_a_prior_replaced_during_the_run_takes_effect():
    weights = torch.zeros(CHAINS, requires_grad=True)
    sampler = build(torchmc.SGHMC, [weights], lr=0.02, num_data=1)
    coast(sampler, 5)
    sampler.param_groups[0]["prior"] = dist.Normal(4.0, 0.5)
    coast(sampler, 300)
    assert_gaussian(weights, 4.0, 0.25)


@each_sampler
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_loses_neither_drift_nor_noise(cls, dtype, device):
    """A step moves a weight by 0.003 or less, and near 4 bfloat16 counts in 0.03s."""
    weights = torch.full((20_000,), 4.125, dtype=dtype, device=device, requires_grad=True)
    lr = 0.01 * (1 - momentum_of(cls))
    sampler = build(cls, [weights], lr, num_data=2500, prior=dist.Normal(4.0, 0.02))
    coast(sampler, 1200)
    master = sampler.state[weights]["master"]
    assert {tensor.dtype for tensor in sampler.state[weights].values()} == {torch.float32}
    assert torch.equal(weights, master.to(dtype))
    assert_gaussian(master, 4.0, 0.02**2, bias=0.005)


def test_a_small_prior_force_is_not_rounded_away_beside_a_bfloat16_gradient():
    weights = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    sampler = torchmc.SGLD([weights], 1, num_data=10_000, prior=dist.Laplace(0, 1), temperature=0)
    weights.grad = torch.full_like(weights, 0.5)
    sampler.step()
    assert sampler.state[weights]["master"].item() == pytest.approx(0.4999, abs=1e-7)


def test_the_preconditioner_evens_out_scales_and_then_stays_fixed():
    scale = torch.tensor([0.1, 1.0]).expand(CHAINS, 2)
    weights = (torch.randn(CHAINS, 2) * scale).requires_grad_()
    sampler = build(torchmc.PSGLD, [weights], 2e-4, num_data=1, prior="in_loss", warmup=200)

    def run(steps):
        for _ in range(steps):
            sampler.zero_grad()
            F.mse_loss(weights / scale, torch.randn(CHAINS, 2), reduction="sum").div(2).backward()
            sampler.step()

    run(200)
    frozen = sampler.state[weights]["scale"].clone()
    stiff, loose = frozen.square().median(0).values
    assert loose / stiff == pytest.approx(10, rel=0.1)
    assert frozen.pow(-2).mean() == pytest.approx(1, rel=1e-3)
    run(20)
    assert torch.equal(sampler.state[weights]["scale"], frozen)


def test_the_thermostat_removes_heat_that_sghmc_keeps():
    def variance(cls):
        weights = torch.full((20_000,), 30.0, requires_grad=True)
        sampler = build(cls, [weights], lr=0.01, num_data=1)
        for _ in range(1500):
            weights.grad = 4 * torch.randn_like(weights)  # Heats by lr·16 / (2·0.1) = 0.8.
            sampler.step()
        return weights.var().item()

    with pytest.warns(torchmc.SamplingWarning):
        assert variance(torchmc.SGHMC) == pytest.approx(1.8, rel=0.045)
    assert variance(torchmc.SGNHT) == pytest.approx(1.0, rel=0.045)


@pytest.mark.slow
def test_a_thermostat_on_a_single_weight_is_unbiased():
    params = [torch.randn((), requires_grad=True) for _ in range(500)]
    sampler = build(torchmc.SGNHT, params, lr=0.05, num_data=1)
    coast(sampler, 500)
    rows = []
    for _ in range(60):
        coast(sampler, 60)
        rows.append(torch.stack(params).detach())
    assert_gaussian(torch.cat(rows), 0.0, 1.0)
