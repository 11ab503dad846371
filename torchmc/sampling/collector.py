"""Turns the states of running chains into stretches of draws."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor, nn

from torchmc.draws.draws import Draws
from torchmc.draws.origin import Origin, described
from torchmc.draws.snapshots import Snapshot, marks_of
from torchmc.draws.stores import Stacked, Store
from torchmc.draws.tally import Tally
from torchmc.kernels.kernel import TunedKernel
from torchmc.sampling.chains import Chains
from torchmc.targets.autograd import Autograd, Term
from torchmc.targets.data import Batch
from torchmc.targets.field import MarkovField
from torchmc.targets.lending import named_tensors
from torchmc.targets.patterns import matching
from torchmc.targets.posterior import Posterior
from torchmc.targets.problem import Problem

_BLOCK_DRAWS, _BLOCK_ELEMENTS = 256, 1 << 20


class Collector:
    """Draws wait in a block on the CPU, which must be taken when it `is_full`.

    A transform's rounding depends on an element's place in its input. So the whole block is always
    transformed, and a draw's place in it does not depend on when draws were taken.
    """

    def __init__(
        self, problem: Problem, chains: int, thin: int, store: Iterable[str] | None
    ) -> None:
        space = problem.space
        observed = problem.observed if isinstance(problem, MarkovField) else ()
        kept = [*space.names, *observed]
        if store is not None and isinstance(problem, Posterior):
            raise ValueError("a Posterior's draws must be whole to predict: use thin=, not store=")
        if store is not None and not (kept := matching(store, kept)):
            raise ValueError("store must name something to keep")
        names = [name for name in space.names if name in kept]
        self._space = space.only(names) if names else None
        self._columns = space.columns(names) if names else slice(0)
        dim = self._space.dim if self._space else 0
        self._length = min(max(1, _BLOCK_ELEMENTS // max(1, chains * dim)), _BLOCK_DRAWS)
        self._block = torch.zeros(chains, self._length, dim, dtype=space.dtype, device="cpu")
        self._traces = {
            name: self._block.new_empty(chains, self._length) for name in observed if name in kept
        }
        self._problem, self._thin = problem, thin
        # A Density's discrete values may become int64.
        widens = not observed and any(name in space.ranges for name in names)
        self.draw_bytes = chains * dim * (8 if widens else space.dtype.itemsize)
        self.names, self.tally = kept, Tally()
        self.count = self.taken = 0

    @property
    def is_full(self) -> bool:
        return self.count > self.taken and self.count % self._length == 0

    def observe(self, chains: Chains, stats: dict[str, Tensor]) -> None:
        """A transition after the warm-up."""
        position = chains.state.position
        due = (chains.steps - chains.warmup_steps) % self._thin == 0
        if isinstance(chains.kernel, TunedKernel):
            stats = stats | {"step_size": chains.warmup.tuning.step_size[:, 0]}
        if chains.tracks_density and "log_density" not in stats:
            # Only that of a draw is kept.
            height = chains.point().log_density if due else position[:, 0].double()
            stats = stats | {"log_density": height}
        self.tally.observe(stats)
        if not due:
            return
        place = self.count % self._length
        self._block[:, place] = position[:, self._columns]
        if self._traces and isinstance(self._problem, MarkovField):
            observables = self._problem.observables(position)
            for name, trace in self._traces.items():
                trace[:, place] = observables[name]
        self.tally.keep()
        self.count += 1

    @torch.inference_mode(False)
    def take(self, chains: Chains) -> list[Stacked]:
        """The draws since the last call, if there are any."""
        start, count = self.taken % self._length, self.count - self.taken
        if not count:
            return []
        tables = (self._space.constrain_all(self._block) if self._space else {}) | self._traces
        values = {name: table[:, start : start + count].clone() for name, table in tables.items()}
        stats = {name: table[:, :count] for name, table in self.tally.take().items()}
        constants, origin = self._setting
        origin = origin._replace(keys=[chains.seed], last_error=chains.target.autograd.last_error)
        origin = origin._replace(route=chains.target.route, approximate=not chains.kernel.exact)
        self.taken = self.count
        return [Stacked(values, constants, stats=stats, origin=origin)]

    @cached_property
    def _setting(self) -> tuple[Snapshot, Origin]:
        constants, origin = setting_of(self._problem, self.names)
        return constants, origin._replace(probe=_probed(self._problem))


def setting_of(problem: Problem, names: list[str]) -> tuple[Snapshot, Origin]:
    """The constants and the origin of draws of these names."""
    if not isinstance(problem, Posterior):
        ranges, own = problem.space.ranges, problem.space.names
        return {}, Origin(discrete=[n for n in names if n in ranges or (ranges and n not in own)])
    rest = {n: tensor for n, tensor in named_tensors(problem.model).items() if n not in names}
    marks = marks_of({n: tensor for n, tensor in rest.items() if isinstance(tensor, nn.Parameter)})
    dense = [n for n, tensor in rest.items() if n not in marks and tensor.layout is torch.strided]
    constants = {name: rest[name].detach().to("cpu", copy=True) for name in dense}
    return constants, Origin(likelihood=described(problem.likelihood), marks=marks)


def _probed(problem: Problem) -> list[float]:
    """A posterior's log prior and log-likelihood, at a position that is the same in every run."""
    if not isinstance(problem, Posterior):
        return []
    space = problem.space
    position = torch.arange(space.dim, dtype=space.dtype, device=space.device).cos()[None] / 10

    def height(term: Term, batch: Batch) -> float:
        return Autograd(problem)(term, position, batch)[0].item()

    likelihood = sum(height(Term(0.0, 1.0, False), batch) for batch in problem.batches(1))
    return [height(Term(1.0, 0.0, False), ()), likelihood]


def draws_of(problem: Problem, store: Store) -> Draws:
    return Draws(store, problem if isinstance(problem, Posterior) else None)
