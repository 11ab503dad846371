import copy
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchmc
from tests.problems import X, build, each_sampler, network, train


def recorded(steps, cls=torchmc.SGLD, schedule=None, **options):
    """The draws, and the step at which each was taken."""
    model = network()
    sampler = build(cls, model)
    draws = torchmc.record(model, sampler, **options)
    history = []
    sampler.register_step_post_hook(lambda *_: history.append(model[0].bias.tolist()))
    train(model, sampler, steps, schedule and schedule(sampler))
    return draws, [history.index(row) + 1 for row in draws["0.bias"][0].tolist()]


@each_sampler
def test_burn_in_counts_from_the_end_of_the_warm_up(cls):
    warmup = 10 if cls is torchmc.PSGLD else 0
    draws, steps = recorded(warmup + 20, cls, burn_in=7, thin=4)
    assert steps == [warmup + 11, warmup + 15, warmup + 19]
    assert draws["0.weight"].shape == (1, 3, 6, 4)
    assert not draws["0.weight"].requires_grad
    torch.testing.assert_close(draws.weights, torch.full((1, 3), 1 / 3))


@given(st.integers(1, 9), st.integers(1, 3), st.integers(3, 48))
def test_keep_thins_evenly_over_the_whole_run(keep, thin, total):
    draws, steps = recorded(total, burn_in=0, thin=thin, keep=keep)
    assert min(keep / 2, total // thin) <= len(draws) <= keep
    assert steps == list(range(steps[0], total + 1, steps[0]))


def test_draws_are_weighted_by_their_step_size():
    draws, steps = recorded(
        8, schedule=lambda s: torchmc.PolynomialDecayLR(s, gamma=1, offset=1), burn_in=0, thin=2
    )
    expected = 1 / torch.tensor([steps])
    torch.testing.assert_close(draws.weights, expected / expected.sum())


def test_nothing_is_kept_at_temperature_zero():
    _, steps = recorded(20, schedule=lambda s: torchmc.CyclicalCosineLR(s, 10), burn_in=0, thin=1)
    assert steps == [9, 10, 19, 20]


def test_a_draw_predicts_with_the_buffers_that_it_had(device):
    model = network(batch_norm=True).to(device)
    sampler = build(torchmc.SGLD, model)
    draws = torchmc.record(model, sampler, burn_in=0, thin=2)
    expected = []
    for _ in range(4):
        train(model, sampler, 2)
        expected.append(copy.deepcopy(model).eval()(X.to(device)))
    torch.testing.assert_close(draws.outputs(X)[0], torch.stack(expected))
    assert draws["1.num_batches_tracked"].tolist() == [[2, 4, 6, 8]]
    assert draws["0.weight"].device.type == "cpu"


def test_what_never_changes_is_stored_once_and_outlives_the_model():
    model = network(batch_norm=True).eval()
    model[0].requires_grad_(False)
    sampler = build(torchmc.SGLD, model)
    draws = torchmc.record(model, sampler, burn_in=0, thin=1)
    train(model, sampler, 5)
    for name in ("0.weight", "1.running_mean"):
        assert len({id(snapshot[name]) for snapshot in draws._store.snapshots()}) == 1
    assert draws["0.weight"].shape == (1, 5, 6, 4)

    before = draws.outputs(X)
    model.load_state_dict(network(seed=3, batch_norm=True).state_dict())
    train(model, sampler, 1)
    assert torch.equal(draws.outputs(X)[0], torch.cat([before[0], model(X)[None]]))


def test_parameters_that_another_optimizer_moves_are_recorded_too():
    model = network()
    sampler, optimizer = build(torchmc.SGLD, model[2]), torch.optim.SGD(model[0].parameters())
    sampler.register_step_pre_hook(lambda *_: optimizer.step())
    draws = torchmc.record(model, sampler, burn_in=0, thin=1)
    train(model, sampler, 3)
    assert torch.equal(draws["0.weight"][0, -1], model[0].weight)
    assert draws.std("0.weight").all()


def test_half_precision_draws_are_the_master_weights():
    model = network().bfloat16()
    sampler = build(torchmc.SGLD, model)
    draws = torchmc.record(model, sampler, burn_in=0, thin=1)
    train(model, sampler, 2)
    assert torch.equal(draws["0.weight"][0, -1], sampler.state[model[0].weight]["master"])
    assert torch.equal(draws.outputs(X)[0, -1], model(X.bfloat16()))


def test_a_run_that_cannot_fit_is_refused_at_the_start():
    model = torch.nn.Linear(1000, 1000)
    with pytest.raises(ValueError, match=r"GB.*keep=.*thin="):
        torchmc.record(model, build(torchmc.SGLD, model), burn_in=0, thin=1, keep=10**8)


def test_a_run_without_a_cap_stops_before_memory_runs_out(monkeypatch):
    model = torch.nn.Linear(4, 2**20)
    sampler = build(torchmc.SGLD, model)
    draws = torchmc.record(model, sampler, burn_in=0, thin=1)
    free = lambda: SimpleNamespace(available=2e8 - len(draws) * 5 * 2**22)  # noqa: E731
    monkeypatch.setattr(psutil, "virtual_memory", free)
    sampler.register_step_pre_hook(lambda *_: model.bias.sum().backward())
    with pytest.raises(torchmc.SamplingError, match="keep="):
        [sampler.step() for _ in range(10)]
    assert 3 < len(draws) < 9


@pytest.mark.parametrize("options", [{"burn_in": -1}, {"thin": 0}, {"thin": 1.5}, {"keep": 0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        recorded(1, **({"burn_in": 0, "thin": 1} | options))


def test_the_model_must_be_the_samplers():
    model = network()
    with pytest.raises(ValueError, match="does not hold"):
        torchmc.record(network(), build(torchmc.SGLD, model), burn_in=0, thin=1)
    with pytest.raises(TypeError, match="SGD"):
        torchmc.record(model, torch.optim.SGD(model.parameters()), burn_in=0, thin=1)


def test_thinning_does_not_lock_onto_a_cycle():
    model = network()
    sampler = build(torchmc.SGLD, model)
    draws = torchmc.record(model, sampler, burn_in=5, thin=10)
    train(model, sampler, 200, torchmc.CyclicalCosineLR(sampler, 20))
    assert len(draws) == 4
