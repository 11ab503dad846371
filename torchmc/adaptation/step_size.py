"""Dual averaging (Hoffman and Gelman 2014), for each chain's step size."""

import torch
from torch import Tensor

_DELAY, _FORGETTING = 10, 0.75
_LOG_LIMIT = 60.0
_HIGHEST_AIM = 0.98


class StepSize:
    """`current` is the step to try next, and `settled` the one to keep. Both are [chains]."""

    def __init__(self, first: Tensor, aim: float) -> None:
        self.aim = torch.full_like(first, aim, dtype=torch.float64)
        self.restart(first, caution=0.05)

    @property
    def current(self) -> Tensor:
        return self.log_step.exp()

    @property
    def settled(self) -> Tensor:
        return self.log_average.exp()

    def restart(self, step: Tensor, caution: float) -> None:
        """The higher `caution`, the less the step swings, and the closer it ends to the aim."""
        self.center = self.log_step = self.log_average = step.double().log()
        self.shortfall = torch.zeros_like(self.center)
        self.caution, self.count = caution, 0

    def heed(self, divergent: Tensor) -> None:
        """Raise every chain's aim if steps no larger than the settled one diverge."""
        share = (divergent & (self.log_step <= self.log_average)).double().mean()
        self.aim = self.aim + (_HIGHEST_AIM - self.aim) * share.sqrt()

    def observe(self, acceptance: Tensor) -> None:
        self.count += 1
        self.shortfall = self.shortfall.lerp(self.aim - acceptance, 1 / (self.count + _DELAY))
        log_step = self.center.sub(self.shortfall, alpha=self.count**0.5 / self.caution)
        self.log_step = log_step.clamp_(-_LOG_LIMIT, _LOG_LIMIT)
        self.log_average = self.log_average.lerp(self.log_step, self.count**-_FORGETTING)
