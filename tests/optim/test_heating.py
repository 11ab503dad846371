import re
import warnings

import pytest
import torch
from torch.distributions import Normal

import torchmc
from tests.optim.test_posterior import momentum_of
from tests.problems import Regression, build, coast, each_sampler


def run(cls, lr, steps, chains=1, rows=2000, truth=1.0, **options):
    problem = Regression(rows, scales=[1.0] * 5, truth=truth)
    weights = torch.zeros(chains, 5, requires_grad=True)
    sampler = cls([("w", weights)], lr, num_data=rows, prior=Normal(0.0, 10.0), seed=0, **options)
    problem.run(sampler, [weights], steps, batch=20)
    return sampler, (
        weights.detach().var(0, correction=0) / problem.posterior(0, 10)[1]
    ).mean().item()


@pytest.mark.parametrize("cls", [torchmc.SGLD, torchmc.PSGLD, torchmc.SGHMC])
@pytest.mark.parametrize("temperature", [1.0, 0.2])
def test_the_measured_heat_is_the_real_one(cls, temperature):
    with pytest.warns(torchmc.SamplingWarning):
        sampler, ratio = run(cls, 0.03 * (1 - momentum_of(cls)), 900, 1000, temperature=temperature)
    assert ratio / temperature > 2
    assert sampler.heating == pytest.approx(ratio / temperature, rel=4.5 * (2 / 5000) ** 0.5)


@each_sampler
def test_a_hot_chain_warns_soon_and_once_with_an_lr_that_would_do(cls):
    with pytest.warns(torchmc.SamplingWarning, match="heats parameter 'w'") as caught:
        run(cls, 0.3 * (1 - momentum_of(cls)), 400)
    assert len(caught) == 1
    assert caught[0].filename.endswith("problems.py")
    better = float(re.search(r"lr=(\S+)", str(caught[0].message))[1])
    sampler, _ = run(cls, better, 8000)
    assert 1.02 < sampler.heating < 1.25


@each_sampler
@pytest.mark.parametrize("truth", [2.0, 30.0])
def test_a_long_burn_in_is_not_taken_for_heat(cls, truth):
    sampler, _ = run(cls, 5e-4 * (1 - momentum_of(cls)), 2500, truth=truth)
    assert sampler.heating > 1.25


@each_sampler
def test_many_single_weights_raise_no_false_alarm(cls):
    params = [torch.randn((), requires_grad=True) for _ in range(300)]
    sampler = build(cls, params, lr=0.02, num_data=1)
    coast(sampler, 3000)
    assert sampler.heating < 2


def noisy_steps(sampler, steps, noise, scheduler=None):
    for step in range(steps):
        for param, size in zip(sampler.param_groups[0]["params"], noise(step), strict=True):
            param.grad = size * torch.randn_like(param)
        sampler.step()
        if scheduler:
            scheduler.step()


def test_a_small_hot_tensor_is_not_hidden_by_a_large_cool_one():
    params = {"large": torch.randn(100_000), "small": torch.randn(10)}
    sampler = build(torchmc.SGLD, [(k, v.requires_grad_()) for k, v in params.items()], num_data=1)
    with pytest.warns(torchmc.SamplingWarning, match="'small' to [23]"):
        noisy_steps(sampler, 200, lambda _: (0, 63))


def test_heat_that_comes_late_is_noticed_soon():
    sampler = build(torchmc.SGLD, [torch.randn(100, requires_grad=True)], num_data=1)
    noisy_steps(sampler, 3300, lambda _: [10])
    sampler.param_groups[0]["lr"] = 0.1
    with pytest.warns(torchmc.SamplingWarning):
        noisy_steps(sampler, 200, lambda _: [10])


@pytest.mark.parametrize("recorded", [False, True])
def test_falling_heat_is_excused_only_until_draws_are_kept(recorded):
    model = torch.nn.Linear(100, 1, bias=False)
    sampler = build(torchmc.SGLD, model, num_data=1)
    if recorded:
        torchmc.record(model, sampler, burn_in=200, thin=10)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        noisy_steps(sampler, 500, lambda step: [1000 * 0.995**step])
    assert len(caught) == recorded


def test_only_the_sampling_phase_of_a_cycle_is_measured():
    sampler = build(torchmc.SGLD, [torch.randn(100, requires_grad=True)], lr=0.1, num_data=1)
    scheduler = torchmc.CyclicalCosineLR(sampler, 100)
    noisy_steps(sampler, 80, lambda _: [5], scheduler)
    assert sampler.heating is None
    noisy_steps(sampler, 920, lambda _: [5], scheduler)
    assert 1.02 < sampler.heating < 1.08
    with pytest.warns(torchmc.SamplingWarning):
        noisy_steps(sampler, 1000, lambda _: [50], scheduler)


def test_a_chain_that_diverges_with_finite_gradients_warns():
    sampler = build(torchmc.SGLD, [torch.ones(3, requires_grad=True)], lr=2.5, num_data=1)
    with pytest.warns(torchmc.SamplingWarning):
        coast(sampler, 150)


def shared_noise(cls, excess, size, evenly=0.05):
    """Noise that heats one direction by `excess`, on top of some that heats all."""
    model = torch.nn.Linear(size, 1, bias=False)
    sampler = build(cls, model, lr=0.01, num_data=1)
    torchmc.record(model, sampler, burn_in=20, thin=100, keep=2)
    direction = torch.nn.functional.normalize(torch.rand(1, size))
    unit = (2 * (1 - momentum_of(cls)) / 0.01) ** 0.5
    for _ in range(1000):
        noise = excess**0.5 * torch.randn(()) * direction + evenly**0.5 * torch.randn(1, size)
        model.weight.grad = unit * noise
        sampler.step()


@pytest.mark.parametrize("cls", [torchmc.SGLD, torchmc.SGHMC, torchmc.SGNHT])
@pytest.mark.parametrize("size", [200, 5000])
def test_one_hot_direction_is_not_hidden_by_many_cool_ones(cls, size):
    with pytest.warns(torchmc.SamplingWarning, match="one direction") as caught:
        shared_noise(cls, 10, size)
    assert len(caught) == 1
    assert 5 < float(re.search(r"to (\S+) times", str(caught[0].message))[1]) < 20
    shared_noise(cls, 0.5, size)


def test_even_noise_in_a_large_tensor_is_no_hot_direction():
    shared_noise(torchmc.SGLD, 0, 100_000, evenly=0.2)


def test_a_stiff_direction_without_noise_is_not_hot():
    model = torch.nn.Linear(3, 1, bias=False)
    curvature = torch.tensor([1.0, 0.1, 0.01])
    sampler = build(torchmc.SGHMC, model, lr=1.0, num_data=1, prior="in_loss")
    torchmc.record(model, sampler, burn_in=200, thin=100)
    for _ in range(3000):
        model.weight.grad = curvature * model.weight.detach()
        sampler.step()
    assert sampler.heating < 1.25


def test_the_advice_under_a_scheduler_is_a_starting_lr():
    sampler = build(torchmc.SGLD, [torch.randn(100, requires_grad=True)], lr=0.1, num_data=1)
    scheduler = torch.optim.lr_scheduler.ConstantLR(sampler, 0.01, total_iters=1000)
    with pytest.warns(torchmc.SamplingWarning) as caught:
        noisy_steps(sampler, 200, lambda _: [100], scheduler)
    advice = float(re.search(r"lr=(\S+)", str(caught[0].message))[1])
    assert advice == pytest.approx(0.1 * 0.1 / 5, rel=0.1)
