"""What every method needs: the target in chunks, the randomness, and when to stop."""

import copy
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchmc.diagnostics import weights
from torchmc.dynamics.randomness import Randomness
from torchmc.errors import warn
from torchmc.ranks import Ranks, key_for
from torchmc.targets.chunks import Chunked, power_of_two
from torchmc.targets.field import MarkovField

FEWEST_PARTICLES = 16

_TOLERANCE = 0.02
_LOOSEST_SHARE = 0.04
"""Stopping at an error biases an estimate by about its square, which no pooling averages out."""
_BUDGET_SECONDS = 90.0
"""As `Chunked.cost` estimates them, so that a seed fixes the result on any machine."""
_GROWTH, _MOST_FOR_TAIL = 4, 8
_BATCH_SIZES, _BATCH_SECONDS, _BATCH_ELEMENTS = (128, 1024), 0.05, 1 << 24


class Job:
    """It makes `particles` if that is given, and else stops at a standard error of `tolerance`.

    With neither, it aims at the default tolerance within a budget. Of several `ranks`, each does
    its share, with random numbers of its own.
    """

    def __init__(
        self,
        target: Chunked,
        seed: int,
        particles: int | None,
        tolerance: float | None,
        bar: tqdm,
        ranks: Ranks,
    ) -> None:
        self.target, self.bar, self._ranks = target, bar, ranks
        self.particles = particles and max(FEWEST_PARTICLES, math.ceil(particles / ranks.size))
        aim = tolerance or _TOLERANCE
        self.tolerance = max(aim, min(aim * ranks.size**0.5, _LOOSEST_SHARE))
        self.budget = math.inf if tolerance else _BUDGET_SECONDS
        self._seed, self._streams = key_for(seed, ranks.rank), itertools.count()
        self.is_interrupted = self._is_trial = False

    def trial(self) -> Job:
        """One that stops at the fewest particles."""
        trial = copy.copy(self)
        trial.particles, trial.tolerance, trial._is_trial = None, math.inf, True
        return trial

    def advance(self, steps: int = 1) -> None:
        """So many steps of the work are done."""
        self.bar.update(steps)
        self._ranks.check_in()

    def spend(self, seconds: float) -> None:
        self.budget -= seconds

    def interrupt(self, outcome: str) -> None:
        self.is_interrupted = True
        warn(f"interrupted: {outcome}")

    def stream(self) -> Randomness:
        """One that is independent of those before it."""
        randomness = Randomness(self._seed, self.target.space.device)
        randomness.begin(next(self._streams))
        return Randomness(randomness.key(), randomness.device)

    def afforded(self, seconds: float, fewest: int, most: int) -> int:
        """The particles that one evaluation takes in about that time, within bounds and memory."""
        count = min(max(fewest, most * seconds / self.target.cost(most)), most)
        count = min(count, _BATCH_ELEMENTS / self.target.space.dim)
        return max(FEWEST_PARTICLES, power_of_two(count))

    @property
    def most_at_once(self) -> int:
        return self.afforded(_BATCH_SECONDS, *_BATCH_SIZES)

    @property
    def batch_size(self) -> int:
        """One that divides the particles, or nearly."""
        size = self.most_at_once
        return math.ceil(self.particles / self.batches(size, 1)) if self.particles else size

    def batches(self, size: int, usual: int) -> int:
        """How many there will be, or else the usual number."""
        return math.ceil(self.particles / size) if self.particles else usual

    def gathered(
        self, batch: Callable[[], Tensor], size: int, seconds: float, fewest: int
    ) -> Tensor:
        """The log weights of enough batches, each of that size and cost. Ctrl-C keeps them."""
        most, wanted = max(fewest, self.budget / seconds), self.batches(size, fewest)
        parts: list[Tensor] = []
        try:
            while len(parts) < wanted:
                parts.append(batch().cpu())
                self.spend(seconds)
                if len(parts) < wanted or self.particles:
                    continue
                error = weights.relative_error(joined := torch.cat(parts))
                self.bar.set_postfix_str(f"error {error:.3f}")
                shortfall = min((error / self.tolerance) ** 2, _GROWTH)
                if len(parts) < _MOST_FOR_TAIL * fewest and weights.is_borderline(joined):
                    shortfall = max(shortfall, 2)
                wanted = int(min(math.ceil(wanted * shortfall), most))
        except KeyboardInterrupt:
            if not parts or self._is_trial:
                raise
            self.interrupt(f"the estimate is from the first {len(parts) * size} particles")
        return torch.cat(parts)

    def audit(self, position: Tensor, gradient: bool, settled: bool = False) -> bool:
        """Raise if the density is noisy or coarse. False means that its traced graph was wrong."""
        is_field = isinstance(self.target.problem, MarkovField)
        return is_field or self.target.audit(position, gradient, settled, self.stream())
