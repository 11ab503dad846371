"""An RBM's free energy, and the exact sums that follow from it."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_ENUMERATED = 25
_CHUNK_ELEMENTS = 1 << 18


class Energies(NamedTuple):
    """Of visible units [..., visible]. Gaussian ones have unit variance."""

    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor
    gaussian: bool

    def logits(self, visible: Tensor) -> Tensor:
        return F.linear(visible, self.weight, self.hidden_bias)

    def joint(self, visible: Tensor, hidden: Tensor) -> Tensor:
        return self.alone(visible) - (self.logits(visible) * hidden).sum(-1)

    def free(self, visible: Tensor) -> Tensor:
        return self.alone(visible) - softplus(self.logits(visible)).sum(-1)

    def hidden_free(self, hidden: Tensor, inputs: Tensor | None = None) -> Tensor:
        """With the visible units summed out. `inputs` are theirs, if those are at hand."""
        if inputs is None:
            inputs = F.linear(hidden, self.weight.T, self.visible_bias)
        if self.gaussian:
            summed = (inputs.square() - self.visible_bias.square() + math.log(math.tau)) / 2
        else:
            summed = softplus(inputs)
        return -(summed.sum(-1) + hidden @ self.hidden_bias)

    def pseudo_likelihood(self, visible: Tensor) -> Tensor:
        """For binary [rows, visible]."""
        totals = []
        for rows in visible.split(max(1, _CHUNK_ELEMENTS // self.weight.numel())):
            logits, change = self.logits(rows).unsqueeze(-1), 1 - 2 * rows
            flipped = softplus(logits.addcmul(self.weight, change.unsqueeze(1)))
            gain = flipped.sub_(softplus(logits)).sum(1).addcmul_(change, self.visible_bias)
            totals.append(-softplus(gain).sum(-1))
        return torch.cat(totals)

    def log_partition(self) -> Tensor:
        """By enumerating the smaller binary layer, with the other summed out."""
        exact = Energies(
            self.weight.double(),
            self.visible_bias.double(),
            self.hidden_bias.double(),
            self.gaussian,
        )
        by_hidden = self.gaussian or len(self.hidden_bias) < len(self.visible_bias)
        own = exact.hidden_bias if by_hidden else exact.visible_bias
        if len(own) > MOST_ENUMERATED:
            raise ValueError(
                f"an exact log Z needs a binary layer of at most {MOST_ENUMERATED} units, and the "
                f"smallest here has {len(own)}"
            )
        places, total = torch.arange(len(own), device=own.device), own.new_full((), -math.inf)
        size = max(1, _CHUNK_ELEMENTS // max(self.weight.shape))
        for first in range(0, 1 << len(own), size):
            numbers = torch.arange(first, min(first + size, 1 << len(own)), device=own.device)
            states = (numbers.unsqueeze(1) >> places & 1).double()
            energies = exact.hidden_free(states) if by_hidden else exact.free(states)
            total = total.logaddexp(energies.neg_().logsumexp(0))
        return total

    def alone(self, visible: Tensor) -> Tensor:
        """The energy with every hidden unit off."""
        if self.gaussian:
            return (visible - self.visible_bias).square().sum(-1) / 2
        return -(visible @ self.visible_bias)


def softplus(x: Tensor) -> Tensor:
    """torch's default threshold is too low for float64."""
    return F.softplus(x, threshold=40)
