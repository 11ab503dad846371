"""Bayesian deep learning by Monte Carlo in PyTorch."""

from torchmc import diagnostics, kernels, likelihoods
from torchmc.draws.draws import Draws
from torchmc.errors import SamplingError, SamplingWarning
from torchmc.optim.record import record
from torchmc.optim.schedules import CyclicalCosineLR, PolynomialDecayLR
from torchmc.optim.sghmc import SGHMC, SGNHT
from torchmc.optim.sgld import PSGLD, SGLD
from torchmc.sampling.optimizers import HMC, MALA, NUTS
from torchmc.sampling.sample import sample
from torchmc.targets.density import Density
from torchmc.targets.posterior import Posterior

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "PSGLD",
    "SGHMC",
    "SGLD",
    "SGNHT",
    "CyclicalCosineLR",
    "Density",
    "Draws",
    "PolynomialDecayLR",
    "Posterior",
    "SamplingError",
    "SamplingWarning",
    "diagnostics",
    "kernels",
    "likelihoods",
    "record",
    "sample",
]
