"""The minibatch samplers with a tuned or a tiny `lr`, and as kernels in cycles and on ladders."""

import copy
import pickle
import re
import warnings

import pytest
import torch
from torch import nn
from torch.distributions import Exponential, Normal, Uniform

import torchmc
from tests.problems import (
    Regression,
    assert_gaussian,
    assert_identical,
    build,
    coast,
    each_sampler,
    flat,
    network,
    train,
)
from tests.sampling.common import Line, quietly, run
from torchmc import SamplingError, kernels

slow = pytest.mark.slow
PROBLEM = Regression(400, scales=[1.0, 0.7])
MEAN, VARIANCE = PROBLEM.posterior(0, 1)
short_warm_up = pytest.mark.filterwarnings("ignore:a warm-up of 20 steps was too short")


def regression():
    model, likelihood = nn.Linear(2, 1, bias=False), torchmc.likelihoods.Gaussian(1.0)
    data = PROBLEM.x, PROBLEM.y
    return torchmc.Posterior(model, data, likelihood=likelihood, prior=Normal(0.0, 1.0))


def warnings_of(function, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*arguments, **options)
    return "\n".join(str(warning.message) for warning in caught)


@each_sampler
def test_an_lr_far_too_small_is_reported_once_with_one_that_is_neither_slow_nor_hot(cls):
    def recorded(lr):
        model = nn.ParameterList([MEAN.float()[None].clone()])
        torchmc.record(model, sampler := build(cls, model, lr, num_data=400), burn_in=0, thin=10)
        PROBLEM.run(sampler, [*model], 400, batch=20)

    (factor,) = re.findall(r"too small.* Try an lr (\S+) times", warnings_of(recorded, 1e-8))
    recorded(1e-8 * float(factor))


def test_a_schedule_that_rises_from_a_tiny_lr_is_no_small_lr():
    model = nn.Linear(3, 1)
    sampler = build(torchmc.SGLD, model, 1e-8)
    torchmc.record(model, sampler, burn_in=0, thin=10)
    torch.optim.lr_scheduler.LambdaLR(sampler, lambda step: 1e8)
    assert not warnings_of(coast, sampler, 250)


def test_a_slow_start_of_a_schedule_or_a_pull_of_the_prior_alone_is_no_small_lr():
    model = nn.Linear(3, 1)
    sampler = build(torchmc.SGLD, model, 1.0)
    torchmc.record(model, sampler, burn_in=0, thin=10)
    torch.optim.lr_scheduler.ConstantLR(sampler, 1e-8)
    assert not warnings_of(coast, sampler, 250)


@slow
@short_warm_up
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_in_half_precision_goes_on_tuning_as_the_original_does(clone):
    sampler = build(torchmc.PSGLD, model := network().bfloat16(), None, warmup=20)
    train(model, sampler, 9)
    twin, twin_sampler = clone((model, sampler))
    train(model, sampler, 15)
    train(twin, twin_sampler, 15)
    assert_identical([flat(twin), twin_sampler.state_dict()], [flat(model), sampler.state_dict()])


@each_sampler
@short_warm_up
def test_sparse_empty_scalar_and_unused_parameters_tune_the_lr_of_plain_ones(cls):
    def tuned(odd):
        torch.manual_seed(0)
        model = nn.Embedding(4, 3, sparse=odd)
        model.unused = nn.Parameter(torch.zeros(() if odd else 1))
        if odd:
            model.empty = nn.Parameter(torch.zeros(0, 2))
        sampler = build(cls, model, None, warmup=20)
        for step in range(20):
            sampler.zero_grad()
            model(torch.tensor([step % 4])).square().mean().backward()
            sampler.step()
        return sampler.param_groups[0]["lr"]

    assert tuned(odd=True) == pytest.approx(tuned(odd=False), rel=1e-4)


class Walled(nn.Linear):
    """The data pulls the first weight to 1."""

    def forward(self, x):
        return super().forward(x) + 0 * Exponential(1.0).log_prob(0.8 - self.weight[0, 0])


@pytest.mark.parametrize("batch_size", [pytest.param(10, marks=slow), 50])
def test_a_kernel_stops_where_the_density_is_zero(batch_size):
    line = Line()
    line.model = Walled(2, 1)
    with pytest.raises(SamplingError, match="density is zero") as caught:
        quietly(line.target(), kernels.SGLD(0.01, batch_size=batch_size), warmup=0, draws=300)
    assert caught.value.draws["weight"][:, :-1, 0, 0].max() < 0.8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"center": nn.Linear(2, 1)}, TypeError, "state_dict"),
        ({"center": {"weight": torch.ones(1, 2)}}, ValueError, r"\['bias'\] have none"),
        ({"center": {"weight": [[0.0, 3.0]], "bias": [0.0]}}, ValueError, "bounds of the prior"),
        ({"momentum": 1.0}, ValueError, "momentum"),
    ],
)
def test_a_kernels_bad_arguments_are_refused(options, error, message):
    target = Line().target(prior=Uniform(-2.0, 2.0))
    with pytest.raises(error, match=message):
        quietly(target, kernels.SGHMC(1e-4, batch_size=10, **options))


@slow
def test_a_bounded_prior_gets_its_jacobian():
    line = Line()
    line.model.unused = nn.Parameter(torch.zeros(1))
    target = line.target(prior={"unused": Uniform(2.0, 5.0), "[wb]*": Normal(0.0, 1.0)})
    kernel = kernels.Cycle(kernels.SGLD(2.0, batch_size=5).on("unused"), kernels.MALA().on("[wb]*"))
    draws = quietly(target, kernel, chains=1000, warmup=300, draws=1)
    assert_gaussian(draws["unused"][:, 0], 3.5, 0.75)


@slow
@pytest.mark.parametrize("cls", [kernels.PSGLD, kernels.SGHMC, kernels.SGNHT])
def test_on_a_ladder_lr_is_tuned_for_the_coldest_rung(cls):
    draws = quietly(regression(), cls(batch_size=10), rungs=4, chains=500, warmup=400, draws=1)
    assert_gaussian(draws["weight"][:, 0, 0], MEAN, VARIANCE, bias=0.15)


@slow
def test_on_a_ladder_the_hot_rungs_do_not_hide_the_heat():
    """It is 1 + lr·N/(2·batch) = 2, which the check of a single direction lets pass."""
    kernel = kernels.SGLD(0.05, batch_size=10)
    found = warnings_of(run, regression(), kernel, rungs=8, warmup=100, draws=200)
    (heating,) = re.findall(r"heats parameter 'weight' to (\S+) times", found)
    assert float(heating) == pytest.approx(1.75, abs=0.3)


@slow
def test_a_fixed_center_heats_no_rung():
    kernel = kernels.SGLD(0.1, batch_size=4, center={"weight": MEAN[None]})
    assert "heats" not in warnings_of(run, regression(), kernel, rungs=8, warmup=100, draws=200)


@slow
def test_in_a_cycle_the_heat_is_reported():
    kernel = kernels.Cycle(kernels.SGLD(0.02, batch_size=2).on("weight"), kernels.MALA().on("bias"))
    assert "heats" in warnings_of(run, Line().target(), kernel, warmup=100, draws=200)
