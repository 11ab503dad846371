"""What torch itself puts around a training loop."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Gamma, Normal
from torch.utils.data import DataLoader, TensorDataset

import torchmc
from tests.problems import X, Y, backward, build, each_sampler, flat, network, train
from tests.sampling import common


def plain(cls=torchmc.SGHMC, steps=20, model=None, **options):
    model = model or network()
    train(model, build(cls, model, **options), steps)
    return flat(model)


def test_a_grad_scaler_changes_nothing_and_its_skipped_steps_are_not_recorded(device):
    def run(scaler):
        model = network().to(device)
        sampler = build(torchmc.SGHMC, model)
        draws, skipped = torchmc.record(model, sampler, burn_in=0, thin=1), -20
        while sampler.steps_taken < 20:
            sampler.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = F.cross_entropy(model(X.to(device)), Y.to(device))
            scaler.scale(loss).backward()
            scaler.step(sampler)
            scaler.update()
            skipped += 1
        return draws["0.weight"], skipped

    scaled, skipped = run(torch.amp.GradScaler(device.type, init_scale=2.0**24))
    assert skipped > 0
    unscaled, _ = run(torch.amp.GradScaler(enabled=False))
    torch.testing.assert_close(scaled, unscaled, rtol=0, atol=1e-4)


def test_an_exact_sampler_refuses_a_scaled_gradient_but_not_a_call_of_its_closure():
    def closure(scale=1.0):
        loss = F.cross_entropy(model(X), Y)
        (scale * loss).backward()
        return loss

    sampler = build(torchmc.HMC, model := network(), 0.1)
    with pytest.raises(torchmc.SamplingError, match="GradScaler"):
        sampler.step(lambda: closure(2.0**16))
    for _ in range(3):
        assert sampler.step(closure).item() == pytest.approx(closure().item())


def test_a_loop_that_stays_inside_autocast_sees_each_new_weight():
    def run(outside):
        model = network()
        sampler = build(torchmc.SGLD, model, 0.05)
        with torch.autocast("cpu", enabled=outside):
            for _ in range(5):
                sampler.zero_grad()
                with torch.autocast("cpu"):
                    loss = F.cross_entropy(model(X), Y)
                loss.backward()
                sampler.step()
        return flat(model)

    assert torch.equal(run(outside=True), run(outside=False))


def test_bfloat16_weights_follow_the_float32_chain_and_are_stored_in_full(tmp_path):
    model = network().bfloat16()
    sampler = build(torchmc.SGHMC, model)
    draws = torchmc.record(model, sampler, burn_in=0, thin=20, path=tmp_path)
    train(model, sampler, 20)
    found = torch.cat([draws[name].flatten() for name in draws.names])
    expected = plain(model=network().bfloat16().float())
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-4)
    assert draws.predict(X).mean.shape == (64, 3)


@each_sampler
def test_accumulated_gradients_are_one_batch(cls):
    model = network()
    sampler = build(cls, model)
    for _ in range(20):
        sampler.zero_grad()
        for x, y in zip(X.chunk(4), Y.chunk(4), strict=True):
            (F.cross_entropy(model(x), y) / 4).backward()
        sampler.step()
    torch.testing.assert_close(flat(model), plain(cls))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_keeps_its_chain_and_its_names(backend):
    model = torch.compile(network(), backend=backend)
    sampler = build(torchmc.SGHMC, model)
    draws = torchmc.record(model, sampler, burn_in=0, thin=5)
    train(model, sampler, 20)
    torch.testing.assert_close(flat(model), plain())
    assert draws.names == [name for name, _ in network().named_parameters()]
    torch.testing.assert_close(draws.outputs(X)[0, -1], model(X))


def test_forked_workers_change_nothing_and_leave_the_store_alone(tmp_path):
    def run(path, **options):
        model = network().append(nn.Linear(3, 6000))  # Enough for the step to use threads.
        sampler = build(torchmc.SGHMC, model)
        draws = torchmc.record(model, sampler, burn_in=0, thin=1, path=path)
        for _ in range(3):
            for x, y in DataLoader(TensorDataset(X, Y), 16, **options):
                sampler.zero_grad()
                F.cross_entropy(model(x), y).backward()
                sampler.step()
        return draws["0.weight"]

    assert torch.equal(run(tmp_path, num_workers=2, multiprocessing_context="fork"), run(None))


def test_two_samplers_in_two_threads_are_as_if_alone(tmp_path):
    def job(seed, path):
        model = network(seed)
        prior = torchmc.HierarchicalNormal(Gamma(2.0, 2.0))
        sampler = build(torchmc.SGHMC, model, seed=seed, prior=prior)
        draws = torchmc.record(model, sampler, burn_in=0, thin=10, path=path)
        return lambda: train(model, sampler, 300) or draws["0.weight"]

    jobs = [job(seed, tmp_path / str(seed)) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        together = [future.result() for future in [pool.submit(job) for job in jobs]]
    assert all(map(torch.equal, together, [job(seed, None)() for seed in (1, 2)], strict=True))


@pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")
def test_two_calls_of_sample_in_two_threads_are_as_if_alone():
    def job(seed):
        options = {"likelihood": torchmc.likelihoods.Categorical(), "prior": Normal(0.0, 1.0)}
        target = torchmc.Posterior(network(seed), (X, Y), **options)
        return lambda: common.run(target, "mala", seed=seed, warmup=10, draws=10)["0.weight"]

    jobs = [job(1), job(2)]
    with ThreadPoolExecutor(2) as pool:
        together = [future.result() for future in [pool.submit(job) for job in jobs]]
    assert all(map(torch.equal, together, [job() for job in jobs], strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("limit", [0.05, 1 / 7])
def test_clipping_is_reported_once(dtype, limit):
    model = network().to(dtype)
    sampler = build(torchmc.SGLD, model)

    def run(steps):
        for _ in range(steps):
            rows = torch.randint(64, (16,))
            sampler.zero_grad()
            F.cross_entropy(model(X[rows].to(dtype)), Y[rows]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), limit)
            sampler.step()

    with pytest.warns(torchmc.SamplingWarning, match="norm is pinned at") as caught:
        run(500)
    assert [warning.filename for warning in caught] == [__file__]


def test_clipping_is_reported_if_it_binds_only_often_and_not_if_it_never_does():
    def run(limit):
        model = network()
        sampler = build(torchmc.SGLD, model)
        for _ in range(200):
            backward(model, sampler)
            torch._foreach_mul_([p.grad for p in model.parameters()], 20 ** torch.rand(()).item())
            nn.utils.clip_grad_norm_(model.parameters(), limit)
            sampler.step()

    run(100.0)
    with pytest.warns(torchmc.SamplingWarning, match="pinned at 0.7"):
        run(0.7)


def test_a_norm_that_is_steady_by_nature_is_not_taken_for_clipping():
    weights = torch.randn(10**6, requires_grad=True)
    sampler = build(torchmc.SGLD, [weights], 1e-5, num_data=1, prior="in_loss")
    for _ in range(200):
        weights.grad = weights.detach().clone()
        sampler.step()
    assert weights.grad.norm() == pytest.approx(1000, rel=0.01)
