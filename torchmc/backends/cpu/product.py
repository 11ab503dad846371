"""The product of a binary matrix and a real one, by the method of the Four Russians.

The 16 sums of each four rows of the real matrix are tabulated, a strip of columns at a time. One
look-up then stands for four multiplications and additions, with no loss of precision.
"""

from typing import Any

import numba
import numpy as np

from torchmc.backends.cpu import team
from torchmc.backends.cpu.memory import add_vectors, ahead, scratch, start_of

_WORD, _GROUP = 32, 4
_GROUPS, _SUMS = _WORD // _GROUP, 1 << _GROUP
_STRIP = 32
"""Columns, so that a word's table stays in the first-level cache."""
_ROWS = 512
"""Of the result, at once."""
_TABLE_SIZE, _PARTIAL_SIZE = _GROUPS * _SUMS * _STRIP, _ROWS * _STRIP


@numba.njit(cache=True, nogil=True)
def add_product(
    threads: int,
    runtime: Any,
    total: Any,
    units: Any,
    units_turned: bool,
    matrix: Any,
    matrix_turned: bool,
) -> bool:
    """A turned operand is given as its transpose. False, and no change, unless units are binary."""
    words = np.zeros((-(-units.shape[1 - units_turned] // _WORD), len(total)), np.uint32)
    if not (_pack_columns(units, words) if units_turned else _pack_rows(units, words)):
        return False
    if threads == 1:
        _multiply(0, 1, total, words, matrix, matrix_turned)
    else:
        team.run(runtime, threads, _multiply, (total, words, matrix, matrix_turned))
    return True


@numba.njit
def _pack_rows(units: Any, words: Any) -> bool:
    count, width = units.shape
    stray = np.uint32(0)
    for row in range(count):
        for word in range(len(words)):
            values = ahead(start_of(units), row * width + word * _WORD)
            left = width - word * _WORD
            words[word, row], odd = (
                _packed(values, _WORD) if left >= _WORD else _packed(values, left)
            )
            stray |= odd
    return not stray


@numba.njit(forceinline=True)
def _packed(values: Any, count: int) -> tuple[np.uint32, np.uint32]:
    ones = others = np.uint32(0)
    for bit in range(count):
        place = np.uint32(1 << bit)
        ones = np.uint32(ones | (place if values[bit] == 1 else np.uint32(0)))
        others = np.uint32(others | (place if values[bit] != 0 else np.uint32(0)))
    return ones, np.uint32(ones ^ others)


@numba.njit
def _pack_columns(units: Any, words: Any) -> bool:
    stray = False
    for index in range(len(units)):
        values, into = units[index], words[index // _WORD]
        place = np.uint32(1 << index % _WORD)
        for row in range(len(values)):
            into[row] |= place if values[row] == 1 else np.uint32(0)
            stray |= (values[row] != 0) & (values[row] != 1)
    return not stray


@numba.njit(error_model="numpy")
def _multiply(thread: int, threads: int, total: Any, words: Any, matrix: Any, turned: bool) -> None:
    count, width = total.shape
    table, partial = scratch(total, _TABLE_SIZE), scratch(total, _PARTIAL_SIZE)
    strips = -(-width // _STRIP)
    for strip in range(strips * thread // threads, strips * (thread + 1) // threads):
        column = strip * _STRIP
        columns = min(_STRIP, width - column)
        for first in range(0, count, _ROWS):
            rows = min(_ROWS, count - first)
            corner = ahead(start_of(total), first * width + column)
            for row in range(rows):
                _copy(ahead(partial, row * _STRIP), ahead(corner, row * width), columns)
            for word in range(len(words)):
                _tabulate(table, matrix, turned, word * _WORD, column, columns)
                for row in range(rows):
                    _look_up(ahead(partial, row * _STRIP), table, words[word, first + row])
            for row in range(rows):
                _copy(ahead(corner, row * width), ahead(partial, row * _STRIP), columns)


@numba.njit(forceinline=True)
def _tabulate(table: Any, matrix: Any, turned: bool, first: int, column: int, columns: int) -> None:
    """Entry i of a group is the sum of the rows whose bits are set in i."""
    stride = matrix.shape[1]
    rows = min(_WORD, (stride if turned else len(matrix)) - first)
    for row in range(rows):
        group, bit = ahead(table, row // _GROUP * _SUMS * _STRIP), 1 << row % _GROUP
        own = ahead(group, bit * _STRIP)
        if turned:
            source = ahead(start_of(matrix), column * stride + first + row)
            for index in range(columns):
                own[index] = source[index * stride]
        else:
            _copy(own, ahead(start_of(matrix), (first + row) * stride + column), columns)
    for start in range(0, _TABLE_SIZE, _SUMS * _STRIP):
        group = ahead(table, start)
        for entry in (3, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15):
            lowest = entry & -entry
            parts = ahead(group, lowest * _STRIP), ahead(group, (entry - lowest) * _STRIP)
            add_vectors(ahead(group, entry * _STRIP), parts, _STRIP)


@numba.njit(forceinline=True)
def _look_up(partial: Any, table: Any, word: np.uint32) -> None:
    def entry(group: int) -> Any:
        return ahead(table, (group * _SUMS + (word >> group * _GROUP & _SUMS - 1)) * _STRIP)

    entries = entry(0), entry(1), entry(2), entry(3), entry(4), entry(5), entry(6), entry(7)
    add_vectors(partial, (*entries, partial), _STRIP)


@numba.njit(forceinline=True)
def _copy(into: Any, source: Any, count: int) -> None:
    if count == _STRIP:
        add_vectors(into, (source,), _STRIP)
    else:
        for index in range(count):
            into[index] = source[index]
