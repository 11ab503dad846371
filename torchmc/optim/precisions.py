"""Gibbs updates of a `HierarchicalNormal` prior's precisions, between an optimizer's steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmc.dynamics.randomness import Randomness
from torchmc.optim.groups import Group
from torchmc.targets import priors


class Precisions:
    """For some tensors of one group and device. Each is held in its state, as "precision".

    `label` keeps their random numbers apart from those of the sampler's other tensors.
    """

    def __init__(
        self,
        group: Group,
        weights: Sequence[Tensor],
        states: Sequence[dict[str, Tensor]],
        label: int,
    ) -> None:
        self._group, self._weights, self._states, self._label = group, weights, states, label
        self._prior = priors.map_tensors(group["prior"], lambda _, t: t.to(weights[0].device))
        means = self._prior.conditional(self._deviations()).mean
        self.values = [
            state.setdefault("precision", mean.clone())
            for state, mean in zip(states, means, strict=True)
        ]

    def redraw(self, step: int) -> None:
        """In place. At temperature zero, each takes its conditional mean."""
        temperature = self._group["temperature"]
        conditional = self._prior.conditional(self._deviations(), temperature or 1.0)
        randomness = Randomness(self._group["seed"], self._weights[0].device)
        randomness.begin(step, self._label)
        with randomness.lent():
            drawn = conditional.sample() if temperature else conditional.mean
        torch._foreach_copy_(self.values, drawn.unbind())

    def _deviations(self) -> list[Tensor]:
        pairs = zip(self._weights, self._states, strict=True)
        return [w - state["anchor"] if self._group["anchored"] else w for w, state in pairs]
