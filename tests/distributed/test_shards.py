"""FSDP2. The jobs run on three ranks and on four, which leaves some shards uneven or empty."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributions import Gamma, Laplace, Normal

import torchmc
from tests.distributed.launch import assert_all_raised, launch
from tests.problems import assert_gaussian, build, coast

pytestmark = pytest.mark.slow

CASES = {
    "sgld": (torchmc.SGLD, {"prior": Laplace(0.0, 1.0), "anchored": True}),
    "psgld": (torchmc.PSGLD, {"anchored": True}),
    "sghmc": (torchmc.SGHMC, {"prior": torchmc.HierarchicalNormal(Gamma(2.0, 2.0))}),
    "sgnht": (torchmc.SGNHT, {}),
}
ROWS = torch.randn(48, 41, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.fixture(scope="module", params=[3, 4])
def ran(request, tmp_path_factory):
    return launch(__name__, request.param, tmp_path_factory.mktemp("ranks"))


def model_for(size, seed=0, mesh=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(40, 131), nn.Tanh(), nn.Linear(131, 1)).double()
    if size > 1:
        mesh = mesh or init_device_mesh("cpu", (size,))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def backward(model, rank, size):
    model.zero_grad()
    rows = ROWS[rank::size]
    (model(rows[:, :-1]) - rows[:, -1:]).square().mean().backward()


def run(model, sampler, rank, size, until):
    while sampler.steps_taken < until:
        backward(model, rank, size)
        sampler.step()


def values(draws):
    return {name: draws[name] for name in draws.names}


def chain(case, rank=0, size=1, mesh=None):
    cls, options = CASES[case]
    model = model_for(size, mesh=mesh)
    sampler = build(cls, model, 1e-4, seed=5 + rank, **options)
    draws = torchmc.record(model, sampler, burn_in=0, thin=10)
    run(model, sampler, rank, size, until=200)
    return values(draws), sampler.heating


def job_chains(rank, size, folder):
    return {case: chain(case, rank, size) for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_the_chain_is_the_same_for_any_number_of_ranks(ran, case):
    first, *others = (result[case] for result in ran["chains"])
    torch.testing.assert_close(first, chain(case))
    assert others == [({}, first[1])] * len(others)


def job_hybrid(rank, size, folder):
    mesh = init_device_mesh(
        "cpu", (2, 2) if size == 4 else (size, 1), mesh_dim_names=("replicate", "shard")
    )
    return chain("sgnht", rank, size, mesh)


def test_shards_may_be_replicated_too(ran):
    torch.testing.assert_close(ran["hybrid"][0], chain("sgnht"))


def hot_direction(size):
    """All the noise lies along one direction, which every shard has a part of."""
    model = nn.Linear(1000, 4, bias=False)
    model = fully_shard(model, mesh=init_device_mesh("cpu", (size,))) if size > 1 else model
    sampler, generator = build(torchmc.SGLD, model, num_data=1), torch.Generator().manual_seed(0)
    coast(sampler, 1)
    sampler.expect_equilibrium()
    with pytest.warns(torchmc.SamplingWarning, match="one direction") as caught:  # noqa: PT031
        for _ in range(400):
            model.weight.grad.fill_(2 * torch.randn((), generator=generator).item())
            sampler.step()
    return str(caught[0].message)


def job_heat(rank, size, folder):
    return hot_direction(size)


def test_a_hot_direction_is_measured_across_the_shards(ran):
    assert set(ran["heat"]) == {hot_direction(1)}


def job_noise(rank, size, folder):
    model = fully_shard(nn.Linear(5000, 6, bias=False), mesh=init_device_mesh("cpu", (size,)))
    nn.init.zeros_(model.weight)
    coast(build(torchmc.SGLD, model, 0.5, num_data=1), 1)
    return model.weight.detach().full_tensor()


def test_shards_get_independent_noise(ran):
    noise = ran["noise"][0]
    assert_gaussian(noise.T, 0.0, 1.0)
    assert noise.corrcoef().fill_diagonal_(0).abs().max() < 4.5 / 5000**0.5


def resumed(case, rank, size, folder):
    cls, options = CASES[case]
    for seed, until in ((0, 35), (1, 200)):
        model = model_for(size, seed)
        sampler = build(cls, model, 1e-4, seed=5 + seed, **options)
        draws = torchmc.record(model, sampler, burn_in=0, thin=10, path=folder / "draws")
        if not seed:
            run(model, sampler, rank, size, until=15)
        weights, state = get_state_dict(model, sampler)
        (dcp.load if seed else dcp.save)({"model": weights, "sampler": state}, checkpoint_id=folder)
        if seed:
            set_state_dict(model, sampler, model_state_dict=weights, optim_state_dict=state)
        run(model, sampler, rank, size, until)
    return values(draws)


def job_resumed(rank, size, folder):
    return {case: resumed(case, rank, size, folder / case) for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_a_distributed_checkpoint_resumes_it_exactly(ran, case):
    torch.testing.assert_close(ran["resumed"][0][case], ran["chains"][0][case][0], rtol=0, atol=0)


def tuned(rank=0, size=1, folder=None):
    """With a `folder`, through a checkpoint in the middle of a burst."""
    for seed, until in ((0, 35), (1, 100)) if folder else ((0, 100),):
        model = model_for(size, seed)
        sampler = build(torchmc.PSGLD, model, None, seed=5 + seed, warmup=100)
        if seed:
            weights, state = get_state_dict(model, sampler)
            dcp.load(saved := {"model": weights, "sampler": state}, checkpoint_id=folder)
            set_state_dict(
                model, sampler, model_state_dict=weights, optim_state_dict=saved["sampler"]
            )
        with warnings.catch_warnings(action="ignore", category=torchmc.SamplingWarning):
            run(model, sampler, rank, size, until)
        if folder and not seed:
            weights, state = get_state_dict(model, sampler)
            dcp.save({"model": weights, "sampler": state}, checkpoint_id=folder)
    return sampler.param_groups[0]["lr"]


def job_tuned(rank, size, folder):
    return tuned(rank, size), tuned(rank, size, folder)


def test_shards_tune_one_lr_and_resume_the_tuning(ran):
    (lr,) = {lr for pair in ran["tuned"] for lr in pair}
    assert lr == pytest.approx(tuned())


def job_nan(rank, size, folder):
    model = model_for(size)
    sampler = build(torchmc.SGLD, model)
    backward(model, rank, size)
    if rank == 1:
        model[0].weight.grad.to_local()[0, 0] = torch.nan
    sampler.step()


def test_a_nan_in_one_shard_stops_all(ran):
    assert_all_raised(ran["nan"], torchmc.SamplingError, "'0.weight' was NaN")


def job_exact(rank, size, folder):
    build(torchmc.HMC, model_for(size)).step(lambda: None)


def job_tensor_prior(rank, size, folder):
    build(torchmc.SGLD, [model_for(size)[0].bias], prior=Normal(torch.zeros(131), 1.0))


def job_predict(rank, size, folder):
    model = model_for(size)
    sampler = build(torchmc.SGLD, model)
    draws = torchmc.record(model, sampler, burn_in=0, thin=1)
    run(model, sampler, rank, size, until=2)
    if not rank:
        assert draws.using(model_for(1)).predict(ROWS[:, :-1]).var.gt(0).all()
        draws.predict(ROWS[:, :-1])


def test_what_cannot_be_sharded_is_refused(ran):
    assert_all_raised(ran["exact"], ValueError, "whole model on each rank")
    assert_all_raised(ran["tensor_prior"], ValueError, "anchored=True")
    assert_all_raised(ran["predict"][:1], ValueError, "draws.using")
