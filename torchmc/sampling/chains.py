"""Drives a kernel on a target: the warm-up, the randomness and the audits."""

from typing import Any

from torch import Tensor

from torchmc.adaptation.warmup import Warmup
from torchmc.dynamics.randomness import Randomness
from torchmc.kernels.kernel import Kernel
from torchmc.targets.target import Target

_LONGEST_AUDIT_GAP = 256


class Chains:
    """`steps` counts the transitions so far, of which the first `warmup_steps` tune the kernel."""

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        position: Tensor,
        seed: int,
        warmup_steps: int,
        first_step: float | None = None,
    ) -> None:
        self.kernel, self.target, self.warmup_steps = kernel, target, warmup_steps
        self.state: Any = kernel.init(target, position, seed=seed, warmup=warmup_steps)
        self.warmup = Warmup(kernel, position, warmup_steps, first_step)
        self.steps = 0
        self._randomness = Randomness(seed, position.device)

    def advance(self) -> dict[str, Tensor]:
        """One transition, and its statistics. If it raises, the state is as before."""
        if self.kernel.exact and self._audit_is_due():
            settled = 2 * self.steps >= self.warmup_steps
            self.target.audit(self.state, self.kernel.uses_gradient, settled)
        self._randomness.begin(self.steps + 1)
        before = self.state
        after, info = self.kernel.step(self.target, before, self.warmup.tuning, self._randomness)
        if self.steps < self.warmup_steps:
            self.warmup.observe(before, after, info)
        self.state, self.steps = after, self.steps + 1
        return info.stats

    def _audit_is_due(self) -> bool:
        """At 0, 1, 2, 4, … An audit waits for the device."""
        return self.steps & (self.steps - 1) == 0 or self.steps % _LONGEST_AUDIT_GAP == 0
