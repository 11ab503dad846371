import math

import arviz
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchmc import diagnostics
from torchmc.diagnostics import weights


def pareto(shape, count):
    return -shape * torch.rand(count, dtype=torch.float64).log()


@pytest.mark.parametrize("shape", [0.2, 0.5, 0.9])
def test_the_shape_of_a_pareto_tail_is_found(shape):
    assert diagnostics.pareto_k(pareto(shape, 10**6)) == pytest.approx(shape, abs=0.12)


@pytest.mark.skipif(not hasattr(arviz, "psislw"), reason="needs ArviZ 0")
@pytest.mark.parametrize("spread", [0.5, 3.0])
def test_smoothing_agrees_with_arviz(spread):
    logs = spread * torch.randn(4000, dtype=torch.float64)
    expected, k = arviz.psislw(logs.numpy().copy())
    assert diagnostics.pareto_k(logs) == pytest.approx(float(k), abs=1e-6)
    found = diagnostics.pareto_smoothed(logs.numpy() + 1000).log_softmax(0)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_equal_weights_have_no_tail_and_zeros_count_for_nothing():
    logs = torch.tensor([0.0, -math.inf]).repeat(100)
    assert diagnostics.weight_ess(logs) == pytest.approx(100)
    assert math.isnan(diagnostics.pareto_k(logs))
    assert torch.equal(diagnostics.pareto_smoothed(logs), logs.double())
    assert weights.collapse(logs.double()) is None
    assert diagnostics.weight_ess(logs[1::2]) == 0


def test_a_heavy_tail_in_the_last_digits_is_no_fault():
    logs = (1e-4 * pareto(0.9, 10_000).exp()).log1p()
    assert diagnostics.pareto_k(logs) > 0.7
    assert weights.collapse(logs) is None


@pytest.mark.parametrize("logs", [[], [0.0, math.nan], [0.0, math.inf]])
def test_weights_that_mean_nothing_are_refused(logs):
    with pytest.raises(ValueError, match="log_weights"):
        diagnostics.weight_ess(logs)


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=20).filter(any),
    st.integers(1, 50),
    st.floats(0, 1, exclude_max=True),
)
def test_systematic_resampling_is_within_one_of_each_share(counts, size, offset):
    shares = torch.tensor(counts).double() / sum(counts)
    copies = weights.systematic(shares, size, offset).bincount(minlength=len(counts))
    assert ((copies - size * shares).abs() < 1 + 1e-9).all()
    assert not copies[shares == 0].any()
