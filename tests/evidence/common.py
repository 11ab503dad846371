import math

import torch
from torch.distributions import Normal

import torchmc
from experiments.evidence_models import Known


def estimate(target, method=None, **options):
    return torchmc.estimate_evidence(target, method, **{"seed": 0, "progress": False, **options})


def assert_finds(known, method=None, *, within=0.1, **options):
    """It must be within four of its own errors, and those must be small."""
    result = estimate(known.target, method, **options)
    assert result.reliable
    assert abs(result.log_evidence - known.log_evidence) < min(within, 4 * result.stderr)
    assert result.stderr < within
    return result


def gaussian(dim=2, mean=0.0, **like):
    density = torchmc.Density(lambda x: -(x - mean).square().sum() / 2, torch.zeros(dim, **like))
    return Known(density, dim * math.log(math.tau) / 2)


def two_modes(dim, narrow=0.1, init=5.0):
    """The one on the left has 30% of the mass."""

    def log_prob(x):
        left, right = Normal(-5.0, narrow).log_prob(x).sum(), Normal(5.0, 1.0).log_prob(x).sum()
        return torch.logaddexp(left + math.log(0.3), right + math.log(0.7))

    return Known(torchmc.Density(log_prob, torch.full((dim,), init)), 0.0)


def machine(visible=6, hidden=4, kind="bernoulli", scale=1.5, **options):
    rbm = torchmc.RBM(visible, hidden, kind, **options)
    with torch.no_grad():
        for param in rbm.parameters():
            param.normal_(0, scale)
    return Known(rbm, rbm.log_partition().item())
