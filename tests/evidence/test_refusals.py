import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Distribution, Laplace, Normal, Poisson, Uniform, constraints

import torchmc
from experiments.evidence_models import regression
from tests.evidence.common import estimate, gaussian
from tests.sampling.common import Line, quietly
from torchmc import kernels


class Flat(Distribution):
    arg_constraints = {}  # noqa: RUF012
    support = constraints.real

    def log_prob(self, value):
        return 0 * value


class FlatWithDraws(Flat):
    def sample(self, shape=()):
        return torch.rand(shape)


class Unnormalised(Flat):
    def log_prob(self, value):
        return -value.square() / 2

    def sample(self, shape=()):
        return torch.randn((*shape, *self.batch_shape))


class Normalised(Unnormalised):
    def log_prob(self, value):
        return super().log_prob(value) - math.log(math.tau) / 2


@pytest.mark.parametrize("method", [None, "importance"])
@pytest.mark.parametrize(
    "prior",
    [Flat(), FlatWithDraws(), Unnormalised(), Unnormalised(torch.Size([1])), Normal(0.0, math.inf)],
    ids=lambda p: type(p).__name__,
)
def test_an_improper_prior(prior, method):
    with pytest.raises(ValueError, match=r"prior of 'weight' seems improper, as .* undefined"):
        estimate(Line().target(prior=prior), method, reference=Normal(0.0, 1.0))


def test_a_proper_prior_of_the_users_own_is_taken():
    line = Line(5)
    own, usual = (estimate(line.target(prior=p)) for p in (Normalised(), Normal(0.0, 1.0)))
    assert abs(own.log_evidence - usual.log_evidence) < 4 * math.hypot(own.stderr, usual.stderr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "nested"}, "must be one of"),
        ({"method": "importance", "steps": 5}, "no use for steps"),
        ({"method": "smc", "draws": torch.zeros(9, 2)}, "no use for draws"),
        ({"method": "bridge"}, "needs them"),
        ({"draws": torch.zeros(9, 2)}, "method='bridge'"),
        ({"method": "bridge", "draws": torch.zeros(90, 3)}, "must have shape"),
        ({"method": "bridge", "draws": {"y": torch.zeros(90, 2)}}, "no values for"),
        ({"method": "bridge", "draws": torch.zeros(3, 2)}, "at least"),
        ({"method": "ais", "draws": torch.full((2,), math.nan)}, "must be finite"),
        ({"particles": 100, "tolerance": 0.1}, "one or the other"),
        ({"particles": 1}, "particles must be"),
        ({"kernel": "leap"}, "kernel must be one of"),
        ({"tolerance": 0}, "tolerance must be"),
        ({"reference": "prior"}, "no prior of its own"),
        ({"reference": "flat"}, "must be one of"),
        ({"reference": 3.0}, "must be a torch distribution"),
        ({"reference": Uniform(-5.0, 5.0)}, "has no mass at"),
        ({"reference": Poisson(1.0)}, "must be over real numbers"),
        ({"reference": Laplace(torch.zeros(3), 1.0)}, "reference of shape"),
        ({"reference": {"y": Normal(0.0, 1.0)}}, "matches nothing"),
        ({"reference": Flat()}, "reference of 'x' seems improper"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimate(gaussian().target, **options)


def test_targets_and_kernels_that_do_not_suit():
    with pytest.raises(TypeError, match="must be a torchmc"):
        estimate(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="exact kernel"):
        estimate(Line().target(), kernel=kernels.SGLD(0.01, batch_size=5))
    with pytest.raises(ValueError, match="takes no reference"):
        estimate(torchmc.Ising(3, 1.0), reference=Normal(0.0, 1.0))
    with pytest.raises(ValueError, match="no bound"):
        estimate(torchmc.Density(lambda k: -1.0 * k, 1, constraints.nonnegative_integer))
    with pytest.raises(ValueError, match="seems to be infinite"):
        estimate(torchmc.Density(lambda x: -(x[0] ** 2), torch.zeros(2)))
    with pytest.raises(TypeError, match="RBM"):
        estimate(torchmc.Ising(2, 9.0)).log_likelihood(torch.ones(4))


def test_a_reference_that_misses_the_target():
    density = torchmc.Density(lambda x: torch.where(x > 50, -x, -math.inf), 51.0)
    with pytest.raises(torchmc.SamplingError, match="overlaps the target"):
        estimate(density, reference=Normal(0.0, 1.0))
    with pytest.warns(torchmc.SamplingWarning, match="worth only 0"):
        result = estimate(density, "importance", reference=Normal(0.0, 1.0), particles=100)
    assert (result.log_evidence, result.stderr) == (-math.inf, math.inf)


@pytest.mark.parametrize("method", [None, "importance"])
def test_dropout_is_caught(method):
    density = torchmc.Density(lambda x: -F.dropout(x.square() + 1).sum(), torch.zeros(20))
    with pytest.raises(torchmc.SamplingError, match="same point"):
        estimate(density, method, reference=Normal(0.0, 1.0))


@pytest.mark.parametrize("method", ["mclmc", kernels.SGLD(1e-4, batch_size=5)])
def test_approximate_draws(method):
    target = regression(2, 20).target
    draws = quietly(target, method)
    with pytest.raises(ValueError, match="must be exact"):
        estimate(target, "bridge", draws=draws)
    with pytest.raises(ValueError, match="must be exact"):
        torchmc.normalizer_ratio(target, target, draws)


def test_ratios_that_would_mislead():
    whole, draws = gaussian().target, torch.randn(500, 2)
    half = torchmc.Density(whole.log_prob, torch.ones(2), constraints.positive)
    with pytest.raises(ValueError, match="exclude values"):
        torchmc.normalizer_ratio(whole, half, draws.abs())
    noisy = torchmc.Density(lambda x: whole.log_prob(x) + torch.randn(()), torch.zeros(2))
    with pytest.raises(torchmc.SamplingError, match="same point"):
        torchmc.normalizer_ratio(noisy, whole, draws)
    results = [estimate(Line(n).target(), "importance", reference="laplace") for n in (5, 6)]
    with pytest.raises(ValueError, match="same data"):
        torchmc.bayes_factor(*results)


@pytest.mark.parametrize("reference", ["prior", Normal(0.0, 1.0), torch.zeros(0, 3)], ids=str)
def test_an_rbm_takes_only_data_as_its_reference(reference):
    with pytest.raises(TypeError, match="some examples"):
        estimate(torchmc.RBM(3, 2), reference=reference)
