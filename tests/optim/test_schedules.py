import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import torchmc
from tests.optim.test_resume import through_disk
from tests.problems import assert_gaussian, build, coast, flat, network, train


def trace(make_scheduler, steps, lr=0.1):
    """Each group's (lr, temperature) at each step."""
    params = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    groups = [{"params": params[0]}, {"params": params[1], "lr": lr / 2, "temperature": 0.3}]
    sampler = build(torchmc.SGLD, groups, lr)
    scheduler = make_scheduler(sampler)
    rows = []
    for _ in range(steps):
        rows.append([(group["lr"], group["temperature"]) for group in sampler.param_groups])
        coast(sampler, 1)
        scheduler.step()
    return torch.tensor(rows, dtype=torch.float64)


@given(st.floats(0.51, 1), st.floats(1e-6, 0.09), st.integers(2, 40))
def test_polynomial_decay_runs_from_the_first_value_to_the_last(gamma, last, steps):
    rates = trace(
        lambda s: torchmc.PolynomialDecayLR(s, gamma=gamma, last_lr=last, steps=steps), steps
    )[..., 0]
    assert rates[[0, -1]].flatten().tolist() == pytest.approx([0.1, 0.05, last, last / 2])
    linear_in_t = rates[:, 0] ** (-1 / gamma)
    torch.testing.assert_close(linear_in_t.diff(), linear_in_t.diff()[0].expand(steps - 1))


def test_polynomial_decay_by_its_offset():
    rates = trace(lambda s: torchmc.PolynomialDecayLR(s, gamma=1, offset=2), 3)[:, 0, 0]
    assert rates.tolist() == pytest.approx([0.1, 0.1 * 2 / 3, 0.05])


def test_a_cycle_explores_without_noise_and_then_samples():
    rows = trace(lambda s: torchmc.CyclicalCosineLR(s, 10, exploration=0.7), 20)
    cosine = [0.05 * (1 + math.cos(math.pi * step / 10)) for step in range(10)]
    assert rows[:, 0, 0].tolist() == pytest.approx(cosine * 2)
    assert rows[:, :, 1].tolist() == ([[0, 0]] * 7 + [[1, 0.3]] * 3) * 2


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        (torchmc.PolynomialDecayLR, {"gamma": 0.5, "offset": 1}),
        (torchmc.PolynomialDecayLR, {}),
        (torchmc.PolynomialDecayLR, {"offset": 1, "steps": 10}),
        (torchmc.PolynomialDecayLR, {"last_lr": 1.0, "steps": 10}),
        (torchmc.CyclicalCosineLR, {"cycle_length": 10, "exploration": 1}),
    ],
)
def test_bad_schedules_are_refused(schedule, options):
    with pytest.raises(ValueError, match=r"must be|give either"):
        schedule(build(torchmc.SGLD, network()), **options)


@pytest.mark.parametrize("stop", [3, 9])
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_cyclical_run_resumes_exactly(stop, scheduler_first):
    model = network()
    sampler = build(torchmc.SGHMC, model, temperature=0.5)
    scheduler = torchmc.CyclicalCosineLR(sampler, 10)
    train(model, sampler, stop, scheduler)
    saved = through_disk([part.state_dict() for part in (model, sampler, scheduler)])
    train(model, sampler, 15, scheduler)

    resumed = network()
    resumed.load_state_dict(saved[0])
    sampler = build(torchmc.SGHMC, resumed)
    if scheduler_first:
        scheduler = torchmc.CyclicalCosineLR(sampler, 10)
    sampler.load_state_dict(saved[1])
    if not scheduler_first:
        scheduler = torchmc.CyclicalCosineLR(sampler, 10)
    scheduler.load_state_dict(saved[2])
    train(resumed, sampler, 15, scheduler)
    assert torch.equal(flat(resumed), flat(model))


def test_a_scheduler_that_also_moves_the_momentum_keeps_the_equilibrium():
    weights = torch.randn(100_000, requires_grad=True)
    sampler = build(torchmc.SGHMC, [weights], num_data=1)
    scheduler = lr_scheduler.OneCycleLR(sampler, max_lr=0.02, total_steps=200)
    for step in range(200):
        coast(sampler, 1)
        scheduler.step()
        if step % 40 == 39:
            assert_gaussian(weights, 0.0, 1.0)
