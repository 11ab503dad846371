"""Measures of a run and of its predictions: tensors in, tensors out."""

from torchmc.diagnostics.scores import (
    Reliability,
    accuracy,
    brier_score,
    calibration_error,
    reliability,
)

__all__ = ["Reliability", "accuracy", "brier_score", "calibration_error", "reliability"]
