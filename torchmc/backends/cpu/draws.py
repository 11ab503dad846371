"""Draws of binary units, and of a lattice's spins, in one pass with their noise."""

from typing import Any

import numba
import numpy as np

from torchmc.backends.cpu import team
from torchmc.backends.cpu.memory import ahead, scratch, start_of
from torchmc.backends.cpu.noise import fill_logistic
from torchmc.backends.noise import TILE

_NOISE_TAG = np.empty(0, np.float32)


@numba.njit(cache=True, nogil=True)
def switch(threads: int, runtime: Any, *arguments: Any) -> None:
    if threads == 1:
        _switch(0, 1, *arguments)
    else:
        team.run(runtime, threads, _switch, arguments)


@numba.njit(cache=True, nogil=True)
def sweep(threads: int, runtime: Any, spins: Any, *arguments: Any) -> None:
    """Each thread takes whole chains."""
    _, rows, columns = spins.shape
    workspace = np.empty((threads, 3, (rows + 2) * columns), np.int8)
    if threads == 1:
        _sweep(0, 1, workspace, spins, *arguments)
    else:
        team.run(runtime, threads, _sweep, (workspace, spins, *arguments))


@numba.njit(error_model="numpy")
def _switch(thread: int, threads: int, logits: Any, key: np.uint64, step: int) -> None:
    thresholds, tiles = scratch(_NOISE_TAG, TILE), -(-len(logits) // TILE)
    for tile in range(tiles * thread // threads, tiles * (thread + 1) // threads):
        fill_logistic(thresholds, tile * TILE, key, step)
        values = ahead(start_of(logits), tile * TILE)
        for i in range(min(TILE, len(logits) - tile * TILE)):
            values[i] = values[i] > thresholds[i]


@numba.njit(error_model="numpy")
def _sweep(
    thread: int,
    threads: int,
    workspace: Any,
    spins: Any,
    coupling: float,
    field: Any,
    colours: Any,
    colour_count: int,
    wraps: tuple[bool, bool],
    heat: Any,
    key: np.uint64,
    steps: tuple[int, int],
) -> None:
    """All but the noise is done in bytes, on a copy with a spare row at each end."""
    chains, rows, columns = spins.shape
    sites, noise = rows * columns, scratch(_NOISE_TAG, TILE)
    own = ahead(start_of(workspace[thread, 0]), columns)
    near, bars = start_of(workspace[thread, 1]), start_of(workspace[thread, 2])
    inverse, against = np.float32(1 / max(abs(coupling), 1e-30)), coupling < 0
    for chain in range(chains * thread // threads, chains * (thread + 1) // threads):
        given, first = start_of(spins[chain]), chain * sites
        for i in range(sites):
            own[i] = np.int8(given[i])
        for step in range(*steps):
            for tile in range(first - first % TILE, first + sites, TILE):
                fill_logistic(noise, tile, key, step)
                at, stop = max(tile - first, 0), min(tile - first + TILE, sites)
                sources = ahead(noise, first + at - tile), ahead(start_of(field), at)
                _set_bars(ahead(bars, at), *sources, heat[chain], inverse, stop - at)
            for colour in range(colour_count):
                _add_neighbours(near, own, sites, columns, wraps)
                _redraw(own, near, against, bars, start_of(colours), np.int8(colour), sites)
        for i in range(sites):
            given[i] = own[i]


@numba.njit(fastmath={"nnan", "nsz"}, forceinline=True)
def _set_bars(
    bars: Any, noise: Any, field: Any, heat: np.float32, inverse: np.float32, size: int
) -> None:
    """A spin will be up if the sum of its neighbours, which is whole, exceeds its bar."""
    for i in range(size):
        bar = np.floor((noise[i] * heat - field[i]) * inverse)
        bars[i] = np.int8(min(max(bar, np.float32(-5)), np.float32(4)))


@numba.njit(forceinline=True)
def _add_neighbours(near: Any, own: Any, sites: int, columns: int, wraps: Any) -> None:
    for i in range(columns):
        own[i - columns], own[sites + i] = own[sites - columns + i] * wraps[0], own[i] * wraps[0]
    for i in range(sites):
        near[i] = own[i - columns] + own[i + columns] + own[i - 1] + own[i + 1]
    for first in range(0, sites, columns):  # The end of a row took a spin from another row.
        last = first + columns - 1
        near[first] += own[last] * wraps[1] - own[first - 1]
        near[last] += own[first] * wraps[1] - own[last + 1]


@numba.njit(forceinline=True)
def _redraw(
    own: Any, near: Any, against: bool, bars: Any, colours: Any, colour: np.int8, sites: int
) -> None:
    for i in range(sites):
        pull = np.int8(-near[i] if against else near[i])
        drawn, kept = np.int8(1 if pull > bars[i] else -1), own[i]
        own[i] = drawn if colours[i] == colour else kept
