"""A Markov chain on a few states, given by its transition matrix."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchmc import arguments
from torchmc.draws.room import check_room
from torchmc.tensors import as_tensor

_SLACK = 1e-5
"""By how much probabilities may miss a sum of one, as they do in float32."""


class MarkovChain:
    """`matrix[i, j]` is the probability of going from state i to state j.

    The work is done on the CPU in float64, and the results go to the matrix's device.
    """

    def __init__(self, matrix: Any) -> None:
        given = as_tensor(matrix).detach().to_dense()
        if given.ndim != 2 or len(given) != given.shape[1] or not len(given):
            raise ValueError(f"the matrix must be square, got shape {list(given.shape)}")
        self._device, table = given.device, given.double().numpy(force=True)
        if not _sums_to_one(table) and _sums_to_one(table.T):
            raise ValueError("the columns sum to 1, but the rows must: pass the transpose")
        self._table = _probabilities("each row", table)

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"MarkovChain({len(self)} states)"

    def simulate(
        self, steps: int, start: Any = 0, *, chains: int = 1, seed: int | None = None
    ) -> Tensor:
        """The states after each step, as [chains, steps]. `start` is a state or a distribution."""
        from torchmc.backends.cpu.graphs import walk

        steps = arguments.whole("steps", steps, at_least=1)
        chains = arguments.whole("chains", chains, at_least=1)
        check_room(16 * chains * steps, ValueError, "Take fewer steps or chains.")
        # The walk sets out from one more state, which leads where the start does.
        cumulative = np.vstack([self._table, self._start(start) @ self._table]).cumsum(1)
        uniforms = np.random.default_rng(arguments.seed(seed)).random((chains, steps))
        states = walk(cumulative / cumulative[:, -1:], len(self), uniforms)
        return torch.from_numpy(states).to(self._device)

    def distribution(self, steps: int, start: Any = 0) -> Tensor:
        """That of the state after so many steps from `start`, a state or a distribution."""
        current, power = self._start(start), self._table
        for bit in reversed(f"{arguments.whole('steps', steps, at_least=0):b}"):
            current = current @ power if bit == "1" else current
            power = power @ power
            power /= power.sum(1, keepdims=True)  # Or rounding would compound.
        return torch.from_numpy(current).to(self._device)

    def invariant(self) -> Tensor:
        """The π for which π·T = π. It raises if there are several.

        States are eliminated without any subtraction (Grassmann, Taksar and Heyman 1985), so the
        result is accurate even if the chain all but falls apart.
        """
        if not self._recurrent.any():
            raise ValueError(
                "the invariant distribution is not unique: the chain has several sets of states "
                "that it never leaves. To check detailed balance, give the distribution."
            )
        table = self._table[np.ix_(self._recurrent, self._recurrent)]
        for last in range(len(table) - 1, 0, -1):
            table[:last, last] /= table[last, :last].sum()
            table[:last, :last] += np.outer(table[:last, last], table[last, :last])
        mass = np.ones(len(table))
        for state in range(1, len(table)):
            mass[state] = mass[:state] @ table[:state, state]
            mass[: state + 1] /= mass[: state + 1].sum()
        result = np.zeros(len(self))
        result[self._recurrent] = mass
        return torch.from_numpy(result).to(self._device)

    def has_detailed_balance(self, distribution: Any = None) -> bool:
        """Whether πᵢ·Tᵢⱼ = πⱼ·Tⱼᵢ, to a part in 10,000. By default, π is the invariant one."""
        mass = self._start(self.invariant() if distribution is None else distribution)
        flow = mass[:, None] * self._table
        return np.allclose(flow, flow.T, rtol=1e-4, atol=1e-300)

    def is_irreducible(self) -> bool:
        """Whether every state can be reached from every other."""
        return bool(self._recurrent.all())

    def period(self) -> int:
        """The greatest common divisor of the lengths of an irreducible chain's cycles."""
        if not self.is_irreducible():
            raise ValueError("only an irreducible chain has one period")
        depths, (source, sink) = _depths(self._table > 0, 0), self._table.nonzero()
        return int(np.gcd.reduce(depths[source] + 1 - depths[sink]))

    def is_ergodic(self) -> bool:
        """Irreducible and of period 1, so that it converges to `invariant()` from any start."""
        return self.is_irreducible() and self.period() == 1

    @cached_property
    def _recurrent(self) -> NDArray[np.bool_]:
        """The states that can be reached from all, of which there may be none."""
        reach = (self._table > 0) | np.eye(len(self), dtype=bool)
        for _ in range(len(self).bit_length()):
            reach = reach.astype(np.float32) @ reach.astype(np.float32) > 0
        return np.asarray(reach.all(0))

    def _start(self, start: Any) -> NDArray[np.float64]:
        given = as_tensor(start).double().numpy(force=True)
        if not given.ndim and given in range(len(self)):
            return (np.arange(len(self)) == given).astype(float)
        if given.shape != (len(self),):
            raise ValueError(
                f"expected a state from 0 to {len(self) - 1}, or {len(self)} probabilities; got "
                f"{start!r}"
            )
        return _probabilities("a distribution", given)


def _sums_to_one(table: NDArray[np.float64]) -> bool:
    return bool((abs(table.sum(-1) - 1) <= _SLACK).all())


def _probabilities(what: str, table: NDArray[np.float64]) -> NDArray[np.float64]:
    if not ((table >= 0).all() and _sums_to_one(table)):
        sums = np.atleast_1d(table.sum(-1))
        raise ValueError(
            f"{what} must be of probabilities that sum to 1, but the least is {table.min():g} and "
            f"the sums go from {sums.min():g} to {sums.max():g}"
        )
    return table / table.sum(-1, keepdims=True)


def _depths(edges: NDArray[np.bool_], root: int) -> NDArray[np.int64]:
    """The fewest steps to each state."""
    depths, depth = np.full(len(edges), -1), 0
    frontier = np.arange(len(edges)) == root
    while frontier.any():
        depths[frontier], depth = depth, depth + 1
        frontier = edges[frontier].any(0) & (depths < 0)
    return depths
