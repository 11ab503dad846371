"""Enumeration, written apart from the code that it checks."""

import itertools

import torch
from scipy import stats


def all_states(count, values=(0.0, 1.0)):
    return torch.tensor([*itertools.product(values, repeat=count)], dtype=torch.float64)


def assert_drawn_from(draws, log_weights):
    """Independent rows of two values each, against weights in the order of `all_states`."""
    bits = (draws.reshape(len(draws), -1).cpu() > 0).long()
    codes = bits @ 2 ** torch.arange(bits.shape[1]).flip(0)
    found = torch.bincount(codes, minlength=len(log_weights)).double()
    expected = log_weights.softmax(0) * len(draws)
    assert found[expected == 0].sum() == 0
    common = expected >= 10
    found, expected = (torch.cat([t[common], t[~common].sum(0, True)]) for t in (found, expected))
    kept = expected > 0
    assert kept.sum() >= 4
    assert stats.chisquare(found[kept], expected[kept]).pvalue > 1e-4
