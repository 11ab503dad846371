"""Bridge sampling (Meng and Wong 1996), between draws of the target and of a proposal."""

import dataclasses
import math

from torch import Tensor
from torch.nn.functional import logsigmoid

from torchmc import diagnostics
from torchmc.diagnostics import weights
from torchmc.evidence.chain_means import chain_mean
from torchmc.evidence.importance import Importance
from torchmc.evidence.results import Evidence, with_rounding

_BISECTIONS = 64
_FEWEST_SHARED = 40
_SLACK, _EFFICIENT = 0.005, 0.2


def bridged(importance: Importance, position: Tensor) -> Evidence:
    """`position` is [chains, draws, dim], and had no part in fitting the proposal."""
    own = importance.log_ratios(position.flatten(0, 1)).view(position.shape[:2])
    if not own.isfinite().all():
        raise ValueError("the target's density is zero at some of the draws: are they its own?")
    plain = importance.estimate()
    proposed = plain.log_weights
    effective = min(diagnostics.ess(own).nan_to_num(1).clamp(min=1).item(), own.numel())
    tilt = math.log(effective / len(proposed))
    low, high = own.min().item() - 1e3, own.max().item() + 1e3
    for _ in range(_BISECTIONS):
        # A classifier between the two sets has these log odds, if `center` is the log evidence.
        center = (low + high) / 2
        forth, back = logsigmoid(proposed - center + tilt), logsigmoid(center - tilt - own)
        too_low = weights.log_mean(forth) > weights.log_mean(back.flatten()) + tilt
        low, high = (center, high) if too_low else (low, center)
    _, error, faults = chain_mean(back)
    stderr = with_rounding(math.hypot(error, weights.relative_error(forth)), center, plain.weighted)
    allowed = _SLACK + 4 * math.hypot(stderr, plain.stderr)
    if (shared := forth.exp().sum().item()) < _FEWEST_SHARED:
        faults.append(
            f"The draws and the proposal overlap in the worth of only {shared:.1f} independent "
            "draws. Make more draws, or leave method out."
        )
    elif (
        plain.ess > _EFFICIENT * len(proposed)
        and plain.reliable
        and abs(plain.log_evidence - center) > allowed
    ):
        faults.append(
            f"Importance sampling alone gives {plain.log_evidence:.3f}, so the draws do not seem "
            "to be the target's. Use an exact sampler on this very target."
        )
    basis = f"bridge sampling, between {own.numel()} draws and {len(proposed)} of a proposal"
    return dataclasses.replace(
        plain, log_evidence=center, stderr=stderr, faults=faults, basis=basis, method="bridge"
    )
