import math
import pickle

import pytest
import torch
from torch import nn
from torch.distributions import Laplace, MultivariateNormal, Normal, StudentT, constraints
from torch.utils.data import DataLoader, TensorDataset

import torchmc
from experiments.evidence_models import Known, lattice, regression
from tests.evidence.common import assert_finds, estimate, gaussian
from tests.sampling.common import Line, run
from torchmc import diagnostics
from torchmc.draws.stores import Stacked
from torchmc.dynamics.randomness import Randomness
from torchmc.evidence.blend import Blend, GaussianPart, StudentPart
from torchmc.targets.chunks import Chunked


def normalised(dim):
    return torchmc.Density(lambda x: Normal(0.0, 1.0).log_prob(x).sum(), torch.zeros(dim))


def weighted(dim, std, particles, **options):
    proposal = Normal(0.0, std)
    return estimate(
        normalised(dim), "importance", reference=proposal, particles=particles, **options
    )


@pytest.mark.parametrize(("dim", "std"), [(1, 2.0), (5, 1.5), (20, 1.2), (4, 0.95)])
def test_the_variance_of_the_weights_is_the_formula(dim, std):
    squares = (weighted(dim, std, 100_000).log_weights.exp() - 1).square()
    expected = (std**2 / (2 - 1 / std**2)) ** (dim / 2) - 1
    error = squares.std() / len(squares) ** 0.5
    assert abs(squares.mean() - expected) < 4 * error < 0.15 * expected


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("dim", "std"), [(3, 0.4), (5, 0.5), (10, 0.55), (200, 2.0)])
def test_collapsed_weights_are_flagged(dim, std, seed):
    with pytest.warns(torchmc.SamplingWarning, match="unreliable.*(Pareto k|worth only)"):
        result = weighted(dim, std, 10_000, seed=seed)
    assert not result.reliable
    assert "Unreliable" in str(result)


@pytest.mark.parametrize("options", [{}, {"self_normalize": False}, {"smooth": True}])
def test_expectations_have_honest_errors(options):
    def moments(x):
        return torch.stack([x[0] + 3, x[0] ** 2])

    found = [weighted(2, 1.7, 1500, seed=s).expectation(moments, **options) for s in range(60)]
    z = torch.stack([(mean - torch.tensor([3.0, 1.0])) / stderr for mean, stderr in found])
    assert z.mean(0).abs().max() < 4 / 60**0.5
    assert (z.std(0) - 1).abs().max() < 4 / 120**0.5


def test_the_plain_expectation_is_of_the_unnormalised_target():
    result = estimate(gaussian(1).target, "importance", reference=StudentT(5.0))
    mean, stderr = result.expectation(lambda x: x.square().sum(), self_normalize=False)
    assert abs(mean - math.tau**0.5) < 4 * stderr < 0.2


@pytest.mark.parametrize("smooth", [False, True])
def test_resampling_gives_draws_that_predict(smooth):
    posterior = regression(2, 10).target
    x, y = next(iter(posterior.batches(1)))
    covariance = (4 * x.T @ x + torch.eye(2)).inverse()
    result = estimate(posterior, "importance", reference="prior", particles=100_001)
    assert len(result.log_weights) == 100_001
    draws = result.resample(500, smooth=smooth, seed=0)
    predicted, std = draws.predict(torch.eye(2)), covariance.diagonal().sqrt()
    error = (predicted.mean[:, 0] - covariance @ (4 * x.T @ y)) / std
    assert error.abs().max() < 4 * (1 / 500 + 1 / result.ess) ** 0.5 < 0.3
    torch.testing.assert_close(predicted.std[:, 0], std, rtol=0.2, atol=0)


def test_laplace_finds_a_distant_narrow_ridge(device):
    like = {"dtype": torch.float64, "device": device}
    root = torch.tensor([[100.0, 0], [1.0, 1e-3]], **like)
    ridge = MultivariateNormal(torch.tensor([5e3, -2.0], **like), scale_tril=root)
    known = Known(torchmc.Density(ridge.log_prob, torch.zeros(2, **like)), 0.0)
    result = assert_finds(known, "importance", reference="laplace")
    assert result.ess > 0.9 * len(result.log_weights)
    assert "only the modes" in result.scope


def test_a_fit_to_a_network_is_not_believed():
    model = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1))
    x, noise = torch.linspace(-3, 3, 200)[:, None], torchmc.likelihoods.Gaussian(0.1)
    posterior = torchmc.Posterior(model, (x, x.tanh()), likelihood=noise, prior=Normal(0.0, 1.0))
    with pytest.warns(torchmc.SamplingWarning, match="permutation"):
        estimate(posterior, "importance", reference="laplace")


def test_a_mixture_draws_from_its_own_density_and_knows_its_gradient():
    center, factor = torch.tensor([1.0, -2.0]).double(), torch.tensor([[1, 0.5], [-1, 2]]).double()
    parts = [
        GaussianPart(center, factor),
        StudentPart(-center, factor.T),
        StudentPart(center, factor[0]),
    ]
    mixture = Blend(parts, torch.float64, torch.tensor([1.0, 2.0, 3.0]).double())
    position = mixture.draw(100_000, Randomness(0, center.device)).requires_grad_()
    point = mixture.evaluate(position, True)
    ratios = (Normal(0.0, 1.0).log_prob(position).sum(1) - point.log_density).exp()
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / 100_000**0.5 < 0.05
    (slope,) = torch.autograd.grad(point.log_density.sum(), position)
    torch.testing.assert_close(point.gradient, slope)


def test_minibatches_and_loaders_give_the_same_weights():
    posterior = regression(3, 50).target
    data, shared = next(iter(posterior.batches(1))), {"likelihood": posterior.likelihood}
    loader = DataLoader(TensorDataset(*data), 16, drop_last=True)
    streamed = torchmc.Posterior(
        posterior.model, loader, **shared, prior=Normal(0, 1), batch_size=7
    )
    first, second = (estimate(p, "importance", reference="laplace") for p in (posterior, streamed))
    assert first.log_evidence == pytest.approx(second.log_evidence, abs=1e-3)


def test_chunks_shrink_as_a_density_grows():
    def width(rows):
        data = torch.zeros(rows)
        return Chunked(torchmc.Density(lambda x: -(data - x).square().sum(), 0.0)).width

    assert width(10) > width(10_000) > width(10_000_000)
    assert width(10_000_000) <= 4


@pytest.mark.parametrize("method", ["bridge", "importance"])
def test_from_the_draws_of_a_run(method):
    known = regression(5, 30)
    draws = run(known.target, "hmc", draws=400, warmup=150)
    assert_finds(
        known, method, within=0.05, **{"draws" if method == "bridge" else "reference": draws}
    )


def autoregressive(chains, length, memory):
    """Standard normals."""
    x = torch.randn(length, chains, 2)
    for t in range(1, length):
        x[t] = memory * x[t - 1] + (1 - memory**2) ** 0.5 * x[t]
    return x.transpose(0, 1)


def test_the_error_of_a_bridge_allows_for_autocorrelation():
    target, exact = gaussian()
    options = {"reference": Normal(1.0, 0.7), "particles": 4000}
    results = [
        estimate(target, "bridge", draws=autoregressive(4, 1500, 0.8), seed=seed, **options)
        for seed in range(40)
    ]
    z = torch.tensor([(r.log_evidence - exact) / r.stderr for r in results])
    assert abs(z.mean()) < 4 / 40**0.5
    assert abs(z.std() - 1) < 4 / 80**0.5


def test_a_bridge_never_rests_on_the_draws_that_its_proposal_was_fitted_to():
    density = torchmc.Density(lambda x: -x.abs().sum(), torch.ones(100))
    draws = torchmc.Draws(Stacked({"x": Laplace(0.0, 1.0).sample((4, 400, 100))}, {}))
    known = Known(density, 100 * math.log(2))
    assert_finds(known, "bridge", within=0.45, draws=draws, reference=draws, particles=8192)


def test_a_bridge_notices_draws_of_something_else():
    with pytest.warns(torchmc.SamplingWarning, match="do not seem to be the target's"):
        estimate(gaussian().target, "bridge", draws=1.6 * torch.randn(4, 1000, 2))
    with pytest.warns(torchmc.SamplingWarning, match="overlap"):
        estimate(gaussian(mean=9.0).target, "bridge", draws=9 + torch.randn(500, 2),
                 reference=Normal(0.0, 1.0), particles=1000)  # fmt: skip


def test_perturbation_between_two_temperatures():
    warm, cool = lattice(4, 3.0), lattice(4, 2.6)
    draws = run(warm.target, warmup=20)
    ratio = torchmc.normalizer_ratio(cool.target, warm.target, draws)
    assert abs(ratio.log_ratio - cool.log_evidence + warm.log_evidence) < 4 * ratio.stderr < 0.1


def test_perturbation_across_constraints_and_its_collapse():
    half = torchmc.Density(lambda x: -x.square().sum() / 2, torch.ones(2), constraints.positive)
    draws = autoregressive(4, 2000, 0.9)
    ratio = torchmc.normalizer_ratio(half, gaussian().target, draws)
    assert abs(ratio.log_ratio + math.log(4)) < 4 * ratio.stderr < 0.4
    assert ratio.stderr > 2 * (3 / 8000) ** 0.5  # That of independent draws.
    with pytest.warns(torchmc.SamplingWarning, match="too unlike"):
        torchmc.normalizer_ratio(gaussian(mean=4.0).target, gaussian().target, draws)


def test_a_bayes_factor_joins_the_errors_and_the_faults():
    first, second = (
        estimate(gaussian(dim).target, "importance", reference=Normal(0, 2)) for dim in (3, 1)
    )
    factor = torchmc.bayes_factor(first, second)
    low, high = factor.interval(0.9999)
    assert low < math.log(math.tau) < high
    assert factor.stderr == pytest.approx(math.hypot(first.stderr, second.stderr))
    with pytest.warns(torchmc.SamplingWarning):
        collapsed = weighted(50, 3.0, 100)
    with pytest.warns(torchmc.SamplingWarning, match="second evidence"):
        torchmc.bayes_factor(first, collapsed)
    assert collapsed.ess == diagnostics.weight_ess(collapsed.log_weights) < 5


def test_one_joint_proposal_for_all_the_parameters():
    posterior = Line(5).target()
    fitted = estimate(posterior, "importance", reference="laplace")
    draws = fitted.resample(seed=0)
    rows = torch.cat([draws["weight"][0, :, 0], draws["bias"][0]], dim=1)
    joint, known = (
        MultivariateNormal(rows.mean(0), 3 * rows.T.cov()),
        Known(posterior, fitted.log_evidence),
    )
    result = assert_finds(known, "importance", reference=joint)
    assert result.resample(10)["weight"].shape == (1, 10, 1, 2)


def test_a_result_survives_pickle():
    result = estimate(Line(5).target())
    copy = pickle.loads(pickle.dumps(result))
    assert str(copy) == str(result)
    assert torch.equal(copy.resample(seed=0)["bias"], result.resample(seed=0)["bias"])
