"""`torchmc.backends.noise` as a loop that vectorises: no branches and no calls into libm."""

import math
from typing import Any

import numba
import numpy as np
from numpy import float32, int32, uint32, uint64

from torchmc.backends.cpu.loops import interleaved
from torchmc.backends.noise import KEY_INCREMENTS, LANES, MULTIPLIERS, ROUNDS, WORD

_scalar = numba.njit(fastmath={"contract"}, error_model="numpy", forceinline=True)

# Taylor coefficients, highest power first, enough for float32 on the ranges used below.
_ATANH = tuple(float32(1 / k) for k in (9, 7, 5, 3, 1))
_SINE = tuple(float32((-1) ** (k // 2) / math.factorial(k)) for k in (11, 9, 7, 5, 3, 1))
_COSINE = tuple(float32((-1) ** (k // 2) / math.factorial(k)) for k in (12, 10, 8, 6, 4, 2, 0))


@_scalar
def philox(a: uint64, b: uint64, c: uint64, d: uint64, key: uint64) -> tuple[uint32, ...]:
    """Words ride in the low half of 64-bit lanes, which is where vector multiplies read them."""
    low, high = key, key >> uint64(32)
    for _ in range(ROUNDS):
        first = (a & uint64(WORD)) * uint64(MULTIPLIERS[0])
        second = (c & uint64(WORD)) * uint64(MULTIPLIERS[1])
        a, b = (second >> uint64(32)) ^ b ^ low, second
        c, d = (first >> uint64(32)) ^ d ^ high, first
        low, high = low + uint64(KEY_INCREMENTS[0]), high + uint64(KEY_INCREMENTS[1])
    return uint32(a), uint32(b), uint32(c), uint32(d)


@_scalar
def _polynomial(x: float32, coefficients: tuple[float32, ...]) -> float32:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@_scalar
def _log(x: float32, over: float32) -> float32:
    """With x = m · 2^e and m within a factor 1.5 of y, log(m / y) = 2 atanh((m − y) / (m + y))."""
    bits = float32(x).view(int32)
    exponent = int32(int32(bits - float32(over).view(int32) + (1 << 22)) >> 23)
    mantissa = int32(bits - (exponent << 23)).view(float32)
    ratio = (mantissa - over) / (mantissa + over)
    atanh = ratio * _polynomial(ratio * ratio, _ATANH)
    return float32(exponent) * float32(math.log(2)) + float32(2) * atanh


@_scalar
def box_muller(radial: uint32, angular: uint32) -> tuple[float32, float32]:
    """The angle is doubled from one within π/2 of zero, where short series suffice."""
    radius = np.sqrt(float32(-2) * _log(float32(radial) + float32(0.5), float32(2.0**32)))
    half = float32(int32(angular)) * float32(math.pi * 2.0**-32)
    sine, cosine = half * _polynomial(half * half, _SINE), _polynomial(half * half, _COSINE)
    twice = float32(2) * radius * sine
    return radius - twice * sine, twice * cosine


@_scalar
def _logistic(word: uint32) -> float32:
    return _log(float32(word) + float32(0.5), float32(uint32(~word)) + float32(0.5))


@_scalar
def _words(index: int, key: uint64, step: int, stream: int) -> tuple[uint32, ...]:
    return philox(uint64(index), uint64(stream), uint64(step & WORD), uint64(step >> 32), key)


@_scalar
def _column(lane: int, tile: Any, first: int, key: uint64, step: int, stream: int) -> None:
    a, b, c, d = _words(first + lane, key, step, stream)
    tile[lane], tile[lane + LANES] = box_muller(a, b)
    tile[lane + 2 * LANES], tile[lane + 3 * LANES] = box_muller(c, d)


@_scalar
def _logistic_column(lane: int, tile: Any, first: int, key: uint64, step: int) -> None:
    a, b, c, d = _words(first + lane, key, step, 0)
    tile[lane], tile[lane + LANES] = _logistic(a), _logistic(b)
    tile[lane + 2 * LANES], tile[lane + 3 * LANES] = _logistic(c), _logistic(d)


@numba.njit(cache=True)
def fill(tile: Any, start: int, key: uint64, step: int, stream: int) -> None:
    """Write the tile of normals that begins at element `start`."""
    interleaved(LANES, _column, (tile, start // 4, key, step, stream))


@numba.njit(cache=True)
def fill_logistic(tile: Any, start: int, key: uint64, step: int) -> None:
    interleaved(LANES, _logistic_column, (tile, start // 4, key, step))
