"""Keeps the states of running chains, and turns them into `Draws`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchmc.draws.draws import Draws
from torchmc.draws.snapshots import check_room
from torchmc.draws.stores import Stacked
from torchmc.draws.tally import Tally
from torchmc.kernels.kernel import TunedKernel
from torchmc.sampling.chains import Chains
from torchmc.targets.field import MarkovField
from torchmc.targets.lending import named_tensors
from torchmc.targets.patterns import matching
from torchmc.targets.posterior import Posterior
from torchmc.targets.problem import Problem
from torchmc.targets.space import Values


class Collector:
    """The draws go to the CPU, into memory that is reserved at the start."""

    def __init__(
        self, problem: Problem, chains: int, draws: int, thin: int, store: Iterable[str] | None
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
        # A Density's discrete values may become int64.
        widens = not observed and any(name in space.ranges for name in names)
        copies = 1 + bool(space.transforms) + 2 * widens
        remedy = "Keep fewer, with smaller draws= and a larger thin=, or keep less with store=."
        check_room(chains * draws * dim * space.dtype.itemsize * copies, ValueError, remedy)
        self._positions = torch.empty(chains, draws, dim, dtype=space.dtype, device="cpu")
        self._traces = {
            name: self._positions.new_empty(chains, draws) for name in observed if name in kept
        }
        self._problem, self._thin = problem, thin
        self.tally = Tally()
        self.count = 0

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
        self._positions[:, self.count] = position[:, self._columns]
        if self._traces and isinstance(self._problem, MarkovField):
            observables = self._problem.observables(position)
            for name, trace in self._traces.items():
                trace[:, self.count] = observables[name]
        self.tally.keep()
        self.count += 1

    def draws(self, chains: Chains) -> Draws:
        problem, error = self._problem, chains.target.autograd.last_error
        values = self._space.constrain_all(self._positions[:, : self.count]) if self._space else {}
        values |= {name: trace[:, : self.count] for name, trace in self._traces.items()}
        return draws_of(problem, values, self.tally, error)


def draws_of(
    problem: Problem, values: Values, tally: Tally | None = None, error: str | None = None
) -> Draws:
    """`values` are [chains, draws, *shape], on the CPU."""
    if not isinstance(problem, Posterior):
        ranges, names = problem.space.ranges, problem.space.names
        discrete = [name for name in values if name in ranges or (ranges and name not in names)]
        return Draws(Stacked(values, {}), tally=tally, last_error=error, discrete=discrete)
    constants = {
        name: tensor.detach().to("cpu", copy=True)
        for name, tensor in named_tensors(problem.model).items()
        if name not in values
    }
    return Draws(Stacked(values, constants), problem.model, problem, tally, error)
