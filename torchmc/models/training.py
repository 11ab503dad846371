"""Fits an RBM by contrastive divergence (Hinton 2002), or its persistent form (Tieleman 2008).

The gradient is centred (Montavon and Müller 2012): it is that of the same model with each unit
measured from its mean. Without that, digits that are black on white are learnt far worse than the
same ones white on black. Persistent chains also jump between the data's modes, whose weights would
otherwise drift apart unseen.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchmc.errors import warn
from torchmc.models.examples import Examples
from torchmc.models.layers import JUMP_INTERVAL, Layers

_FEWEST_EPOCHS, _FEWEST_UPDATES = 10, 5000
_SPREADS = (0.5, 2.5)
"""Those of the data that Gaussian units can fit, as multiples of a given `std`."""
_LEAST_STD = 0.1
"""Of the data's. On a unit that is all but constant, the likelihood has no maximum."""
_MOST_STD_CHANGE = 0.01
"""In one update, which an outlier would else decide."""


class Frame(NamedTuple):
    """The examples' mean, in their unit. That unit is learnt if there is a `least_unit`."""

    center: Tensor
    least_unit: Tensor | None


def begin(layers: Layers, examples: Examples, std: Tensor | None, learns_std: bool) -> Frame:
    """Sets the examples' unit, and starts an untrained model from their mean."""
    untrained = not (layers.visible_bias.any() or layers.hidden_bias.any())
    center, least_unit = examples.mean.to(layers.weight), None
    if std is None:
        bias = ((center * examples.rows + 1) / (examples.rows + 2)).logit()
    else:
        spread, examples.unit = examples.std.to(std), std
        if untrained and learns_std:
            examples.unit = spread.where(spread > 0, std)
            least_unit = _LEAST_STD * examples.unit
        else:
            _check_spread(spread / std, _SPREADS[1] / (_LEAST_STD if learns_std else 1))
        bias = center = center / examples.unit
    if untrained:
        layers.visible_bias.copy_(bias).sub_(layers.weight.sum(0), alpha=0.5)
        layers.hidden_bias.sub_(layers.weight @ center)
    return Frame(center, least_unit)


def _check_spread(ratios: Tensor, most: float) -> None:
    if not _SPREADS[0] < (widest := ratios.max().item()) < most:
        warn(
            f"the data's standard deviation is up to {widest:.3g} times the units' std, which "
            "will fit it badly. Build the RBM with another std=, or with none."
        )


def train(
    layers: Layers,
    examples: Examples,
    frame: Frame,
    epochs: int | None,
    lr: float,
    weight_decay: float,
    steps: int,
    persistent: bool,
    progress: bool,
) -> None:
    """In place, by gradient ascent at a rate that falls linearly to zero. A divergence stops it."""
    epochs = epochs or max(_FEWEST_EPOCHS, math.ceil(_FEWEST_UPDATES / examples.count))
    total, done, chains = epochs * examples.count, 0, None
    with tqdm(total=total, desc="Fitting", unit="batch", disable=not progress) as bar:
        for _ in range(epochs):
            for batch in examples:
                data = batch if examples.binary else layers.observed(batch)
                rate = lr * max(0, 1 - done / total)
                if chains is None or not persistent:
                    chains = layers.hidden(data)
                elif done % JUMP_INTERVAL == 0:
                    chains = layers.jump(chains, layers.guides(data))
                # Every row has the same weight, in a short batch too.
                row_rate = rate / examples.batch_size
                chains = _update(layers, data, frame.center, chains, steps, row_rate)
                if frame.least_unit is not None:
                    _update_unit(layers, data, frame, examples, row_rate)
                if weight_decay:
                    layers.weight.mul_(1 - rate * weight_decay * len(data) / examples.batch_size)
                done += 1
                bar.update()
            if not layers.are_finite():
                return


def _update(
    layers: Layers, data: Tensor, center: Tensor, hidden: Tensor, steps: int, rate: float
) -> Tensor:
    """Towards the data's statistics and away from the chains'. Returns their new hidden units."""
    for _ in range(steps - 1):
        hidden = layers.hidden(layers.visible(hidden))
    visible = torch.cat([data, layers.visible(hidden)])
    logits, rows = layers.up(visible), len(data)
    hidden = layers.switch(logits[rows:].clone())
    shares = visible.new_full((len(visible),), -rate * rows / len(hidden))
    shares[:rows] = rate
    chances = logits.sigmoid_()
    hidden_center = chances.mean(0)
    pulls = chances.sub_(hidden_center).mul_(shares.unsqueeze(1))
    # The visible units are centred afterwards, so that the product's can stay binary.
    layers.units.add_product(layers.weight.T, visible.T, pulls).addr_(
        center, pulls.sum(0), alpha=-1
    )
    visible -= center
    layers.visible_bias.addmv_(visible.T, shares.addmv_(pulls, hidden_center, alpha=-1))
    layers.hidden_bias.addmv_(pulls.T, 1 - visible @ center)
    return hidden


def _update_unit(
    layers: Layers, data: Tensor, frame: Frame, examples: Examples, rate: float
) -> None:
    """A step on the log of each Gaussian unit's std. The center and the biases follow it.

    Its gradient is (u − center)·(u − its mean given h), less the model's mean of that, which is 1.
    """
    assert examples.unit is not None
    center, residual = frame.center, data - layers.down(layers.up(data).sigmoid_())
    change = rate * ((data - center) * residual - 1).sum(0)
    change.clamp_(-_MOST_STD_CHANGE, _MOST_STD_CHANGE)
    unit = (examples.unit * change.exp()).clamp(min=frame.least_unit)
    shift, examples.unit = center * (examples.unit / unit - 1), unit
    center += shift
    layers.visible_bias += shift
    layers.hidden_bias -= layers.weight @ shift
