"""Bayesian deep learning by Monte Carlo in PyTorch."""

from torchmc import abc, diagnostics, kernels, likelihoods
from torchmc.direct.integrate import integrate
from torchmc.direct.inverse import InverseCDF
from torchmc.direct.rejection import rejection_sample
from torchmc.draws.draws import Draws, merge
from torchmc.errors import SamplingError, SamplingWarning
from torchmc.evidence.estimate import estimate_evidence
from torchmc.evidence.ratios import bayes_factor, normalizer_ratio
from torchmc.evidence.results import Evidence, Ratio
from torchmc.models.finite import MarkovChain
from torchmc.models.ising import Ising
from torchmc.models.rbm import RBM
from torchmc.optim.record import record
from torchmc.optim.schedules import CyclicalCosineLR, PolynomialDecayLR
from torchmc.optim.sghmc import SGHMC, SGNHT
from torchmc.optim.sgld import PSGLD, SGLD
from torchmc.optim.trainer import prepare_trainer
from torchmc.particles.system import ParticleSystem
from torchmc.sampling.optimizers import HMC, MALA, NUTS
from torchmc.sampling.sample import sample
from torchmc.sampling.stein import stein_discrepancy
from torchmc.storage.load import load
from torchmc.targets.density import Density
from torchmc.targets.hierarchy import HierarchicalNormal
from torchmc.targets.posterior import Posterior

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "PSGLD",
    "RBM",
    "SGHMC",
    "SGLD",
    "SGNHT",
    "CyclicalCosineLR",
    "Density",
    "Draws",
    "Evidence",
    "HierarchicalNormal",
    "InverseCDF",
    "Ising",
    "MarkovChain",
    "ParticleSystem",
    "PolynomialDecayLR",
    "Posterior",
    "Ratio",
    "SamplingError",
    "SamplingWarning",
    "abc",
    "bayes_factor",
    "diagnostics",
    "estimate_evidence",
    "integrate",
    "kernels",
    "likelihoods",
    "load",
    "merge",
    "normalizer_ratio",
    "prepare_trainer",
    "record",
    "rejection_sample",
    "sample",
    "stein_discrepancy",
]
