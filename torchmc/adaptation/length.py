"""The length of HMC's trajectories, by the ChEES criterion (Hoffman, Radul and Sountsov 2021).

ChEES is the expected squared change in the squared distance from the mean. Its gradient is averaged
over the chains, and climbed by RMSprop. Each chain measures from its own running mean, as those of
a network sit in different modes.
"""

import math

from torch import Tensor

MOST_STEPS = 256

_RATE, _DECAY = 0.05, 0.95
_MEAN_RATE = 0.02
_COST = 0.5
"""The criterion is divided by this power of the length, which else drifts on its flat top."""


class Length:
    """`current` and `settled` are the mean duration of a trajectory: steps times step size."""

    def __init__(self, position: Tensor) -> None:
        self.mean, self.size = position, position.new_zeros(len(position)).double()
        self.log_time = self.log_average = self.square = 0.0
        self.count = 0

    @property
    def current(self) -> float:
        return math.exp(self.log_time)

    @property
    def settled(self) -> float:
        return math.exp(self.log_average)

    def observe(
        self,
        start: Tensor,
        end: Tensor,
        velocity: Tensor,
        chance: Tensor,
        time: Tensor,
        step: float,
    ) -> None:
        """`time` is each chain's duration of this trajectory. This waits for the device."""
        self.count += 1
        rate = max(_MEAN_RATE, self.count**-0.5 / 2)
        self.mean = self.mean.lerp(start, rate)
        before, after = (start - self.mean).double(), (end - self.mean).double()
        distance = before.square().sum(-1)
        change = after.square().sum(-1) - distance
        self.size = self.size.lerp(distance, rate)
        growth = 2 * time * (after * velocity).sum(-1)
        # Each chain counts alike, whatever the scale of its mode.
        slopes = chance * change * (2 * growth - _COST * change) / self.size.square()
        slope = slopes.nan_to_num(0, 0, 0).mean().item()
        self.square += (1 - _DECAY) * (slope**2 - self.square)
        if self.square:
            self.log_time += _RATE * slope / math.sqrt(self.square / (1 - _DECAY**self.count))
        self.log_time = min(self.log_time, max(0.0, math.log(MOST_STEPS * step)))
        self.log_time = max(self.log_time, min(0.0, math.log(step)))
        self.log_average += self.count**-0.6 * (self.log_time - self.log_average)
