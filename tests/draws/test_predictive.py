import pytest
import torch
from torch import distributions, nn
from torch.utils.data import DataLoader

import torchmc
from tests.draws.conftest import draws_of
from torchmc import diagnostics
from torchmc.draws.origin import Origin
from torchmc.draws.stores import Stacked
from torchmc.likelihoods import Bernoulli, Categorical, Gaussian

close = torch.testing.assert_close
_generator = torch.Generator().manual_seed(3)
X = torch.randn(7, 3, generator=_generator)
Y = torch.randn(7, generator=_generator)
LABELS = torch.tensor([0, 1, 2, 3, 0, 1, 2])


def mixture(shares, components):
    """torch's own mixture, of components whose last batch dimension is the draw."""
    return distributions.MixtureSameFamily(distributions.Categorical(shares), components)


def test_classes(classifier, shares):
    draws, outputs = classifier
    each = distributions.Categorical(logits=outputs(X))
    mixed = distributions.Categorical(torch.tensordot(shares, each.probs, 1))
    result = draws.predictive(DataLoader(X, batch_size=3), Categorical())
    close(result.probs, mixed.probs)
    close(result.log_prob(LABELS), mixed.log_prob(LABELS))
    close(result.uncertainty.data, shares @ each.entropy())
    close(result.uncertainty.total, mixed.entropy())
    assert result.log_likelihood(LABELS.int().numpy()) == pytest.approx(
        mixed.log_prob(LABELS).mean()
    )
    for score in ("accuracy", "brier_score", "calibration_error"):
        expected = getattr(diagnostics, score)(mixed.probs, LABELS).item()
        assert getattr(result, score)(LABELS) == pytest.approx(expected, rel=1e-5)


def test_a_confident_mistake_has_a_finite_log_probability():
    draws, _ = draws_of(nn.Linear(3, 4), weights=[1.0], spread=300.0)
    result = draws.predictive(X, Categorical())
    log_prob = result.log_prob(result.probs.argmin(-1))
    assert log_prob.isfinite().all()
    assert log_prob.min() < -200
    assert result.uncertainty.model.max() < 1e-6


def test_two_classes(regressor, shares):
    draws, outputs = regressor
    y = Y > 0
    probs = torch.tensordot(shares, outputs(X).sigmoid(), 1)
    result = draws.predictive(X, Bernoulli())
    close(result.probs, probs)
    close(result.log_prob(y), torch.where(y, probs[:, 0], 1 - probs[:, 0]).log())
    assert result.brier_score(y) == pytest.approx((probs[:, 0] - y.float()).square().mean())
    assert result.accuracy(y) == pytest.approx(((probs[:, 0] > 0.5) == y).float().mean())


def test_the_labels_of_one_row_are_mixed_jointly(classifier, shares):
    draws, outputs = classifier
    y = torch.eye(4)[LABELS]
    each = distributions.Bernoulli(logits=outputs(X).transpose(0, 1))
    expected = mixture(shares, distributions.Independent(each, 1)).log_prob(y)
    close(draws.predictive(X, Bernoulli()).log_prob(y), expected)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: iter(x.split(3))])
def test_regression(regressor, shares, form):
    draws, outputs = regressor
    mixed = mixture(shares, distributions.Normal(outputs(X)[..., 0].T, 0.5))
    result = draws.predictive(form(X), Gaussian(0.5))
    close(result.mean[:, 0], mixed.mean)
    close(result.std[:, 0], mixed.stddev)
    close(result.uncertainty.model, draws.predict(X).var)
    for y in (Y, Y[:, None], Y.double().numpy()):
        close(result.log_prob(y), mixed.log_prob(Y))


@pytest.mark.parametrize("std", [0.01, 0.5, 20.0])
@pytest.mark.parametrize("level", [0.5, 0.9, 0.999])
@pytest.mark.parametrize("streamed", [False, True])
def test_an_interval_is_that_of_the_mixture(regressor, shares, std, level, streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr("torchmc.draws.predictive._MOST_HELD", 0)
    draws, outputs = regressor
    mixed = mixture(shares.double(), distributions.Normal(outputs(X)[..., 0].T.double(), std))
    lower, upper = draws.predictive(DataLoader(X, batch_size=3), Gaussian(std)).interval(level)
    tail = torch.full((7,), (1 - level) / 2).double()
    close(mixed.cdf(lower[:, 0].double()), tail, rtol=0.01, atol=0)
    close(1 - mixed.cdf(upper[:, 0].double()), tail, rtol=0.01, atol=0)


@pytest.mark.parametrize("streamed", [False, True])
def test_an_interval_under_a_sampled_noise_for_each_output(streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr("torchmc.draws.predictive._MOST_HELD", 0)
    monkeypatch.setattr("torchmc.draws.intervals._BLOCK_ELEMENTS", 200)
    noise = torch.randn(1, 50, 2).exp()
    values = {"weight": torch.randn(1, 50, 2, 3), "noise_std": noise}
    store = Stacked(values, {}, origin=Origin(likelihood={"kind": "Gaussian"}))
    draws = torchmc.Draws(store, nn.Linear(3, 2, bias=False))
    ends = torch.stack(draws.predictive(X).interval(0.8)).unsqueeze(1)
    levels = distributions.Normal(draws.outputs(X)[0], noise[0, :, None]).cdf(ends).mean(1)
    close(levels, torch.tensor([0.1, 0.9]).view(2, 1, 1).expand(2, 7, 2), rtol=0, atol=1e-3)


def test_a_users_likelihood(regressor, shares):
    draws, outputs = regressor
    expected = mixture(shares, distributions.Laplace(outputs(X)[..., 0].T, 1.0)).log_prob(Y)
    result = draws.predictive(X, lambda output, y: distributions.Laplace(output, 1.0).log_prob(y))
    close(result.log_prob(Y.numpy()), expected)


@pytest.mark.parametrize(
    "likelihood", [lambda out, y: (out - y).mean(), lambda out, y: out - y.squeeze()]
)
def test_a_users_likelihood_that_reduces_or_broadcasts_is_refused(regressor, likelihood):
    with pytest.raises(ValueError, match="for each of 7 examples"):
        regressor[0].predictive(X, likelihood).log_prob(Y)


@pytest.mark.parametrize("rows", [6, 8])
def test_too_few_or_too_many_targets(regressor, rows):
    with pytest.raises(ValueError, match=f"{rows} targets"):
        regressor[0].predictive(X, Gaussian(1.0)).log_prob(torch.zeros(rows))


@pytest.mark.parametrize(("given", "error"), [(None, ValueError), (Categorical, TypeError)])
def test_the_likelihood_is_never_guessed(classifier, given, error):
    with pytest.raises(error, match=r"Categorical\(\)"):
        classifier[0].predictive(X, given)
