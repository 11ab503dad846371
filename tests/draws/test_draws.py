import copy
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchmc
from tests.draws.conftest import draws_of
from tests.problems import assert_identical
from tests.sampling.common import quietly
from tests.targets.test_models import OTHERS, TRACED
from torchmc.draws import stacking

close = torch.testing.assert_close
X = torch.randn(7, 3, generator=torch.Generator().manual_seed(3))


def test_values_and_their_weighted_moments(classifier, shares):
    draws, _ = classifier
    assert draws["weight"].shape == (1, 4, 4, 3)
    close(draws.weights, shares[None])
    mean = np.average(draws["weight"][0], axis=0, weights=shares)
    variance = np.average((draws["weight"][0].numpy() - mean) ** 2, axis=0, weights=shares)
    close(draws.mean("weight"), torch.tensor(mean))
    close(draws.std("weight"), torch.tensor(variance).sqrt())


def test_an_unknown_name_is_answered_with_the_real_ones(classifier):
    with pytest.raises(KeyError, match=r"'weights'.*'weight', 'bias'"):
        classifier[0].mean("weights")


def test_no_draws_yet():
    with pytest.raises(ValueError, match="no draws yet"):
        draws_of(nn.Linear(3, 1), weights=())[0].predict(X)


def test_predict_is_the_weighted_mean_and_variance_of_the_transformed_outputs(classifier, shares):
    draws, outputs = classifier
    probs = outputs(X).softmax(-1)
    mean = torch.tensordot(shares, probs, 1)
    result = draws.predict(X, transform=lambda logits: logits.softmax(-1))
    close(result.mean, mean)
    close(result.var, torch.tensordot(shares, (probs - mean).square(), 1))
    close(draws.outputs(X), outputs(X)[None])


def test_a_small_variance_survives_beside_a_large_mean(regressor, shares):
    draws, outputs = regressor
    shifted = (outputs(X) + 1e5).double()
    exact = torch.tensordot(shares.double(), shifted, 1)
    exact = torch.tensordot(shares.double(), (shifted - exact).square(), 1)
    close(draws.predict(X, lambda output: output + 1e5).var, exact.float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.double(),
        lambda x: x.numpy(),
        lambda x: x.double().numpy()[::-1].copy()[::-1],
        lambda x: x.tolist(),
        lambda x: (x,),
        lambda x: {"input": x},
        lambda x: list(x.split(3)),
        lambda x: iter(x.split(3)),
        TensorDataset,
        lambda x: DataLoader(x, batch_size=3),
        lambda x: DataLoader(TensorDataset(x, x[:, 0]), batch_size=3),
    ],
)
def test_inputs_in_any_form_give_one_result(classifier, form):
    draws, _ = classifier
    close(draws.predict(form(X)), draws.predict(X))
    close(draws.outputs(form(X)), draws.outputs(X))


def test_a_loader_gives_the_model_all_but_its_targets():
    class Masked(nn.Linear):
        def forward(self, x, mask=1):
            return super().forward(x * mask)

    (draws, _), mask = draws_of(Masked(3, 1)), X > 0
    loader = DataLoader(TensorDataset(X, mask, X[:, 0]), batch_size=3)
    close(draws.outputs(loader), draws.outputs(X * mask))


@pytest.mark.parametrize("option", ["drop_last", "shuffle"])
def test_a_loader_whose_results_would_not_line_up_is_refused(classifier, option):
    with pytest.raises(ValueError, match=f"{option}=False"):
        classifier[0].predict(DataLoader(X, batch_size=3, **{option: True}))


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    model[1].eval()
    draws, _ = draws_of(model)
    loss = model(X).sum()
    before, addresses = (
        copy.deepcopy(model.state_dict()),
        [p.data_ptr() for p in model.parameters()],
    )
    if fails:
        with pytest.raises(TypeError, match="transform="):
            draws.predict(X, transform=lambda output: (output,))
    else:
        assert_identical(draws.predict(X), draws.predict(X))  # Dropout is off.
    assert_identical(model.state_dict(), before)
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert [layer.training for layer in model] == [True, False, True, True]
    loss.backward()  # A graph from before is still good.


@pytest.mark.parametrize(("width", "count", "most"), [(30_000, 50, 3), (2, 1200, 512 + 3)])
def test_prediction_holds_a_few_outputs_however_many_draws_there_are(width, count, most):
    """A small model's are made some hundreds at a time."""
    draws, _ = draws_of(nn.Linear(3, width), weights=[1.0] * count)
    outputs, alive = weakref.WeakValueDictionary(), []

    def watch(output):
        outputs[len(alive)] = output
        alive.append(len(outputs))
        return output

    assert not draws.predict(X, watch).mean.requires_grad
    draws.predictive(X, torchmc.likelihoods.Categorical(), watch)
    draws.predictive(X, torchmc.likelihoods.Gaussian(1.0), lambda y: watch(y)[:, :2]).interval()
    assert len(alive) > 3 * count
    assert max(alive) <= most


def test_a_transform_sees_the_model_with_its_draw():
    draws, _ = draws_of(model := nn.Linear(3, 2), weights=[1.0] * 20)
    close(draws.outputs(X, lambda y: y - model.bias)[0], X @ draws["weight"][0].mT)


@pytest.mark.parametrize("name", TRACED | OTHERS)
def test_many_draws_at_once_give_what_each_does_alone(name, monkeypatch):
    draws, _ = draws_of((TRACED | OTHERS)[name](), weights=[1.0] * 20)
    x = torch.randn(5, 4)
    together = draws.outputs(x)
    monkeypatch.setattr(stacking, "_MOST_TERMS", 0)
    close(together, draws.outputs(x), equal_nan=True)
    assert together.isfinite().any()


def test_a_model_that_overwrites_its_input():
    draws, _ = draws_of(nn.Sequential(nn.ELU(inplace=True), nn.Linear(3, 1)))
    x = X.clone()
    expected = nn.functional.elu(X) @ draws["1.weight"][0].mT + draws["1.bias"][0, :, None]
    close(draws.outputs(x)[0], expected)
    assert_identical(x, X)


def test_a_posterior_says_which_fields_of_a_loader_are_inputs():
    class Shifted(nn.Linear):
        def forward(self, x, offset=0):
            return super().forward(x) + offset

    offset, likelihood = X[:, :1] + 10, torchmc.likelihoods.Gaussian(1.0)
    data, prior = (X, offset, offset), torch.distributions.Normal(0.0, 1.0)
    draws = quietly(torchmc.Posterior(Shifted(3, 1), data, likelihood=likelihood, prior=prior))
    for fields in data[:2], data, (*data, torch.arange(len(X))):
        close(draws.predict(TensorDataset(*fields)).mean, draws.predict((X, offset)).mean)
        close(draws.predictive(TensorDataset(*fields)).mean, draws.predict((X, offset)).mean)
