import copy

import pytest
import torch
from torch.distributions import Laplace

import torchmc
from tests.problems import assert_identical, backward, build, each_sampler, flat, network, train


@each_sampler
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("steps", [0, 7, 23])
def test_a_bad_gradient_is_named_and_changes_nothing(cls, bad, steps):
    model, twin = network(), network()
    sampler, unbroken = (
        build(cls, [{"params": m[0]}, {"params": m[2].named_parameters("head")}])
        for m in (model, twin)
    )
    train(model, sampler, steps)
    weights, state = flat(model), copy.deepcopy(sampler.state_dict())
    backward(model, sampler)
    model[2].bias.grad[1] = bad
    with pytest.raises(torchmc.SamplingError, match=rf"'head.bias'.* step {steps + 1}\b"):
        sampler.step()
    assert_identical([flat(model), sampler.state_dict()], [weights, state])

    train(model, sampler, 10)
    train(twin, unbroken, steps + 10)
    assert_identical(flat(model), flat(twin))


def test_unnamed_parameters_are_described_and_record_lends_them_names():
    model = network()
    sampler = build(torchmc.SGLD, model.parameters(), prior=Laplace(0.0, 1.0))
    backward(model, sampler)
    model[2].weight.grad[0] = torch.nan
    with pytest.raises(torchmc.SamplingError, match=r"parameter 2 of group 0 \(shape \[3, 6\]\)"):
        sampler.step()
    torchmc.record(model, sampler, burn_in=0, thin=1)
    with pytest.raises(torchmc.SamplingError, match=r"'2\.weight'"):
        sampler.step()


@each_sampler
@pytest.mark.parametrize("moment", ["step", "draw", "checkpoint"])
def test_on_a_device_the_step_is_skipped_and_the_error_comes_later(cls, moment, device):
    model = network().to(device)
    sampler = build(cls, model)
    train(model, sampler, 7)
    sampler._plan.on_host = False  # As on a GPU, where a step may not look.
    weights, state = flat(model), copy.deepcopy(sampler.state_dict()["state"])
    backward(model, sampler)
    model[0].bias.grad[0] = torch.nan
    sampler.step()
    assert_identical([flat(model), dict(enumerate(sampler.state.values()))], [weights, state])

    if moment == "draw":
        torchmc.record(model, sampler, burn_in=0, thin=5)
    later = {
        "step": lambda: train(model, sampler, 50),
        "draw": lambda: train(model, sampler, 10),
        "checkpoint": sampler.state_dict,
    }
    with pytest.raises(torchmc.SamplingError, match=r"'0\.bias'.* step 8"):
        later[moment]()
    assert flat(model).isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_fault_on_one_device_stops_the_other(culprit):
    params = [torch.zeros(3, device=name, requires_grad=True) for name in ("cpu", "cuda")]
    sampler = build(torchmc.SGLD, params)
    params[culprit].grad = torch.full_like(params[culprit], torch.nan)
    with pytest.raises(torchmc.SamplingError):
        sampler.step()
    assert not any(param.any() for param in params)


def test_a_forgotten_backward_is_noticed():
    with pytest.warns(torchmc.SamplingWarning, match="backward"):
        build(torchmc.SGLD, network()).step()


def test_an_unused_parameter_whose_prior_should_be_in_the_loss_is_refused():
    model = network()
    model.spare = torch.nn.Parameter(torch.zeros(2))
    with pytest.raises(torchmc.SamplingError, match=r"'spare'.*no prior"):
        train(model, build(torchmc.SGLD, model, prior="in_loss"), 1)
