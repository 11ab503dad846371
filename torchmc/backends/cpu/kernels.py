"""The two passes, over a range of chunks. Both release the GIL.

numba compiles a version for each combination of dtypes and absent operands, without the dead
branches. A row of `chunks` is (tensor, start, stop, stream).
"""

from typing import Any

import numba
import numpy as np

from torchmc.backends.cpu.memory import narrow, pointer, widen
from torchmc.backends.cpu.noise import fill
from torchmc.backends.noise import TILE

_BLOCK = TILE
"""Elements whose noise is made at a time. Few, so that memory traffic overlaps the arithmetic."""


@numba.njit(cache=True, nogil=True)
def check(first: int, last: int, chunks: Any, gradients: Any, tag: Any) -> int:
    """The highest stream with a gradient that is not finite, or -1."""
    found = -1
    for chunk in range(first, last):
        tensor, start, stop, stream = chunks[chunk]
        if gradients[tensor] != 0:
            gradient = pointer(gradients, tensor, start, tag)
            finite = True
            for i in range(stop - start):
                finite &= np.isfinite(widen(gradient[i]))
            if not finite:
                found = max(found, stream)
    return found


@numba.njit(fastmath={"reassoc", "contract"}, forceinline=True)
def _accumulate(total: float, term: float) -> float:
    """The only addition that may be reordered, which lets sums vectorise.

    Were θ + (drift + noise) reordered too, a drift below θ's last digit would be rounded away.
    """
    return total + term


@numba.njit(fastmath={"contract"}, forceinline=True)
def _advance(
    size: int,
    normals: Any,
    scalars: Any,
    gradient: Any,
    weight: Any,
    master: Any,
    velocity: Any,
    scale: Any,
    center: Any,
    precision: Any,
) -> tuple[float, float]:
    kick, keep, noise, drift_before, drift_after, decay, mean, zero = scalars
    work = kinetic = zero
    for i in range(size):
        position = widen(weight[i])
        if master is not None:
            exact = master[i]
            position = exact if widen(narrow(exact, weight)) == position else position
        pull = (position if center is None else position - center[i]) - mean
        force = widen(gradient[i]) + decay * (pull if precision is None else pull * precision[i])
        before = zero if velocity is None else velocity[i]
        impulse = kick * (force if scale is None else force * scale[i])
        kicked = before - impulse
        after = keep * kicked + noise * normals[i]
        shift = drift_before * kicked + drift_after * after
        position += shift if scale is None else shift * scale[i]
        weight[i] = narrow(position, weight)
        if master is not None:
            master[i] = position
        if velocity is not None:
            velocity[i] = after
        work = _accumulate(work, -impulse * (kicked + before))
        kinetic = _accumulate(kinetic, kicked * kicked + before * before)
    return work, kinetic


@numba.njit(cache=True, nogil=True, error_model="numpy")
def update(
    first: int,
    last: int,
    step: int,
    coefficients: tuple[float, ...],
    key: np.uint64,
    chunks: Any,
    sums: Any,
    friction: Any,
    gradient_tag: Any,
    weight_tag: Any,
    gradients: Any,
    weights: Any,
    master: Any,
    velocity: Any,
    scale: Any,
    center: Any,
    precision: Any,
) -> None:
    """Apply the primitive. `sums` is [work or kinetic, chunk], and tags the working dtype."""
    real = sums.dtype.type
    kick, keep, noise, drift_before, drift_after, gain, decay, mean = coefficients
    normals = np.empty(_BLOCK, np.float32)
    zeros = np.zeros(_BLOCK, gradient_tag.dtype)
    absent = np.full(1, zeros.ctypes.data, np.int64)
    for chunk in range(first, last):
        tensor, start, stop, stream = chunks[chunk]
        scalars = (
            *(real(kick), real(keep ** friction[tensor]), real(noise)),
            *(real(drift_before), real(drift_after), real(decay), real(mean), real(0)),
        )
        work = kinetic = 0.0
        for at in range(start, stop, _BLOCK):
            size = min(_BLOCK, stop - at)
            fill(normals, at, size, key, step, stream)
            block_work, block_kinetic = _advance(
                size,
                normals,
                scalars,
                pointer(gradients, tensor, at, gradient_tag)
                if gradients[tensor] != 0
                else pointer(absent, 0, 0, gradient_tag),
                pointer(weights, tensor, at, weight_tag),
                pointer(master, tensor, at, sums),
                pointer(velocity, tensor, at, sums),
                pointer(scale, tensor, at, sums),
                pointer(center, tensor, at, sums),
                pointer(precision, tensor, at, sums),
            )
            work += block_work
            kinetic += block_kinetic
        sums[0, chunk] += gain * work
        sums[1, chunk] = kinetic / 2
    # numba frees an array after its last use by name, and `absent` holds only its address.
    zeros[0] = 0
