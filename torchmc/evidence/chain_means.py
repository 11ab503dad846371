"""The mean of a positive quantity over Markov chains, in log space."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc import diagnostics
from torchmc.diagnostics.health import GROSS_RHAT


class Mean(NamedTuple):
    """`stderr` is that of the logarithm."""

    log_mean: float
    stderr: float
    faults: list[str]


def chain_mean(logs: Tensor) -> Mean:
    """From the logarithms, [chains, draws]. The error allows for their autocorrelation."""
    top = logs.max().nan_to_num(neginf=0)
    terms = (logs - top).exp()
    log_mean = (top + terms.mean().log()).item()
    if torch.allclose(terms, terms[0, 0], rtol=1e-4, atol=0):
        return Mean(log_mean, (terms.std() / terms.mean()).nan_to_num(torch.inf).item(), [])
    faults = []
    if (rhat := diagnostics.rhat(terms, discrete=True).item()) > GROSS_RHAT:
        faults.append(f"The draws' chains disagree, with an R-hat of {rhat:.2f}: sample longer.")
    return Mean(log_mean, (diagnostics.mcse(terms, discrete=True) / terms.mean()).item(), faults)
