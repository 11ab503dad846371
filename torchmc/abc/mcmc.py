"""ABC-MCMC: a random walk that moves only where its simulation lands within ε."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchmc import arguments
from torchmc.abc.results import ABCDraws
from torchmc.abc.simulation import Run, Simulation
from torchmc.abc.smc import Generation, Population
from torchmc.diagnostics.weights import systematic
from torchmc.direct.harvest import Harvest, budget_for, check_fits
from torchmc.draws.conclusion import concluded, summary_faults
from torchmc.dynamics import metropolis
from torchmc.targets.space import Values

_PILOT_MOVES = 50


def sample_mcmc(
    model: Simulation,
    *,
    epsilon: float,
    chains: int = 4,
    draws: int = 1000,
    thin: int | None = None,
    budget: int | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> ABCDraws:
    """Chains on the ABC posterior. A short run of ABC-SMC gives their starts and their steps.

    A proposal is accepted with min(1, prior ratio), if its simulation is within `epsilon`. A tenth
    are the prior's own draws, which need no ratio.

    Args:
        draws: the number kept from each chain, one for every `thin` transitions.
        thin: by default, enough for a few moves between draws, as far as the budget allows.
        budget: the most proposals to make. By default 10,000 a draw, and at least 10 million.

    Warns:
        SamplingWarning: if `summary()` finds fault with the chains.
    """
    epsilon = arguments.real("epsilon", epsilon, at_least=0)
    chains = arguments.whole("chains", chains, at_least=1)
    draws = arguments.whole("draws", draws, at_least=1)
    thin = None if thin is None else arguments.whole("thin", thin, at_least=1)
    population = Population(Run(model, seed), chains)
    check_fits(population.run.prior.example, 2 * chains * draws)
    limit = budget_for(budget, chains * draws * (thin or 1) + population.size)
    walk = None

    def run() -> ABCDraws:
        nonlocal walk
        start = population.descend(epsilon, limit, progress, kept=chains * draws * (thin or 1))
        walk = _Walk(population, start, chains, draws)
        return walk.finish(thin, limit, progress)

    def so_far() -> ABCDraws | None:
        return (walk and walk.so_far()) or population.so_far(population.size)

    return concluded(run, so_far, summary_faults)


class _States(NamedTuple):
    position: Tensor
    log_prior: Tensor
    distance: Tensor

    def rows(self, index: Tensor) -> _States:
        return _States(*(field.index_select(0, index) for field in self))


class _Walk:
    """Chains that each keep their own clock.

    Most proposals fail, and a failure leaves a chain where it was. So each chain makes its next
    several proposals at once, and takes the first that succeeds.
    """

    def __init__(self, population: Population, start: Generation, chains: int, draws: int) -> None:
        self._population, self._run, self._epsilon = population, population.run, start.epsilon
        self._cloud = start.cloud()
        self._stride = 2.38 / math.sqrt(population.coordinates.dim)
        self._particles = _States(start.position, start.log_prior, start.distances)
        self._shares = start.log_weights.softmax(0)
        self._states = self._picked(chains)
        self._kept = start.position.new_empty(chains, draws, start.position.shape[1] + 1)
        self._clocks = torch.zeros(chains, dtype=torch.int64, device=start.position.device)
        self._thin, self._moves = 1, 0

    def finish(self, thin: int | None, budget: int, progress: bool) -> ABCDraws:
        chains, draws, _ = self._kept.shape
        left = budget - self._population.spent
        pilot = Harvest(_PILOT_MOVES)
        pilot.gather(self._trial, self._run.batches, (left - chains * draws * (thin or 1)) // 10)
        left, wait = left - pilot.tried, (pilot.tried + 1) / (pilot.accepted + 1)
        wanted = math.ceil(wait * (2 + self._population.coordinates.dim))
        self._thin = thin or max(1, min(wanted, left // (2 * chains * draws)))
        with tqdm(total=chains * draws * self._thin, unit="step", disable=not progress) as bar:
            while steps := int((draws * self._thin - self._clocks).sum()):
                # Proposals after a success are wasted, so there must be some budget to spare.
                ahead = min(math.ceil(wait), self._thin, 1 + (left - steps) // chains)
                left -= self._advance(ahead)
                bar.update(int(self._clocks.sum()) - bar.n)
        return self._draws(draws)

    def so_far(self) -> ABCDraws | None:
        return self._draws(count) if (count := int(self._clocks.min()) // self._thin) else None

    def _picked(self, count: int) -> _States:
        offset = self._run.randomness.shared.random()
        return self._particles.rows(systematic(self._shares, count, offset))

    def _trial(self, count: int) -> tuple[Values, Tensor]:
        return {}, self._proposed(self._picked(count), None).distance <= self._epsilon

    def _proposed(self, states: _States, wanted: Tensor | None) -> _States:
        """The prior's test comes first, to spare simulations. Where it fails, there is NaN."""
        steps = self._cloud.steps(len(states.position), self._run.randomness)
        position = states.position.add(steps, alpha=self._stride)
        coordinates = self._population.coordinates
        position, from_prior = self._population.mixed_with_prior(position)
        values, log_prior = coordinates.values(position), coordinates.log_prior(position)
        log_ratio = (log_prior - states.log_prior).nan_to_num(-math.inf, 0, -math.inf)
        passed, _ = metropolis.accepts(log_ratio.masked_fill(from_prior, 0), self._run.randomness)
        distance = self._run.distances(values, passed if wanted is None else passed & wanted)
        return _States(position, log_prior, distance)

    def _advance(self, ahead: int) -> int:
        """Each chain goes on until it moves or a draw is due. It returns the proposals made."""
        clocks, thin = self._clocks, self._thin
        chains = torch.arange(len(clocks), device=clocks.device)
        room = (thin - clocks % thin).clamp_(max=ahead) * (clocks < thin * self._kept.shape[1])
        wanted = torch.arange(ahead, device=clocks.device) < room.unsqueeze(1)
        proposals = self._proposed(
            self._states.rows(chains.repeat_interleave(ahead)), wanted.view(-1)
        )
        moved, first = (proposals.distance <= self._epsilon).view_as(wanted).max(1)
        movers = moved.nonzero().squeeze(1)
        for old, new in zip(
            self._states, proposals.rows((chains * ahead + first)[movers]), strict=True
        ):
            old.index_copy_(0, movers, new)
        clocks = clocks + (first + 1).where(moved, room)
        due = ((clocks % thin == 0) & (room > 0)).nonzero().squeeze(1)
        position, _, distance = self._states.rows(due)
        self._kept[due, clocks[due] // thin - 1] = torch.cat([position, distance.unsqueeze(1)], 1)
        self._clocks, self._moves = clocks, self._moves + len(movers)
        return int(room.sum())

    def _draws(self, count: int) -> ABCDraws:
        kept = self._kept[:, :count]
        values = self._population.coordinates.values(kept[..., :-1].flatten(0, 1))
        rate = self._moves / int(self._clocks.sum())
        return ABCDraws(self._run, values, kept[..., -1].contiguous(), self._epsilon, rate)
