import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal

from torchmc.likelihoods import Bernoulli, Categorical, Gaussian

close = torch.testing.assert_close
FORMS = [
    lambda y: y,
    lambda y: y[:, None],
    lambda y: y.double(),
    lambda y: y.int().numpy(),
    lambda y: y.numpy().astype(">f8"),
    lambda y: y.tolist(),
]


@pytest.mark.parametrize("form", FORMS)
def test_each_is_a_mean_negative_log_likelihood_for_targets_in_any_form(form):
    y, logits, single = torch.tensor([0, 1, 1, 0, 1]), torch.randn(5, 3), torch.randn(5)
    close(Categorical()(logits, form(y)), F.cross_entropy(logits, y))
    for output in (single, single[:, None]):
        close(Bernoulli()(output, form(y)), F.binary_cross_entropy_with_logits(single, y.float()))
        close(Gaussian(0.3)(output, form(y)), -Normal(single, 0.3).log_prob(y).mean())


def test_what_counts_as_an_example():
    assert Gaussian(1.0).log_prob(torch.zeros(5, 2), torch.zeros(5, 2)).shape == (5,)
    assert Categorical().log_prob(torch.zeros(5, 7, 3), torch.zeros(5, 7)).shape == (5, 7)


@pytest.mark.parametrize(
    ("likelihood", "output", "target", "message"),
    [
        (Gaussian(1.0), torch.zeros(5, 2), torch.zeros(5), r"shape \[5, 2\], got \[5\]"),
        (Gaussian(1.0), torch.zeros(3, 2), torch.zeros(2, 3), r"got \[2, 3\]"),
        (Categorical(), torch.zeros(2, 3), [1, 3], "from 0 to 2, got 3"),
        (Categorical(), torch.zeros(2, 3), [1, 0.5], "got 0.5"),
        (Categorical(), torch.zeros(2, 1), [0, 0], "use Bernoulli"),
        (Bernoulli(), torch.zeros(2), [-1, 1], "0 or 1, got -1"),
    ],
)
def test_targets_that_do_not_fit_are_named(likelihood, output, target, message):
    with pytest.raises(ValueError, match=message):
        likelihood(output, target)


@pytest.mark.parametrize("std", [0, -1, float("nan")])
def test_the_noise_must_be_positive(std):
    with pytest.raises(ValueError, match="std"):
        Gaussian(std)


def test_the_classes_of_an_image_must_be_pointed_out():
    logits, labels = torch.randn(2, 3, 4, 4), torch.randint(3, (2, 4, 4))
    with pytest.raises(ValueError, match="dim=1"):
        Categorical()(logits, labels)
    torch.testing.assert_close(Categorical(1)(logits, labels), F.cross_entropy(logits, labels))
