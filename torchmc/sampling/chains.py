"""Drives a kernel on a target: the warm-up, the randomness and the audits."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchmc.adaptation.composite import warmup_for
from torchmc.diagnostics.health import check_is_due
from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.errors import warn
from torchmc.kernels.kernel import Kernel
from torchmc.sampling import states
from torchmc.targets.audit import audit
from torchmc.targets.field import MarkovField
from torchmc.targets.target import Target

_LONGEST_AUDIT_GAP = 256
"""An audit waits for the device."""
_SETTLING_STEPS = 64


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
        self.warmup = warmup_for(kernel, target.space, position, warmup_steps, first_step)
        self.steps, self.seed = 0, seed
        whole_data = kernel.exact or kernel.compares_densities
        self.tracks_density = whole_data and not isinstance(target.problem, MarkovField)
        self._randomness = Randomness(seed, position.device)

    def advance(self) -> dict[str, Tensor]:
        """One transition, and its statistics. If it raises, the state is as before."""
        if self.tracks_density and check_is_due(self.steps, _LONGEST_AUDIT_GAP):
            self._audit()
        self._randomness.begin(self.steps + 1)
        before = self.state
        after, info = self.kernel.step(self.target, before, self.warmup.tuning, self._randomness)
        if self.target.autograd.failing:
            # An error that has nothing to do with the proposal also comes at the current point.
            self.target.autograd.failing = False
            with self.target.plainly():
                self.target.evaluate(before.position[:1], gradient=False)
        if self.steps < self.warmup_steps:
            self.warmup.observe(before, after, info)
        self.state, self.steps = after, self.steps + 1
        known = hasattr(after, "log_density")
        return info.stats | ({"log_density": after.log_density} if known else {})

    def point(self) -> Point:
        """The state with its log density, which a Gibbs sweep has no need of."""
        if hasattr(self.state, "log_density"):
            return Point.of(self.state)
        return self.target.evaluate(self.state.position, gradient=False)

    def state_dict(self) -> dict[str, Any]:
        """All that the next transitions depend on."""
        return {
            "steps": self.steps,
            "state": states.saved(self.state),
            "warmup": self.warmup.state_dict(),
            "target": self.target.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Into new chains of the same kernel and target."""
        saved = tree_map_only(Tensor, lambda tensor: tensor.to(self.target.space.device), saved)
        self.steps, self.state = saved["steps"], states.restored(self.state, saved["state"])
        self.warmup.load_state_dict(saved["warmup"])
        self.target.load_state_dict(saved["target"])

    def _audit(self) -> None:
        settled = self.steps >= max(self.warmup_steps // 2, _SETTLING_STEPS)
        self._randomness.begin(-1 - self.steps)
        if audit(self.target, self.point(), self.kernel.uses_gradient, settled, self._randomness):
            return
        self.state = self.kernel.refresh(self.target, self.state)
        if self.steps > self.warmup_steps:
            message = (
                "the traced density was found to differ from plain autograd, which is now used. "
                f"Do not trust the first {self.steps - self.warmup_steps} transitions after the "
                "warm-up. If the density is ill-conditioned, use float64."
            )
            warn(message)
