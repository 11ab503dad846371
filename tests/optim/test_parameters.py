"""Parameters of every kind, and the habits of `torch.optim`."""

import subprocess
import sys
import tracemalloc

import pytest
import torch
from torch import nn
from torch.distributions import Laplace, Normal
from torch.profiler import profile

import torchmc
from tests.problems import (
    assert_gaussian,
    assert_identical,
    backward,
    build,
    coast,
    each_sampler,
    flat,
    network,
    train,
)


@each_sampler
def test_frozen_parameters_never_move_whenever_they_are_frozen(cls):
    model = network()
    model[0].requires_grad_(False)
    sampler = build(cls, model)
    for frozen, free in [(model[0], model[2]), (model[2], model[0])] * 2:
        frozen.requires_grad_(False)
        free.requires_grad_(True)
        before = flat(frozen), flat(free)
        train(model, sampler, 4)
        assert torch.equal(flat(frozen), before[0])
        assert (flat(free) != before[1]).all()


@each_sampler
def test_a_parameter_listed_twice_counts_once(cls):
    once, twice = (torch.ones(5, requires_grad=True) for _ in range(2))
    coast(build(cls, [once]), 5)
    coast(build(cls, [twice, twice]), 5)
    assert_identical(twice, once)


def test_two_parameters_on_one_memory_are_refused():
    first = nn.Parameter(torch.zeros(2, 3))
    with pytest.raises(ValueError, match="same memory"):
        coast(build(torchmc.SGLD, [first, nn.Parameter(first.T)]), 1)


@each_sampler
def test_an_unused_parameter_follows_its_prior(cls):
    used, unused = (torch.zeros(size, requires_grad=True) for size in (1, 10_000))
    lr = 0.002 if issubclass(cls, torchmc.SGHMC) else 0.02
    sampler = build(cls, [used, unused], lr, num_data=4, prior=Normal(1.0, 0.5))
    used.grad = torch.zeros(1)
    for _ in range(800):
        sampler.step()
    assert unused.grad is None
    assert_gaussian(unused, 1.0, 0.25, bias=0.01)


@each_sampler
@pytest.mark.parametrize("prior", [Normal(0.0, 1.0), Laplace(0.0, 1.0)], ids=str)
def test_sparse_gradients_give_the_chain_of_dense_ones(cls, prior, device):
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = nn.Embedding(10, 3, sparse=sparse).to(device)
        sampler = build(cls, table, prior=prior)
        for _ in range(15):
            sampler.zero_grad()
            table(torch.tensor([1, 4, 4], device=device)).square().mean().backward()
            sampler.step()
        results.append(table.weight)
    torch.testing.assert_close(*results)


@each_sampler
@pytest.mark.parametrize("prior", [Normal(0.0, 1.0), Laplace(0.0, 1.0)], ids=str)
def test_any_layout_moves_as_a_contiguous_one(cls, prior, device):
    storage = torch.randn(4, 6, device=device)
    untouched = storage[:, 1::2].clone()
    odd = [
        torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last),
        torch.randn(3, 4, device=device).T,
        storage[:, ::2],
        torch.randn((), device=device),
        torch.randn(0, 3, device=device),
        torch.randn(3, device=device, dtype=torch.float64),
    ]
    plain = [x.clone(memory_format=torch.contiguous_format).requires_grad_() for x in odd]
    odd = [nn.Parameter(x) for x in odd]
    for params in (odd, plain):
        sampler = build(cls, params, lr=0.01, temperature=0, prior=prior)
        for _ in range(12):
            for param in params:
                param.grad = (param.detach() - 1).contiguous()
            sampler.step()
    torch.testing.assert_close(odd, plain)
    assert torch.equal(storage[:, 1::2], untouched)


@each_sampler
def test_the_model_may_be_converted_or_reloaded_during_the_run(cls):
    model = network()
    sampler = build(cls, model, lr=1e-6)
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.bfloat16):
        train(model.to(dtype), sampler, 4)
        for param in model.parameters():
            param.data.fill_(2.0)
        train(model, sampler, 1)
        assert (flat(model) - 2).abs().max() < 0.02


@each_sampler
def test_closures_hooks_and_added_groups(cls):
    model = network()
    sampler = build(cls, model[0].parameters())
    calls = []
    sampler.register_step_pre_hook(lambda *_: calls.append("before"))
    sampler.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        return backward(model, sampler)

    with torch.no_grad():
        assert sampler.step(closure) > 0
    assert calls == ["before", "closure", "after"]

    head = flat(model[2])
    sampler.add_param_group({"params": model[2].parameters(), "weight_decay": 0.1})
    train(model, sampler, 1)
    assert (flat(model[2]) != head).all()
    assert [group["step"] for group in sampler.param_groups] == [2, 2]


def test_a_cleared_state_starts_again():
    model = network()
    sampler = build(torchmc.SGHMC, model)
    train(model, sampler, 2)
    sampler.state.clear()
    train(model, sampler, 1)
    assert len(sampler.state_dict()["state"]) == 4


@each_sampler
def test_the_noise_depends_on_the_seed_alone(cls):
    def chain(seed, meddle=False):
        model = network()
        sampler = build(cls, model, seed=seed)
        if meddle:
            sampler.register_step_pre_hook(lambda *_: torch.rand(3).tolist() and None)
        before = torch.get_rng_state()
        train(model, sampler, 12)
        assert meddle or torch.equal(torch.get_rng_state(), before)
        return flat(model)

    assert torch.equal(chain(1), chain(1, meddle=True))
    assert torch.equal(chain(None), chain(None))
    assert (chain(1) != chain(2)).all()


def test_each_sampler_and_each_parameter_has_its_own_noise():
    params = [torch.zeros(100, requires_grad=True) for _ in range(3)]
    coast(build(torchmc.SGLD, params[:2], seed=None), 1)
    coast(build(torchmc.SGLD, params[2:], seed=None), 1)
    assert len(torch.cat(params).unique()) == 300


def test_import_is_light_and_leaves_the_generators_alone():
    code = """
import random, sys, numpy, torch
def states():
    return random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
before = states()
import torchmc
assert states() == before
assert not {"numba", "triton", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("cls", "buffers"), [(torchmc.SGLD, 0), (torchmc.SGHMC, 1)])
def test_what_is_allocated_at_the_size_of_the_model(cls, buffers):
    coast(build(cls, [torch.zeros(1, requires_grad=True)]), 1)  # Compiles.
    weights = torch.zeros(4_000_000, requires_grad=True)
    weights.grad = torch.zeros_like(weights)
    tracemalloc.start()
    with profile(profile_memory=True) as profiler:
        sampler = build(cls, [weights])
        for _ in range(60):
            sampler.step()
        outside_torch = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profiler.events())
    assert (allocated + outside_torch) / weights.nbytes == pytest.approx(buffers, abs=0.1)
