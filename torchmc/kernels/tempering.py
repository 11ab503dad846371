"""Parallel tempering, with even and odd swaps by turns (Syed et al. 2022)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.dynamics import metropolis
from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.composition import accumulated
from torchmc.kernels.kernel import Info, Kernel, Transition
from torchmc.targets.path import Path, Tempered
from torchmc.targets.view import View

_NEW, _RISING, _RETURNING = 0, 1, 2
"""A replica has yet to meet β = 0, has met it, or has since met β = 1."""


class _State(NamedTuple):
    """`inner` has a row for every chain at the first rung, then at the second, and so on."""

    position: Tensor
    inner: Any
    legs: Tensor


class ParallelTempering(Kernel):
    """Each chain is the last of `rungs` replicas, at a ladder of β from 0 to 1.

    A transition swaps the even pairs of rungs, moves every replica by `kernel`, and does the same
    with the odd pairs. The first rung is drawn afresh each time. Its tuning is that of `kernel`,
    and the ladder.
    """

    def __init__(self, kernel: Kernel, path: Path, rungs: int) -> None:
        self.kernel, self.rungs, self._path = kernel, rungs, path
        self.exact, self.uses_gradient = kernel.exact, kernel.uses_gradient

    def init(self, target: View, position: Tensor, *, seed: int = 0, warmup: int = 0) -> _State:
        replicas = position.repeat(self.rungs, 1)
        # Any ladder shows the kernel which rows make a rung. Each step brings the real one.
        ladder = torch.linspace(0, 1, self.rungs, dtype=torch.float64, device=position.device)
        view = Tempered(self._path, ladder.repeat_interleave(len(position)))
        inner = self.kernel.init(view, replicas, seed=seed, warmup=2 * warmup)
        return _State(position, inner, torch.full_like(replicas[:, 0], _NEW, dtype=torch.int8))

    def refresh(self, target: View, state: _State) -> _State:
        return state

    def step(
        self, target: View, state: _State, tuning: Any, randomness: Randomness
    ) -> tuple[_State, Info]:
        (own, ladder), (position, after, legs) = tuning, state
        chains, stats = len(position), dict[str, Tensor]()
        view = Tempered(self._path, ladder.repeat_interleave(chains))
        rejections = ladder.new_empty(self.rungs - 1, chains)
        for parity in (0, 1):
            point, order = self._swapped(view, after.position, parity, rejections, randomness)
            legs, trips = _followed(legs[order], chains)
            before = point
            if not isinstance(after, Point):
                before = self.kernel.refresh(view, after._replace(position=point.position))
            after, info = self.kernel.step(view, before, own, randomness)
            coldest = {name: value[-chains:] for name, value in info.stats.items()}
            stats = accumulated(stats, coldest | {"round_trips": trips})
        stats["barrier"] = rejections.nansum(0)
        parts = Transition(before, after, info), rejections
        return _State(after.position[-chains:], after, legs), Info(stats, parts=parts)

    def _swapped(
        self,
        view: Tempered,
        position: Tensor,
        parity: int,
        rejections: Tensor,
        randomness: Randomness,
    ) -> tuple[Point, Tensor]:
        """The replicas, and the row that each came from. It fills in those pairs' `rejections`."""
        chains = rejections.shape[1]
        fresh = self._path.draw(chains, randomness)
        fresh = fresh.where(fresh.isfinite().all(-1, keepdim=True), position[:chains])
        profile = self._path.profile(torch.cat([fresh, position[chains:]]), self.uses_gradient)
        rows = torch.arange(len(position), device=position.device).view(self.rungs, chains)
        hotter, colder = rows[parity:-1:2], rows[parity + 1 :: 2]

        def exchanged(where: Tensor) -> Tensor:
            order = rows.flatten().clone()
            order[hotter], order[colder] = colder.where(where, hotter), hotter.where(where, colder)
            return order

        offered = view.beta[exchanged(torch.ones_like(hotter, dtype=torch.bool))]
        gains = profile.log_density(offered) - profile.log_density(view.beta)
        log_ratio = gains[hotter] + gains[colder]
        accepted, chance = metropolis.accepts(log_ratio, randomness)
        # No ladder helps a draw at which the target's density is zero.
        rejections[parity::2] = (1 - chance).where(log_ratio.isfinite(), torch.nan)
        order = exchanged(accepted)
        return profile.at(view.beta[order]).rows(order), order


def _followed(legs: Tensor, chains: int) -> tuple[Tensor, Tensor]:
    """The replicas' legs after a swap, and for each chain whether that ended a round trip."""
    trips = (legs[:chains] == _RETURNING).long()
    legs[:chains] = _RISING
    legs[-chains:].masked_fill_(legs[-chains:] == _RISING, _RETURNING)
    return legs, trips
