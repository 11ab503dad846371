"""Loops in which each turn needs the last: joining clusters, and walking a finite chain."""

from typing import Any

import numba
import numpy as np


@numba.njit(cache=True, nogil=True)
def clusters(bonds: Any, labels: Any) -> None:
    """Union-find, in which a site always points to one of lower index."""
    _, chains, rows, columns = bonds.shape
    site = 0
    for chain in range(chains):
        for row in range(rows):
            up = -columns if row else (rows - 1) * columns
            for column in range(columns):
                if bonds[0, chain, row, column]:
                    _join(labels, site, site + up)
                if bonds[1, chain, row, column]:
                    _join(labels, site, site - 1 if column else site + columns - 1)
                site += 1
    for site in range(len(labels)):
        labels[site] = labels[labels[site]]


@numba.njit(forceinline=True)
def _join(labels: Any, first: int, second: int) -> None:
    first, second = _root(labels, first), _root(labels, second)
    labels[max(first, second)] = min(first, second)


@numba.njit(forceinline=True)
def _root(labels: Any, site: int) -> int:
    while labels[site] != site:
        labels[site] = labels[labels[site]]
        site = labels[site]
    return site


@numba.njit(cache=True, nogil=True)
def walk(cumulative: Any, start: int, uniforms: Any) -> Any:
    """The states of [chains, steps]. Each row of `cumulative` ends in 1."""
    states = np.empty(uniforms.shape, np.int64)
    for chain in range(len(states)):
        state = start
        for step in range(states.shape[1]):
            state = np.searchsorted(cumulative[state], uniforms[chain, step], side="right")
            states[chain, step] = state
    return states
