import math

import pytest
import torch
from torch import nn
from torch.distributions import Gamma

import torchmc
from tests.sampling.common import Line, assert_moments, quietly, run, standard
from torchmc import diagnostics, kernels
from torchmc.dynamics import isokinetic
from torchmc.dynamics.metrics import Diagonal
from torchmc.dynamics.point import Point
from torchmc.sampling import starts
from torchmc.sampling.methods import kernel_for
from torchmc.targets.target import Target

METRIC = Diagonal(torch.tensor([[1.0, 0.5, 2.0]], dtype=torch.float64))


def quartic(x):
    return Point(x, -(x**4).sum(-1) / 4, -(x**3))


def travelled(x, velocity, step, steps):
    phase = isokinetic.launch(quartic(x), velocity, METRIC)
    for _ in range(steps):
        phase = isokinetic.leapfrog(quartic, phase, METRIC, x.new_full((len(x), 1), step))
    return phase


def test_the_dynamics_are_reversible():
    x, velocity = torch.randn(2, 9, 3, dtype=torch.float64)
    there = travelled(x, velocity, 0.2, 5)
    back = travelled(there.point.position, -there.momentum, 0.2, 5)
    torch.testing.assert_close(back.point.position, x)
    torch.testing.assert_close(back.work, -there.work)


def test_the_energy_error_is_of_second_order():
    x, velocity = torch.randn(2, 50, 3, dtype=torch.float64)
    start = isokinetic.energy(travelled(x, velocity, 0.0, 0))
    coarse, fine = (
        isokinetic.energy(travelled(x, velocity, 0.4 / n, n)) - start for n in (100, 200)
    )
    assert (coarse.norm() / fine.norm()).item() == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("size", [0.0, 1e4])
def test_no_force_and_a_huge_one(size):
    phase = travelled(torch.full((1, 3), size).double(), torch.ones(1, 3).double(), 0.1, 1)
    assert phase.momentum.square().sum().item() == pytest.approx(3)
    assert phase.work.isfinite().all()


@pytest.mark.parametrize("dim", [1, 2, 30])
def test_mams_tunes_itself(dim, device):
    scales = torch.logspace(-2, 1, dim, device=device)
    density = torchmc.Density(lambda x: -(x / scales).square().sum() / 2, 0 * scales)
    draws = run(density, "mams", chains=16, warmup=400, draws=400)
    assert_moments(draws["x"], 0, scales.cpu() ** 2)
    assert draws.stats["acceptance"].mean().item() == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize(("energy_error", "bias"), [(None, 0.05), (5e-7, 0.005)])
def test_the_bias_of_mclmc_follows_its_energy_error(energy_error, bias, device):
    """On a Gaussian, leapfrog steps inflate the variance by about (energy_error / 4)^⅓."""
    kernel = kernels.MCLMC(energy_error=energy_error) if energy_error else kernels.MCLMC()
    draws = run(standard(100, device=device), kernel, chains=16, warmup=400, draws=600)
    squares = draws["x"].square().mean(-1)
    assert abs(squares.mean() - 1) < bias + 4 * diagnostics.mcse(squares)
    assert 0.5 < draws.stats["energy_error"].median() / kernel.energy_error < 2
    assert "approximate" in repr(draws.summary())


def test_a_steep_wall_does_not_fling_mclmc_away():
    """The first coordinate is the log of a Gamma(½)."""
    density = torchmc.Density(
        lambda x: x[0] / 2 - x[0].exp() - x[1:].square().sum() / 2, torch.zeros(30)
    )
    first = quietly(density, "mclmc", chains=16, warmup=300, draws=600)["x"][..., 0]
    assert_moments(first, torch.tensor(0.5).digamma(), math.pi**2 / 2)


def test_mclmc_with_a_step_far_too_large_is_still_right():
    draws = quietly(standard(5), kernels.MCLMC(step_size=1.7, steps=2), chains=16, draws=600)
    assert_moments(draws["x"], 0, 1)


def test_mams_reports_the_neck_of_a_funnel():
    def funnel(x):
        return -(x[0] ** 2) / 18 - x[1:].square().sum() * (-x[0]).exp() / 2 - 4.5 * x[0]

    draws = quietly(
        torchmc.Density(funnel, torch.zeros(10)), kernels.MAMS(step_size=0.5), draws=500
    )
    assert "diverged" in repr(draws.summary())
    assert "energy" not in draws.stats


def test_mclmc_turns_back_from_a_wall_and_says_so():
    density = torchmc.Density(lambda x: x.log().sum() * 0 - x.square().sum() / 2, torch.ones(2))
    draws = quietly(density, kernels.MCLMC(step_size=0.3, steps=2), draws=100)
    assert (draws["x"] > 0).all()
    assert "diverged" in repr(draws.summary())


def test_mclmc_in_a_block_and_on_a_ladder():
    line, fine = Line(), kernels.MCLMC(energy_error=1e-5)
    cycle = kernels.Cycle(fine.on("weight"), kernels.MALA().on("bias"))
    line.check(quietly(line.target(), cycle, warmup=200, draws=400))
    line.check(quietly(line.target(), fine, warmup=100, draws=150, rungs=3))


def test_bad_settings():
    with pytest.raises(ValueError, match="energy_error"):
        kernels.MCLMC(target_acceptance=0.9)
    with pytest.raises(ValueError, match="energy_error"):
        kernels.MCLMC(energy_error=0)
    with pytest.raises(ValueError, match="exact"):
        torchmc.estimate_evidence(standard(), kernel="mclmc")
    with pytest.raises(ValueError, match="exact"):
        torchmc.estimate_evidence(standard(), method="bridge", draws=quietly(standard(), "mclmc"))


def network(**options):
    line = Line()
    line.model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    return line.target(likelihood=torchmc.likelihoods.Gaussian(), **options)


def test_a_network_gets_mams_and_a_linear_model_nuts():
    assert kernel_for(None, Target(network(), 4)) == kernels.MAMS()
    assert kernel_for(None, Target(Line().target(), 4)) == kernels.NUTS()


def test_trained_starts_are_higher_and_still_apart():
    target = Target(network(), 4)
    rough = starts.dispersed(target, 4, 1.0, 0, True)
    trained = starts.optimised(target, rough, warmup=1000)
    assert (target.evaluate(trained).log_density > target.evaluate(rough).log_density + 100).all()
    assert torch.pdist(trained).min() > 0.5 * torch.pdist(rough).min()


def test_a_cycle_under_a_hierarchical_prior_gets_trained_starts():
    target = network(prior=torchmc.HierarchicalNormal(Gamma(1.0, 1.0)))
    still = kernels.MALA(step_size=1e-6).on("*.weight", "*.bias", "noise_std")
    method = kernels.Cycle(still, kernels.Gibbs())
    trained, rough = (quietly(target, method, warmup=steps) for steps in (60, 0))
    assert trained.stats["log_density"].min() > rough.stats["log_density"].max() + 100
