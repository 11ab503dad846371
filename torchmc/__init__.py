"""Bayesian deep learning by Monte Carlo in PyTorch."""

from torchmc import diagnostics, likelihoods
from torchmc.draws.draws import Draws
from torchmc.errors import SamplingError, SamplingWarning
from torchmc.optim.record import record
from torchmc.optim.schedules import CyclicalCosineLR, PolynomialDecayLR
from torchmc.optim.sghmc import SGHMC, SGNHT
from torchmc.optim.sgld import PSGLD, SGLD

__all__ = [
    "PSGLD",
    "SGHMC",
    "SGLD",
    "SGNHT",
    "CyclicalCosineLR",
    "Draws",
    "PolynomialDecayLR",
    "SamplingError",
    "SamplingWarning",
    "diagnostics",
    "likelihoods",
    "record",
]
