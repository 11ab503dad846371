"""Whether distributions integrate to one, as an evidence needs them to."""

import math

import torch
from torch.distributions import Distribution

from torchmc.dynamics.randomness import Randomness
from torchmc.targets.hierarchy import HierarchicalNormal
from torchmc.targets.priors import JointPrior, support

_DRAWS, _MOST_INTEGRATED = 1 << 14, 1 << 10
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
    custom = not type(distribution).__module__.startswith("torch.")
    scalar = not distribution.event_shape and not support(distribution).is_discrete
    integrable = custom and scalar and distribution.batch_shape.numel() <= _MOST_INTEGRATED
    try:
        drawn = distribution.sample(torch.Size([_DRAWS if integrable else 2]))
    except NotImplementedError:
        return "it has no sample method"
    if not drawn.isfinite().any():
        return "its draws are not finite"
    if not integrable:
        return None
    inner = drawn.sort(0).values[_DRAWS // 10 : -_DRAWS // 10]
    densities = distribution.log_prob((inner[1:] + inner[:-1]) / 2).double().exp()
    totals = (densities * inner.diff(dim=0)).sum(0) * _DRAWS / len(inner)
    if (wrong := ~((totals - 1).abs() < _TOLERANCE)).any():
        return f"its draws suggest that its density integrates to {totals[wrong][0]:.3g}"
    reach = 1e6 * (1 + inner.abs().amax(0))
    far = torch.stack([-reach, reach])
    heights = distribution.log_prob(far).where(support(distribution).check(far), -math.inf)
    return "its density does not fall" if (heights.exp() * reach > 1).any() else None
