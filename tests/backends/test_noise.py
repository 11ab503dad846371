import math

import numpy as np
import pytest
import torch
from scipy import stats

from torchmc.backends import noise, normal_like
from torchmc.backends.cpu import noise as cpu_noise

# The known-answer vectors of Random123 for Philox4x32-10: counter, key, result.
VECTORS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((noise.WORD,) * 4, (noise.WORD,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def fused(size, key=1, step=1, stream=0):
    return normal_like([torch.empty(size)], [stream], key, step)[0]


@pytest.mark.parametrize(("counter", "key", "expected"), VECTORS)
def test_philox_gives_the_published_vectors(counter, key, expected):
    key = key[0] | key[1] << 32
    assert tuple(map(int, noise.philox(tuple(torch.tensor(counter)), key))) == expected
    assert cpu_noise.philox(*map(np.uint64, (*counter, key))) == expected


def test_polynomial_box_muller_is_accurate_up_to_the_extreme_words():
    edges = [0, 1, 2**30, 2**31 - 1, 2**31, 3 * 2**30, 2**32 - 200, 2**32 - 1]
    words = edges + np.random.default_rng(0).integers(2**32, size=40).tolist()
    for radial in words:
        radius = math.sqrt(-2 * math.log((np.float32(radial) + np.float32(0.5)) * 2.0**-32))
        for angular in words:
            angle = 2 * math.pi * angular / 2**32
            actual = cpu_noise.box_muller(np.uint32(radial), np.uint32(angular))
            expected = radius * math.cos(angle), radius * math.sin(angle)
            assert actual == pytest.approx(expected, abs=1e-6 * radius)


def test_noise_is_normal_far_into_the_tails():
    size = 1 << 25
    values = fused(size)
    assert stats.kstest(values[: 1 << 21].numpy(), "norm").pvalue > 1e-3
    assert abs(values.double().square().mean() - 1) < 4 * math.sqrt(2 / size)
    for threshold in (1, 2, 3, 4, 4.5):
        expected = size * stats.norm.sf(threshold)
        for count in ((values > threshold).sum(), (values < -threshold).sum()):
            assert abs(count - expected) < 4 * math.sqrt(expected)


def test_noise_is_independent_across_elements_steps_streams_and_keys():
    size = 1 << 20
    base = fused(size)
    others = [base.roll(lag) for lag in (1, 2, 64, 128, 192, 256, 4096)]
    others += [fused(size, step=2), fused(size, step=1 + 2**32), fused(size, stream=1)]
    others += [fused(size, key=2), fused(size, key=1 + 2**32)]
    for other in others:
        for power in (1, 2):
            correlation = np.corrcoef(base**power, other**power)[0, 1]
            assert abs(correlation) < 4 / math.sqrt(size)
