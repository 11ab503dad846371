"""A kernel that is compiled makes the moves of one that is not."""

import logging

import pytest
import torch
from torch import nn

import torchmc
from tests.sampling.common import Line
from torchmc import kernels
from torchmc.sampling.chains import Chains
from torchmc.targets.target import Target

KERNELS = {
    "nuts": kernels.NUTS(),
    "deep nuts": kernels.NUTS(step_size=0.002, max_depth=7),
    "hmc": kernels.HMC(metric="low_rank", estimator="fisher"),
    "mala": kernels.MALA(metric="dense"),
    "mams": kernels.MAMS(),
    "mclmc": kernels.MCLMC(),
    "blocks": kernels.Cycle(kernels.NUTS().on("0.weight", "2.*"), kernels.MAMS().on("0.bias")),
}


def pair(problem, kernel):
    position = problem.start()[0] + 0.1 * torch.randn(3, problem.space.dim).to(problem.start()[0])
    fused, plain = Target(problem, 3), Target(problem, 3, compile=False)
    fused.fuse()
    plain.stop_tracing("to compare")
    return [Chains(kernel, target, position, 0, 30) for target in (fused, plain)]


def assert_same_step(fused, plain):
    torch.testing.assert_close(fused.advance(), plain.advance(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(fused.state.position, plain.state.position, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", KERNELS)
def test_each_transition(name, device, caplog):
    line = Line(40, device)
    line.model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)).to(device).double()
    fused, plain = pair(line.target(), KERNELS[name])
    with caplog.at_level(logging.DEBUG, "torchmc"):
        for step in range(23):
            if step in (0, 1, 21, 22):  # Before and after a metric is estimated.
                plain.load_state_dict(fused.state_dict())
                assert_same_step(fused, plain)
            else:
                fused.advance()
    assert fused.target._pieces._pieces
    assert "in Python" not in caplog.text


def test_an_operation_that_fails_within_a_trajectory():
    def log_prob(x):
        return torch.linalg.inv(x.relu().diag()).diagonal().log().sum() * -2 - x.sum()

    density = torchmc.Density(log_prob, torch.full((2,), 0.5, dtype=torch.float64))
    fused, plain = pair(density, kernels.HMC(step_size=1.0, steps=3))
    for _ in range(10):
        assert_same_step(fused, plain)
    assert fused.target.autograd.failures
