"""Keeps the states of running chains, and turns them into `Draws`."""

from typing import Any

import torch
from torch import Tensor

from torchmc.draws.draws import Draws
from torchmc.draws.snapshots import check_room
from torchmc.draws.stores import Stacked
from torchmc.sampling.chains import Chains
from torchmc.targets.lending import named_tensors
from torchmc.targets.posterior import Posterior
from torchmc.targets.problem import Problem

_SUMMED = ("acceptance", "divergent", "cut_short", "steps")
"""Over the transitions from one draw to the next. Other statistics are those of the last."""


class Collector:
    """The draws go to the CPU, into memory that is reserved at the start."""

    def __init__(self, problem: Problem, chains: int, draws: int, thin: int) -> None:
        space = problem.space
        needed = chains * draws * space.dim * space.dtype.itemsize * (1 + bool(space.transforms))
        check_room(needed, ValueError, "Keep fewer, with smaller draws= and a larger thin=.")
        self._positions = torch.empty(chains, draws, space.dim, dtype=space.dtype, device="cpu")
        self._problem, self._thin = problem, thin
        self._stats: dict[str, Tensor] = {}
        self._pending: dict[str, Tensor] = {}
        self._seen = self.count = 0

    def observe(self, state: Any, stats: dict[str, Tensor]) -> None:
        self._seen += 1
        if self._pending:
            stats = stats | {n: stats[n] + self._pending[n] for n in _SUMMED if n in stats}
        if self._seen % self._thin:
            self._pending = stats
            return
        self._pending = {}
        self._positions[:, self.count] = state.position
        if stats:
            stats = stats | {"log_density": state.log_density}
        for name, value in stats.items():
            if name not in self._stats:
                self._stats[name] = value.new_empty(self._positions.shape[1], len(value))
            self._stats[name][self.count] = value
        self.count += 1

    def progress(self, latest: dict[str, Tensor]) -> tuple[float, int]:
        """The mean acceptance and the divergences so far; before any draw, the latest."""
        if not self.count:
            return latest["acceptance"].mean().item(), int(latest["divergent"].sum())
        acceptance, divergent = (self._stats[name][: self.count] for name in _SUMMED[:2])
        return acceptance.mean().item() / self._thin, int(divergent.sum())

    def draws(self, chains: Chains) -> Draws:
        values = self._problem.space.constrain_all(self._positions[:, : self.count])
        stats = {name: table[: self.count].T.cpu() for name, table in self._stats.items()}
        if stats:
            stats["acceptance"] = stats["acceptance"] / self._thin
        if hasattr(chains.kernel, "step_size"):
            stats["step_size"] = chains.warmup.tuning.step_size.cpu().expand(-1, self.count)
        error = chains.target.autograd.last_error
        if not isinstance(self._problem, Posterior):
            return Draws(Stacked(values, {}), stats=stats, last_error=error)
        model = self._problem.model
        constants = {
            name: tensor.detach().to("cpu", copy=True)
            for name, tensor in named_tensors(model).items()
            if name not in values
        }
        return Draws(Stacked(values, constants), model, self._problem, stats, error)
