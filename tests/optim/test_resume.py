import copy
import io
import pickle

import pytest
import torch
from torch import distributions as dist

import torchmc
from tests.optim.test_posterior import mixture
from tests.problems import assert_identical, build, each_sampler, flat, network, train


def through_disk(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@each_sampler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stop", [0, 5, 21])
def test_resume_is_exact_and_takes_its_settings_from_the_checkpoint(cls, dtype, stop, device):
    model = network().to(device, dtype)
    sampler = build(cls, model, temperature=0.7, prior=dist.Normal(0.1, 0.3), anchored=True)
    train(model, sampler, stop)
    saved = through_disk({"model": model.state_dict(), "sampler": sampler.state_dict()})
    kept = copy.deepcopy(saved)
    train(model, sampler, 20)

    resumed = network(seed=5).to(device, dtype)
    successor = build(cls, resumed, lr=0.5, num_data=3, seed=9)
    train(resumed, successor, 1)
    resumed.load_state_dict(saved["model"])
    successor.load_state_dict(saved["sampler"])
    train(resumed, successor, 20)
    assert_identical([flat(resumed), successor.state_dict()], [flat(model), sampler.state_dict()])
    assert_identical(saved, kept)


@pytest.mark.parametrize(
    "prior",
    [
        lambda: dist.StudentT(4.0, 0.0, 0.5),
        mixture,
        lambda: dist.TransformedDistribution(dist.Laplace(0, 1), dist.AffineTransform(0.0, 2.0)),
    ],
)
def test_resume_under_other_priors(prior):
    model = network()
    sampler = build(torchmc.SGHMC, model, prior=prior())
    train(model, sampler, 5)
    resumed = copy.deepcopy(model)
    successor = build(torchmc.SGHMC, resumed, prior=prior())
    successor.load_state_dict(through_disk(sampler.state_dict()))
    train(model, sampler, 5)
    train(resumed, successor, 5)
    assert_identical(flat(resumed), flat(model))


@each_sampler
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_as_the_original_does(cls, clone):
    model = network().bfloat16()
    sampler = build(cls, model)
    torchmc.record(model, sampler, burn_in=0, thin=1)
    train(model, sampler, 9)
    twin, twin_sampler = clone((model, sampler))
    train(model, sampler, 20)
    train(twin, twin_sampler, 20)
    assert_identical([flat(twin), twin_sampler.state_dict()], [flat(model), sampler.state_dict()])


def test_the_users_load_hooks_see_the_state():
    model = network()
    sampler = build(torchmc.SGHMC, model)
    train(model, sampler, 1)
    successor = build(torchmc.SGHMC, network())
    seen = []
    successor.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    successor.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    successor.load_state_dict(sampler.state_dict())
    assert seen == [4, 4]


def test_a_state_that_does_not_belong_is_refused():
    model = network()
    sampler = build(torchmc.SGHMC, model)
    train(model, sampler, 1)
    newer = sampler.state_dict()
    newer["param_groups"][0]["format"] += 1
    wider = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 3))
    for receiver, saved, message in [
        (sampler, torch.optim.SGD(model.parameters()).state_dict(), "not a torchmc sampler"),
        (sampler, build(torchmc.SGLD, model).state_dict(), "saved by SGLD"),
        (sampler, newer, "Upgrade"),
        (build(torchmc.SGHMC, wider), sampler.state_dict(), "another model"),
        (build(torchmc.SGHMC, model, prior=mixture()), sampler.state_dict(), "Normal prior"),
    ]:
        before = copy.deepcopy(receiver.state_dict())
        with pytest.raises(ValueError, match=message):
            receiver.load_state_dict(saved)
        assert_identical(receiver.state_dict(), before)
