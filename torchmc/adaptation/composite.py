"""The warm-up of a kernel that is made of kernels: each member has its own."""

from typing import Any

from torch import Tensor

from torchmc.adaptation.warmup import Warmup
from torchmc.kernels.composition import Composite
from torchmc.kernels.kernel import Info, Kernel
from torchmc.targets.space import Space


class CompositeWarmup:
    def __init__(self, kernel: Composite, space: Space, position: Tensor, steps: int) -> None:
        inner = kernel.inner_space(space)
        own = position[:, space.columns(inner.names)]
        self._members = [warmup_for(member, inner, own, steps) for member in kernel.members]

    @property
    def tuning(self) -> tuple[Any, ...]:
        return tuple(member.tuning for member in self._members)

    def observe(self, before: Any, after: Any, info: Info) -> None:
        for member, transition in zip(self._members, info.parts, strict=True):
            member.observe(*transition)


def warmup_for(
    kernel: Kernel, space: Space, position: Tensor, steps: int, first_step: float | None = None
) -> Any:
    """It has a `tuning`, and can `observe` a transition."""
    if isinstance(kernel, Composite):
        return CompositeWarmup(kernel, space, position, steps)
    return Warmup(kernel, space, position, steps, first_step)
