"""Weighted particles, which are read a batch at a time: expectations, and resampling."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.diagnostics import weights
from torchmc.draws.averages import Estimate
from torchmc.draws.draws import Draws
from torchmc.draws.room import check_room
from torchmc.draws.stores import Stacked
from torchmc.sampling.collector import draws_of, setting_of
from torchmc.targets.problem import Problem
from torchmc.tensors import as_tensor, by_row, on_copies


class Group(NamedTuple):
    """Particles of one family are dependent. Each family has a number below their count."""

    position: Tensor
    families: Tensor


class Particles(NamedTuple):
    """`groups` has those that the `log_weights` belong to, in order, and can be read repeatedly."""

    problem: Problem
    log_weights: Tensor
    groups: Iterable[Group]

    def smoothed(self) -> Particles:
        return self._replace(log_weights=weights.pareto_smoothed(self.log_weights))

    def expectation(self, function: Callable[[Any], Any], self_normalize: bool) -> Estimate:
        """The error of a self-normalised mean is by the delta method."""
        count, shares = len(self.log_weights), self._shares()
        totals: Any = 0
        origin: Tensor | None = None
        for own, (position, families) in self._paired(shares):
            if not (alive := own > 0).any():
                continue
            values = self._applied(function, position[alive.to(position.device)])
            own = own[alive].view(-1, *[1] * (values.ndim - 1))
            if origin is None:  # So that a large mean costs the variance no precision.
                origin = (own * values).sum(0) / own.sum() * self_normalize
            terms = torch.stack([own * (values - origin), own.expand_as(values)], dim=1)
            grouped = terms.new_zeros(len(alive), *terms.shape[1:])
            moment, mass = grouped.index_add_(0, families[alive], terms).unbind(1)
            totals = totals + torch.stack([moment, moment**2, moment * mass, mass**2]).sum(1)
        mean, squares, products, masses = totals
        if self_normalize:
            variance = squares - 2 * mean * products + mean**2 * masses
            return Estimate(origin + mean, variance.clamp(min=0).sqrt())
        scale = self.log_weights.logsumexp(0).exp() / count
        return Estimate(scale * mean, scale * (squares - mean**2 / count).clamp(min=0).sqrt())

    def picked(self, count: int, offset: float) -> Tensor:
        """On the CPU. Copies lie side by side, so that an effective sample size allows for them."""
        picks = weights.systematic(self._shares(), count, offset)
        copies = picks.bincount(minlength=len(self.log_weights))
        parts = [g.position.cpu().repeat_interleave(own, 0) for own, g in self._paired(copies)]
        return torch.cat(parts)

    def resampled(self, count: int, offset: float) -> Draws:
        space = self.problem.space
        check_room(2 * count * space.dim * space.dtype.itemsize, ValueError, "Resample fewer.")
        values = space.constrain_all(self.picked(count, offset).unsqueeze(0))
        constants, origin = setting_of(self.problem, space.names)
        return draws_of(self.problem, Stacked(values, constants, origin=origin))

    def _shares(self) -> Tensor:
        if not weights.weight_ess(self.log_weights):
            raise ValueError("every particle has a weight of zero")
        return self.log_weights.softmax(0)

    def _paired(self, column: Tensor) -> Iterable[tuple[Tensor, Group]]:
        for batch in self.groups:
            size = len(batch.position)
            yield column[:size], batch
            column = column[size:]

    def _applied(self, function: Callable[[Any], Any], position: Tensor) -> Tensor:
        def one(row: Tensor) -> Tensor:
            values, _ = self.problem.space.constrain(row)
            return as_tensor(on_copies(function, self.problem.argument(values)))

        return by_row(one, position.to(self.problem.space.device)).detach().double().cpu()
