"""What can be known of the CUDA path without a GPU, and the check of host waits with one."""

import os
import subprocess
import sys

import pytest
import torch
from torch.distributions import Laplace, Normal

from tests.backends.compile_for_gpu import CASES
from tests.problems import backward, build, coast, each_sampler, network


def test_the_kernels_compile_for_sm_90():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.backends.compile_for_gpu"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    assert [line[0] for line in lines] == ["check", "update"] * len(CASES) + ["switch"] * 2
    assert {line[1] for line in lines} == {"90"}


@each_sampler
@pytest.mark.parametrize("family", [Normal, Laplace])
def test_a_step_neither_mixes_devices_nor_reads_a_value(cls, family):
    """The meta device refuses both."""
    params = [
        torch.zeros(5, 3, device="meta", dtype=dtype, requires_grad=True)
        for dtype in (torch.float32, torch.bfloat16)
    ]
    sampler = build(cls, params, prior=family(torch.zeros(3), torch.ones(3)))
    coast(sampler, 17)
    assert {t.device.type for state in sampler.state.values() for t in state.values()} == {"meta"}


@each_sampler
@pytest.mark.cuda
def test_a_step_does_not_wait_for_the_gpu(cls):
    model = network().cuda()
    sampler = build(cls, model)
    for step in range(20):
        backward(model, sampler)
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            sampler.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sampler.steps_taken == 20
