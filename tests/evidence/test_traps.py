"""Targets on which even weights and a small error can go with a wrong answer."""

import math

import pytest
import torch
from torch.distributions import Beta, Gamma, Normal, constraints

import torchmc
from experiments.evidence_models import Known
from tests.evidence.common import assert_finds, estimate, gaussian, machine, two_modes

WIDE = Normal(0.0, 10.0)


def banana_and_spike():
    """No Gaussian fits the banana, and no annealed particle meets the spike."""

    def log_prob(x):
        banana = Normal(0.0, 2.0).log_prob(x[0]) + Normal(x[0] ** 2 / 2, 0.3).log_prob(x[1])
        banana = banana + Normal(0.0, 1.0).log_prob(x[2:]).sum()
        return banana.logaddexp(Normal(-3.0, 0.02).log_prob(x).sum())

    return Known(torchmc.Density(log_prob, torch.full((4,), -3.0)), math.log(2))


@pytest.mark.slow
def test_the_default_counts_a_spike_at_the_start():
    assert_finds(banana_and_spike(), reference=WIDE)


def test_plain_smc_says_that_it_missed_a_spike_at_the_start():
    with pytest.warns(torchmc.SamplingWarning, match="missed a mode"):
        estimate(banana_and_spike().target, "smc", reference=WIDE, steps=100, particles=1000)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_few_light_scouts_reveal_a_mode(seed):
    assert_finds(two_modes(30, narrow=0.65), reference=WIDE, seed=seed)


@pytest.mark.parametrize("method", ["smc", "ais"])
@pytest.mark.slow
def test_a_vague_gamma_whose_draws_underflow(method):
    prior, rate = Gamma(1e-2, 1e-2), 4.0
    density = torchmc.Density(
        lambda t: prior.log_prob(t) + 5 * t.log() - rate * t, 1.0, constraints.positive
    )
    exact = 1e-2 * math.log(1e-2) - math.lgamma(1e-2) + math.lgamma(5.01) - 5.01 * math.log(4.01)
    assert_finds(Known(density, exact), method, reference=prior, steps=100, particles=4096)


def test_mass_that_the_dtype_cannot_tell_from_a_bound():
    def density(dtype):
        start, prior = torch.tensor(0.5, dtype=dtype), Beta(*torch.full((2,), 0.2, dtype=dtype))
        return torchmc.Density(
            lambda p: prior.log_prob(p) + p.log(), start, constraints.unit_interval
        )

    options = {"particles": 20_000}
    with pytest.warns(torchmc.SamplingWarning, match="near a constraint's bound.*float64"):
        estimate(density(torch.float32), "importance", **options)
    assert_finds(Known(density(torch.float64), math.log(0.5)), "importance", **options)


def test_a_density_that_raises_near_its_mass():
    density = torchmc.Density(lambda x: -(x[0] ** 2) / 2 if x[0] < 1 else x[7], torch.zeros(1))
    with pytest.warns(torchmc.SamplingWarning, match="raises IndexError"):
        estimate(density, "importance", reference=Normal(0.0, 1.5), particles=500)


def test_a_float32_density_is_not_judged_by_the_far_reference():
    assert_finds(gaussian(3), reference=Normal(0.0, 1e4))


def test_tied_weights_are_no_heavy_tail():
    coins = torchmc.Density(lambda x: -0.85 * x.sum(), torch.zeros(4), constraints.boolean)
    for seed in range(5):
        known = Known(coins, 4 * math.log1p(math.exp(-0.85)))
        assert_finds(known, "importance", particles=512, seed=seed, within=0.2)


@pytest.mark.slow
def test_the_interval_of_a_rugged_rbm_covers_the_truth():
    target, exact = machine(100, 12, scale=1.0)
    intervals = (estimate(target, seed=seed).interval() for seed in range(100))
    assert sum(low < exact < high for low, high in intervals) >= 88


def test_autocast_changes_nothing():
    rbm = machine(30, 5, scale=0.5).target
    plain = estimate(rbm, steps=20, particles=1000)
    with torch.autocast("cpu"):
        result = estimate(rbm, steps=20, particles=1000)
        found = result.log_likelihood(torch.ones(30))
    assert (result.log_evidence, found) == (
        plain.log_evidence,
        plain.log_likelihood(torch.ones(30)),
    )
