"""Whether distributions integrate to one, as an evidence needs them to."""

import math

import torch
from torch.distributions import Distribution

from torchmc.dynamics.randomness import Randomness
from torchmc.targets.hierarchy import HierarchicalNormal
from torchmc.targets.priors import JointPrior, support

_DRAWS = 1 << 14
_TOLERANCE = 0.05


def require_proper(joint: JointPrior, device: torch.device, kind: str = "prior") -> None:
    for name, distribution in joint.placed.items():
        with Randomness(0, device).lent():
            flaw = None if isinstance(distribution, HierarchicalNormal) else _flaw(distribution)
        if flaw:
            raise ValueError(
                f"the {kind} of {name!r} seems improper, as {flaw}. An evidence is undefined, and "
                f"tempering has no start, unless the {kind} integrates to 1. Use a proper one, "
                "such as a wide Normal."
            )


def _flaw(distribution: Distribution) -> str | None:
    """A class of the user's, for single numbers, is also integrated between its own draws."""
    scalar = not distribution.batch_shape + distribution.event_shape
    custom = not type(distribution).__module__.startswith("torch.")
    integrable = scalar and custom and not support(distribution).is_discrete
    try:
        drawn = distribution.sample(torch.Size([_DRAWS if integrable else 2]))
    except NotImplementedError:
        return "it has no sample method"
    if not drawn.isfinite().any():
        return "its draws are not finite"
    if not integrable:
        return None
    inner = drawn.sort().values[_DRAWS // 10 : -_DRAWS // 10]
    densities = distribution.log_prob((inner[1:] + inner[:-1]) / 2).double().exp()
    total = (densities * inner.diff()).sum().item() * _DRAWS / len(inner)
    if not abs(total - 1) < _TOLERANCE:
        return f"its draws suggest that its density integrates to {total:.3g}"
    far = 1e6 * (1 + inner.abs().max()) * inner.new_tensor([-1, 1])
    heights = distribution.log_prob(far).where(support(distribution).check(far), -math.inf)
    return "its density does not fall" if (heights.exp() * far.abs() > 1).any() else None
