"""Scores of class probabilities, shaped [..., classes], against labels."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmc import arguments
from torchmc.tensors import as_tensor, class_labels, widened


class Reliability(NamedTuple):
    """For each bin that is not empty, in order of confidence."""

    confidence: Tensor
    accuracy: Tensor
    examples: Tensor


def accuracy(probs: Any, labels: Any) -> Tensor:
    """The share of examples whose most probable class is the label."""
    probs, labels = _rows(probs, labels)
    return (probs.argmax(-1) == labels).to(probs.dtype).mean()


def brier_score(probs: Any, labels: Any) -> Tensor:
    """The mean squared distance from the one-hot label, summed over classes: from 0 to 2."""
    probs, labels = _rows(probs, labels)
    return (probs - F.one_hot(labels, probs.shape[-1])).square().sum(-1).mean()


def reliability(probs: Any, labels: Any, bins: int = 15) -> Reliability:
    """Accuracy against the top class's probability, in bins of equal width."""
    bins = arguments.whole("bins", bins, at_least=1)
    probs, labels = _rows(probs, labels)
    confidence, predicted = probs.max(-1)
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    examples = index.bincount()
    used = examples > 0
    mean_confidence, mean_accuracy = (
        (index.bincount(values.double()) / examples)[used].to(probs.dtype)
        for values in (confidence, predicted == labels)
    )
    return Reliability(mean_confidence, mean_accuracy, examples[used])


def calibration_error(probs: Any, labels: Any, bins: int = 15) -> Tensor:
    """The expected calibration error: the gap in `reliability`, averaged over examples."""
    confidence, hits, examples = reliability(probs, labels, bins)
    return ((confidence - hits).abs() * examples).sum() / examples.sum()


def _rows(probs: Any, labels: Any) -> tuple[Tensor, Tensor]:
    probs = widened(as_tensor(probs).detach())
    if probs.numel() == 0:
        raise ValueError("there are no examples to score")
    total = probs.sum(-1)
    if not ((probs >= 0).all() and torch.allclose(total, torch.ones_like(total), atol=0.02)):
        raise ValueError("probs must sum to 1 over the last dimension; apply softmax to logits")
    return probs.reshape(-1, probs.shape[-1]), class_labels(labels, probs).reshape(-1)
