import math

import arviz as az
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchmc import diagnostics


def autoregressive(chains, draws, columns, correlation, seed=0):
    x = np.random.default_rng(seed).normal(size=(chains, draws, columns))
    for t in range(1, draws):
        x[:, t] = correlation * x[:, t - 1] + math.sqrt(1 - correlation**2) * x[:, t]
    return x


FORMS = {
    "plain": lambda x: x,
    "float32": lambda x: x.astype("float32"),
    "ties": lambda x: np.round(2 * x),
    "binary": lambda x: (x > 0).astype("int32"),
    "heavy tails": lambda x: np.tan(x),
    "unmixed": lambda x: x + np.arange(len(x))[:, None, None],
    "unequal spreads": lambda x: x * (1 + np.arange(len(x)))[:, None, None],
}
PAIRS = {
    "rhat": (diagnostics.rhat, az.rhat),
    "bulk": (diagnostics.ess, az.ess),
    "tail": (lambda x: diagnostics.ess(x, "tail"), lambda x: az.ess(x, method="tail", prob=0.05)),
    "mean": (lambda x: diagnostics.ess(x, "mean"), lambda x: az.ess(x, method="mean")),
    "mcse": (diagnostics.mcse, az.mcse),
}


def assert_agrees(x):
    for name, (ours, theirs) in PAIRS.items():
        expected = [np.asarray(theirs(x[..., i])).item() for i in range(x.shape[-1])]
        np.testing.assert_allclose(ours(x), expected, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("draws", "correlation"), [(500, 0.9), (333, 0.3), (101, -0.7)])
def test_agreement_with_arviz(form, draws, correlation):
    assert_agrees(FORMS[form](autoregressive(4, draws, 6, correlation)))


@given(st.integers(2, 5), st.integers(4, 40), st.floats(-0.95, 0.99), st.integers(0, 99))
def test_agreement_on_short_chains(chains, draws, correlation, seed):
    assert_agrees(autoregressive(chains, draws, 2, correlation, seed))


def test_autocorrelation_and_its_time_match_theory(device):
    x = torch.tensor(autoregressive(4, 20_000, 2, 0.8), device=device)
    found = diagnostics.autocorrelation(x, lags=4).mean((0, 2))
    assert found.tolist() == pytest.approx([1, 0.8, 0.64, 0.512], abs=0.02)
    assert diagnostics.autocorrelation_time(x).tolist() == pytest.approx([9, 9], rel=0.1)
    assert diagnostics.rhat(x).device == x.device


def test_a_large_offset_costs_no_precision():
    """ArviZ is no oracle here, as its variance takes one pass."""
    x = autoregressive(4, 500, 3, 0.9)
    for ours, _ in PAIRS.values():
        np.testing.assert_allclose(ours(1e7 + x), ours(x), rtol=1e-4)


def test_bfmi_agrees_with_arviz():
    energy = autoregressive(3, 200, 1, 0.9)[..., 0]
    np.testing.assert_allclose(diagnostics.bfmi(energy), az.bfmi(energy))


def test_stuck_and_broken_chains_are_flagged_and_leave_other_columns_alone():
    x = torch.randn(4, 100, 5)
    x[:, :, 0], x[2, :, 1], x[1, 7, 2], x[0, 0, 3] = 0.1, 0.0, math.nan, math.inf
    for function, stuck in [(diagnostics.rhat, math.inf), (diagnostics.ess, 0)]:
        found = function(x)
        assert found[:2].tolist() == [stuck, stuck]
        assert found[2:4].isnan().all()
        assert found[4] == function(x[..., 4])


def test_one_chain_gets_a_split_rhat():
    x = torch.randn(1, 1000)
    assert diagnostics.rhat(x) < 1.01
    assert diagnostics.rhat(x + torch.linspace(0, 3, 1000)) > 1.2


def test_results_are_shaped_as_a_draw_across_chunks():
    x = torch.randn(2, 500, 30, 11)
    assert diagnostics.ess(x)[-1, -2] == pytest.approx(diagnostics.ess(x[:, :, -1, -2]))
    assert diagnostics.rhat(x[:, :, :0]).shape == (0, 11)


@pytest.mark.parametrize("shape", [(100,), (4, 3), (0, 10)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="chains, draws"):
        diagnostics.rhat(torch.randn(shape))
