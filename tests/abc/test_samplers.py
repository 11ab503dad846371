"""Each sampler is held to ABC posteriors that are known exactly at its own ε."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import (
    Beta,
    Binomial,
    Categorical,
    Dirichlet,
    Gamma,
    Gumbel,
    LKJCholesky,
    MixtureSameFamily,
    Multinomial,
    Normal,
    Poisson,
    Uniform,
    VonMises,
)

from torchmc import Draws, SamplingError, SamplingWarning, abc, merge

SAMPLERS = {"rejection": abc.sample_rejection, "smc": abc.sample_smc, "mcmc": abc.sample_mcmc}
UNIT = Normal(0.0, 1.0)


@pytest.fixture(params=SAMPLERS)
def sample(request):
    def run(model, **options):
        size = {"draws": 250, "chains": 16} if request.param == "mcmc" else {"draws": 4000}
        return SAMPLERS[request.param](model, **size | {"seed": 0, "progress": False} | options)

    return run


def noisy(theta):
    return theta + 0.5 * torch.randn_like(theta)


def assert_mean(draws, values, exact):
    """Within 4.5 errors, which allow for the weights, or for the chains' autocorrelation."""
    terms = draws.weights * (values - (draws.weights * values).sum())
    parts = terms[0] if len(terms) == 1 else terms.sum(1)
    assert abs((draws.weights * values).sum() - exact) < 4.5 * parts.norm()


def assert_follows(draws, values, grid, density):
    for power in (1, 2):
        assert_mean(draws, values**power, (grid**power * density).sum() / density.sum())


def within(mean, std, observed, epsilon):
    return UNIT.cdf((observed + epsilon - mean) / std) - UNIT.cdf((observed - epsilon - mean) / std)


def test_a_gaussian_mean(sample, device):
    model = abc.Simulation(noisy, 1.5, prior=Normal(torch.zeros((), device=device), 1.0))
    draws, grid = sample(model, epsilon=0.3), torch.linspace(-5, 5, 2001)
    density = UNIT.log_prob(grid).exp() * within(grid, 0.5, 1.5, 0.3)
    assert_follows(draws, draws["theta"], grid, density)
    assert isinstance(draws, Draws)
    assert draws.distances.shape == draws.weights.shape
    assert 0.29 < draws.distances.max() <= draws.epsilon == 0.3


@pytest.mark.slow
def test_bounded_and_discrete_parameters_at_a_distance_of_zero(sample):
    def simulator(p):
        return torch.stack(
            [Binomial(10, p["chance"]).sample(), Binomial(p["count"], 0.5).sample()], 1
        )

    model = abc.Simulation(
        simulator, [1, 2], prior={"chance": Beta(2.0, 2.0), "count": Poisson(3.0)}
    )
    draws = sample(model, epsilon=0)
    assert_mean(draws, draws["chance"], 3 / 14)
    assert_mean(draws, draws["count"], 2 + 1.5)
    assert_mean(draws, (draws["count"] == 2).float(), math.exp(-1.5))


@pytest.mark.slow
def test_a_simplex(sample):
    prior = Dirichlet(torch.tensor([1.0, 2.0, 3.0]))
    model = abc.Simulation(lambda p: Multinomial(4, p).sample(), [3, 0, 1], prior=prior)
    draws = sample(model, epsilon=0)
    assert_mean(draws, draws["theta"][..., 0], 0.4)


def test_failures_are_rejected_and_counted_though_the_summary_hides_them(sample):
    calls = []

    def simulator(theta):
        calls.append(theta)
        return torch.stack([noisy(theta), theta.sqrt()], dim=1)

    model = abc.Simulation(simulator, [0.0, 0.0], prior=UNIT, summary=lambda data: data[:, 0])
    draws, grid = sample(model, epsilon=0.5), torch.linspace(0, 5, 5001)
    density = UNIT.log_prob(grid).exp() * within(grid, 0.5, 0, 0.5)
    assert_follows(draws, draws["theta"], grid, density)
    tried = torch.cat(calls)
    assert (draws.simulations, draws.failures) == (len(tried), (tried < 0).sum())


def test_the_seed_fixes_the_draws_and_leaves_the_global_generator(sample):
    model, state = abc.Simulation(noisy, 0.0, prior=UNIT), torch.get_rng_state()
    first, again, other = (sample(model, epsilon=1, seed=seed)["theta"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_the_seed_fixes_a_simulator_in_numpy():
    model = abc.Simulation(np.random.normal, 0.0, prior=UNIT)
    np.random.seed(0)
    first, again, other = (
        abc.sample_rejection(model, epsilon=1, seed=seed, progress=False) for seed in (1, 1, 2)
    )
    assert torch.equal(first.distances, again.distances)
    assert np.random.random() == np.random.RandomState(0).random()
    assert merge([first, other]).approximate
    with pytest.raises(ValueError, match="shared their noise"):
        merge([first, again])


@pytest.mark.parametrize("simulator", [torch.sin, lambda theta: theta * math.nan])
def test_data_out_of_reach_stops_within_the_budget(sample, simulator):
    sizes = []
    model = abc.Simulation(lambda t: sizes.append(len(t)) or simulator(t), 3.0, prior=UNIT)
    with pytest.raises(SamplingError, match="budget of"):
        sample(model, epsilon=0.1, budget=100_000)
    assert sum(sizes) <= 100_000


def test_an_interrupt_keeps_what_was_made(sample):
    sizes = []

    def simulator(theta):
        sizes.append(len(theta))
        if sum(sizes) > 20_000:
            raise KeyboardInterrupt
        return noisy(theta)

    with pytest.warns(SamplingWarning, match="interrupted"):
        draws = sample(abc.Simulation(simulator, 0.0, prior=UNIT, batch_size=500), epsilon=0.1)
    assert 0 < draws.distances.max() <= draws.epsilon
    assert max(sizes) <= 500


def test_a_quantile_keeps_exactly_the_closest():
    seen = []
    model = abc.Simulation(lambda t: seen.append(t) or t, 0.5, prior=UNIT, batch_size=300)
    draws = abc.sample_rejection(model, quantile=0.01, draws=100, progress=False)
    tried = torch.cat(seen)
    gaps = (tried - 0.5).abs()
    assert torch.equal(draws["theta"][0], tried[gaps <= gaps.kthvalue(100).values])
    assert (len(tried), draws.acceptance_rate, draws.epsilon) == (
        10_000,
        0.01,
        gaps.kthvalue(100).values,
    )


def test_smc_weighs_distant_modes_for_a_fraction_of_the_simulations():
    def simulator(theta):
        return theta.abs() + 0.05 * torch.randn_like(theta)

    model = abc.Simulation(simulator, [3.0, 3.0], prior=Normal(torch.tensor([1.0, 0.0]), 3.0))
    draws = abc.sample_smc(model, epsilon=0.05, draws=2000, seed=0, progress=False)
    assert_mean(draws, (draws["theta"][..., 0] > 0).float(), 1 / (1 + math.exp(-2 / 3)))
    # Rejection would accept about one in 5000.
    assert draws.simulations < 2000 * 100
    assert draws.summary().rows["theta[0]"].ess_bulk > 800


def test_smc_with_no_epsilon_goes_as_far_as_its_budget():
    model = abc.Simulation(noisy, 1.0, prior=UNIT)
    short, long = (abc.sample_smc(model, budget=b, seed=0, progress=False) for b in (2e4, None))
    assert short.simulations <= 2e4 < long.simulations <= 1e6
    assert long.epsilon < short.epsilon / 10
    assert_mean(long, long["theta"], 0.8)
    with pytest.warns(SamplingWarning, match="prior's"):
        abc.sample_smc(model, budget=1100, progress=False)


def test_smc_ends_on_a_simulator_without_noise():
    model = abc.Simulation(lambda t: t.sum(1), 1.0, prior=Uniform(torch.zeros(2), 1.0))
    draws = abc.sample_smc(model, draws=200, seed=0, progress=False)
    assert draws.epsilon < 0.01
    assert_mean(draws, draws["theta"][..., 0].square(), 1 / 3)


def test_mcmc_moves_at_its_stated_rate_and_warns_if_it_barely_does():
    model = abc.Simulation(noisy, 0.0, prior=UNIT)
    with pytest.warns(SamplingWarning, match="effective sample size"):
        draws = abc.sample_mcmc(model, epsilon=0.1, thin=1, seed=0, progress=False)
    moved = (draws["theta"].diff() != 0).float().mean().item()
    assert draws.acceptance_rate == pytest.approx(moved, abs=0.002)


def test_arrays_gaps_and_a_distance_of_ones_own():
    def simulator(rate):
        counts = torch.poisson(rate[:, None].expand(-1, 3)).double().numpy()
        counts[:, 1] = math.nan
        return counts

    model = abc.Simulation(
        simulator,
        [[2], [math.nan], [3]],
        prior=Gamma(2.0, 1.0),
        summary=lambda counts: counts.nansum(1),
        distance=lambda simulated, observed: (simulated != observed).numpy(),
    )
    draws = abc.sample_rejection(model, epsilon=0, seed=0, progress=False)
    assert_mean(draws, draws["theta"], 7 / 3)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ({}, {}, ValueError, "either epsilon"),
        ({}, {"epsilon": -1}, ValueError, "epsilon"),
        ({}, {"quantile": 5}, ValueError, "quantile"),
        ({}, {"quantile": 1e-9}, ValueError, "above the budget"),
        ({"simulator": torch.log}, {"quantile": 0.9}, SamplingError, "failed, with NaN"),
        ({"simulator": torch.sum}, {"epsilon": 1}, ValueError, "simulator takes a batch"),
        ({"summary": torch.mean}, {"epsilon": 1}, ValueError, "summary takes a batch"),
        ({"distance": torch.sub}, {"epsilon": 1}, ValueError, "negative"),
        ({"observed": [1, 2]}, {"epsilon": 1}, ValueError, "observed one has"),
        ({"observed": math.nan}, {"epsilon": 1}, ValueError, "observed statistics"),
        ({"prior": 1.0}, {"epsilon": 1}, TypeError, "prior"),
    ],
)
def test_refusals(model, options, error, message):
    model = {"simulator": noisy, "observed": 0.0, "prior": UNIT} | model
    with pytest.raises(error, match=message):
        abc.sample_rejection(abc.Simulation(**model), **options, progress=False)


def uninformative(theta):
    return torch.rand(len(theta))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "simulator", "observed", "event", "exact"),
    [
        (Gamma(0.001, 0.001), torch.poisson, 0.0, lambda t: t > 1e-10, 0.0222),
        (Beta(0.1, 0.1), lambda p: Binomial(10, p).sample(), 10.0, lambda t: t < 0.99, 0.1747),
    ],
)
def test_mass_that_is_too_near_a_bound_for_floats_counts(
    sample, prior, simulator, observed, event, exact
):
    draws = sample(abc.Simulation(simulator, observed, prior=prior), epsilon=0, draws=2000)
    assert_mean(draws, event(draws["theta"]).double(), exact)


@pytest.mark.parametrize(
    ("prior", "statistic", "exact"),
    [
        (VonMises(0.0, 1.0), torch.cos, 0.4464),
        (Gumbel(0.0, 1.0), torch.clone, 0.5772),
        (LKJCholesky(3, 2.0), lambda factor: factor[..., 2, 1] ** 2, 1 / 6),
        (Binomial(10**6, 0.3), lambda count: (count - 3e5) ** 2, 2.1e5),
        (
            MixtureSameFamily(
                Categorical(torch.ones(2)), Uniform(torch.tensor([0.0, 2]), torch.tensor([1.0, 4]))
            ),
            torch.clone,
            1.75,
        ),
    ],
)
@pytest.mark.slow
def test_data_that_says_nothing_leaves_an_awkward_prior_as_it_is(sample, prior, statistic, exact):
    draws = sample(abc.Simulation(uninformative, 0.0, prior=prior), epsilon=0.2)
    assert_mean(draws, statistic(draws["theta"].double()), exact)


def test_a_model_written_in_numpy_runs():
    generator = np.random.default_rng(0)
    model = abc.Simulation(
        lambda rate: generator.poisson(rate[:, None], (len(rate), 4)),
        [3, 3, 3, 3],
        prior=Gamma(1.0, 1.0),
        summary=lambda data: np.mean(data, axis=1),
    )
    draws = abc.sample_rejection(model, epsilon=0, seed=0, progress=False)
    assert_mean(draws, draws["theta"], 13 / 5)


def test_a_summary_that_mixes_rows_is_refused():
    def simulator(theta):
        return theta[:, None] + torch.randn(len(theta), 5)

    model = abc.Simulation(
        simulator, torch.arange(5.0), prior=UNIT, summary=lambda data: data.mean(1) / data.std()
    )
    with pytest.raises(ValueError, match="summary must treat each row alone"):
        abc.sample_rejection(model, quantile=0.1, progress=False)


def test_mcmc_that_cannot_reach_its_start_keeps_the_last_generation():
    with pytest.raises(SamplingError, match="budget of 20,000") as caught:
        abc.sample_mcmc(abc.Simulation(noisy, 0.0, prior=UNIT), epsilon=1e-9, budget=20_000)
    assert 1e-9 < caught.value.draws.epsilon < 1
