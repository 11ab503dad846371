"""The conversions in docs/convention.md and docs/migrating.md.

On a Gaussian, two Langevin samplers agree if the mean of many chains takes the same path from the
same start, and their variance settles at the same value.
"""

import math
import re
from pathlib import Path

import pytest
import torch

import torchmc
from tests.test_docs import run

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parent.parent / "docs/migrating.md"
N, CHAINS, STEPS, START = 50, 20_000, 500, 3.0
STD = N**-0.5
"""The posterior's, as U = N·θ²/2. Each element of θ is a chain."""


def moments(path):
    return torch.stack([torch.stack([theta.mean(), theta.std()]) for theta in path]) / STD


def start():
    return torch.full((CHAINS,), START * STD)


def stepped(build, scale=1.0):
    theta = start().requires_grad_()
    optimizer = build([theta])
    for _ in range(STEPS):
        theta.grad = scale * theta.detach()
        optimizer.step()
        yield theta.detach()


def assert_same(path, sampler, **options):
    ours = moments(stepped(lambda p: sampler(p, num_data=N, prior="in_loss", **options)))
    theirs = moments(path)
    # The noise is 0.01. The rest is for the velocities' starts, and for the Euler steps' bias.
    torch.testing.assert_close(theirs[:, 0], ours[:, 0], atol=0.08, rtol=0)
    torch.testing.assert_close(theirs[-100:, 1].mean(), ours[-100:, 1].mean(), atol=0, rtol=0.03)


def euler(keep, pull, variance):
    """v ← keep·v − pull·∇U + N(0, variance); θ ← θ + v."""
    theta, velocity = start(), 0.0
    for _ in range(STEPS):
        velocity = keep * velocity - pull * N * theta + variance**0.5 * torch.randn(CHAINS)
        yield (theta := theta + velocity)


def test_the_papers_steps():
    eps, eta, alpha = 1e-3, 6e-5, 0.1
    assert_same(euler(0, eps / 2, eps), torchmc.SGLD, lr=N * eps / 2)
    assert_same(euler(1 - alpha, eta, 2 * alpha * eta), torchmc.SGHMC, lr=N * eta, momentum=0.9)
    lr, beta, cold = 3e-3, 0.9, 0.25
    path = euler(beta, h2 := lr / N, h2 * 2 * (1 - beta) * cold)
    assert_same(path, torchmc.SGHMC, lr=lr, momentum=beta, temperature=cold)


@pytest.mark.parametrize("scale", [1, N], ids=["mean", "sum"])
@pytest.mark.parametrize("method", ["sgld", "sghmc", "sgnht", "baoa"])
def test_posteriors(method, scale):
    import posteriors

    sigma, temperature = 0.7, 0.8 * scale / N
    eps = 0.02 / scale if method == "sgld" else 0.035 / scale**0.5
    s = eps / sigma**2
    alpha = 0.15 / s
    theirs = {"alpha": alpha, "sigma": sigma, "momenta": 0.0}
    if method == "sgld":
        theirs, ours = {}, {"lr": eps * scale}
    elif method == "baoa":
        momentum = math.exp(-alpha * s)
        ours = {"lr": eps * s * (1 + momentum) / 2 * scale, "momentum": momentum}
    else:
        ours = {"lr": eps * s * scale, "momentum": 1 - alpha * s}

    def path():
        transform = getattr(posteriors.sgmcmc, method).build(
            lambda theta, _: (-scale * theta.square().sum() / 2, torch.zeros(())),
            lr=eps,
            temperature=temperature,
            **theirs,
        )
        state = transform.init(start())
        for _ in range(STEPS):
            state, _ = transform.update(state, None)
            if method == "sgnht":  # Only the nominal friction converts, so it is held there.
                state.xi.fill_(alpha)
            yield state.params

    sampler = torchmc.SGLD if method == "sgld" else torchmc.SGHMC
    assert_same(path(), sampler, temperature=0.8, **ours)


@pytest.mark.parametrize("scale", [1, N], ids=["mean", "sum"])
@pytest.mark.parametrize(("lr", "friction"), [(0.02, 0.0), (3e-3, 0.1)])
def test_torch_sgld(lr, friction, scale):
    import torch_sgld

    theirs = {"lr": lr / scale, "momentum": friction, "temperature": 0.8 * scale / N}
    # Half of the curvature is the prior's.
    path = stepped(lambda p: torch_sgld.SGLD(p, weight_decay=scale / 2, **theirs), scale / 2)
    sampler, ours = (torchmc.SGHMC, {"momentum": 1 - friction}) if friction else (torchmc.SGLD, {})
    assert_same(path, sampler, lr=lr, temperature=0.8, **ours)


def test_the_peers_examples_run_and_pyros_density_is_ours():
    import posteriors
    import pyro
    import torch_sgld

    names = run(PAGE, {"posteriors": posteriors, "torch_sgld": torch_sgld, "pyro": pyro})
    x, y, draws = names["x"], names["y"], names["draws"]
    names |= {"loader": [(x, y)], "dist": pyro.distributions}
    for block in re.findall(
        r"^```py\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE
    ):
        if "hamiltorch" not in block:
            exec(block, names)
    for name, theirs in names["mcmc"].get_samples(group_by_chain=True).items():
        assert theirs.shape[1:] == draws[name].shape[1:]
        error = torchmc.diagnostics.mcse(theirs).hypot(torchmc.diagnostics.mcse(draws[name]))
        assert ((theirs.mean((0, 1)) - draws.mean(name)).abs() < 4.5 * error).all()
    point = {name: draws[name][0, 0] for name in draws.names}
    trace = pyro.poutine.trace(pyro.condition(names["regression"], point)).get_trace(x, y)
    torch.testing.assert_close(trace.log_prob_sum(), names["log_prob"](point))
