"""Measures of a run and of its predictions: tensors in, tensors out."""

from torchmc.diagnostics.convergence import (
    autocorrelation,
    autocorrelation_time,
    bfmi,
    ess,
    mcse,
    rhat,
)
from torchmc.diagnostics.scores import (
    Reliability,
    accuracy,
    brier_score,
    calibration_error,
    reliability,
)

__all__ = [
    "Reliability",
    "accuracy",
    "autocorrelation",
    "autocorrelation_time",
    "bfmi",
    "brier_score",
    "calibration_error",
    "ess",
    "mcse",
    "reliability",
    "rhat",
]
