"""The Nosé-Hoover thermostat of SGNHT (Ding et al. 2014), one for each tensor."""

from torch import Tensor

INTERVAL = 8
"""Steps between adjustments: short beside the thermostat's own response time."""

_MAX_FRICTION = 10.0
"""A burn-in's burst of energy would otherwise wind the friction up for thousands of steps."""


def adjusted_friction(friction: Tensor, energy: Tensor, sizes: Tensor, momentum: float) -> Tensor:
    """The next multiple of the nominal friction. `energy` is Σ v²/tau, which should equal `sizes`.

    The thermostat's variable is log friction. That leaves the invariant distribution of the
    weights as in the paper, keeps the friction positive, and unwinds from a large value quickly.
    The rate is two fifths of that which would damp the feedback loop critically, and less for a
    tensor of a few weights, whose energy fluctuates enough to bias a discrete thermostat.
    """
    rate = 0.2 * min(1.0, INTERVAL * (1 - momentum))
    change = (energy - sizes).div_(sizes + 4).mul_(rate)
    return change.exp_().mul_(friction).clamp_(1 / _MAX_FRICTION**2, _MAX_FRICTION)
