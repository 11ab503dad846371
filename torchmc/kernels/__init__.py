"""The transitions that `torchmc.sample` takes as its `method`."""

from torchmc.kernels.hastings import MetropolisHastings, RandomWalk
from torchmc.kernels.hmc import HMC, MALA, SplitHMC
from torchmc.kernels.kernel import Kernel
from torchmc.kernels.minibatch import PSGLD, SGHMC, SGLD, SGNHT
from torchmc.kernels.nuts import NUTS

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "PSGLD",
    "SGHMC",
    "SGLD",
    "SGNHT",
    "Kernel",
    "MetropolisHastings",
    "RandomWalk",
    "SplitHMC",
]
