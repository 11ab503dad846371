import subprocess
import sys

import numpy as np
import pytest

from experiments.benchmarks.models import WORKLOADS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["mlp-1k", "resnet-18"])
def test_jax_runs_the_network_that_torch_runs(name):
    from experiments.benchmarks.jax_contenders import forward

    model, x, _ = WORKLOADS[name]()
    output = forward(model, lambda param: param.numpy(force=True), x.numpy())
    np.testing.assert_allclose(output, model(x).detach(), atol=1e-4)


def test_every_sampler_is_timed_beside_every_peer():
    command = [
        sys.executable,
        "-m",
        "experiments.benchmarks",
        "--models",
        "mlp-1k",
        "--rounds",
        "1",
    ]
    lines = subprocess.check_output(command, text=True).splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| mlp-1k")]
    assert [row[1] for row in rows] == ["SGLD", "PSGLD", "SGHMC", "SGNHT"] * 2
    assert all(float(cell) > 0 for row in rows for cell in row[2:])
