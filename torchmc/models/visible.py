"""An RBM's visible units, as a target of `sample`."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchmc.models import inputs
from torchmc.models.energies import Energies, softplus
from torchmc.models.layers import Layers, TemperedLayers
from torchmc.targets.data import Batch
from torchmc.targets.field import MarkovField
from torchmc.targets.space import Space, Values
from torchmc.tensors import as_tensor, full_precision, spaced

_SURVEY_CHAINS, _SURVEY_STEPS, _SCOUTING_STEPS = 256, 200, 20
_JUMP_INTERVAL = 4
_MOST_JUMPING = 128
"""With more hidden units, no jump is accepted."""
_SMOOTHING = 0.01
"""No base rate is nearer than this to 0 or 1."""


class VisibleUnits(MarkovField):
    """Those where `clamp` holds stay at `given`. `std` is that of Gaussian units, or 1."""

    observed = ("free_energy",)

    def __init__(
        self, energies: Energies, std: Tensor, given: Tensor, clamp: Tensor | None
    ) -> None:
        self._energies, self._std, self._given, self._clamp = energies, std, given, clamp
        ranges = {} if energies.gaussian else {"visible": (0, 1)}
        self.space = Space({"visible": energies.visible_bias}, {}, ranges)
        # The base-rate model has these visible biases, and no weights.
        self._base = energies.visible_bias
        # With no jumps, annealing would lag where one mode takes over from another.
        self._guides: Tensor | None = None

    def starts(self, chains: int, key: int) -> Tensor:
        return self._placed(Layers(*self._energies, key).starts(chains))

    def swept(self, position: Tensor, key: int, beta: Tensor | None = None) -> Tensor:
        visible = self._units(position)
        if beta is None:
            return self._placed(Layers(*self._energies, key).gibbs(visible, 1))
        layers = TemperedLayers(self._energies, key, self._base, beta)
        hidden = layers.hidden(visible)
        if self._guides is not None and key % _JUMP_INTERVAL == 0:
            hidden = layers.jump(hidden, self._guides)
        return self._placed(layers.visible(hidden))

    def based_on(self, reference: Any, key: int) -> Self:
        """The base rates are the means of some data, or by default of the model's own draws."""
        layers, based = Layers(*self._energies, key), copy.copy(self)
        if not isinstance(reference, Tensor | np.ndarray | list | None) or (
            reference is not None and not len(reference)
        ):
            raise TypeError(
                "an RBM's reference is some examples, as a tensor or an array, whose means are the "
                f"base rates; got {type(reference).__name__}"
            )
        rows = None if reference is None else self._units(self._read(reference)[0])
        drawn = layers.generate(_SURVEY_CHAINS, _SURVEY_STEPS, mean=True)
        means = (drawn if rows is None else rows).mean(0)
        based._base = means if layers.gaussian else means.logit(_SMOOTHING)
        if self._clamp is None and len(layers.hidden_bias) <= _MOST_JUMPING:
            found = [drawn, layers.gibbs(layers.starts(_SURVEY_CHAINS // 4), _SCOUTING_STEPS)]
            found += [] if rows is None else [rows[spaced(len(rows), _SURVEY_CHAINS // 4)]]
            based._guides = torch.cat([*found, means.expand(_SURVEY_CHAINS // 8, -1)])
        return based

    def base_draws(self, count: int, key: int) -> Tensor:
        return self._placed(Layers(*self._energies, key).drawn(self._base.repeat(count, 1)))

    def heights(self, position: Tensor) -> Callable[[Tensor], Tensor]:
        """The hidden units are summed out at each β (Salakhutdinov and Murray 2008)."""
        energies, visible = self._energies, self._units(position)
        free = torch.ones_like(self._base) if self._clamp is None else (~self._clamp).to(self._base)
        if energies.gaussian:
            constant = free.double() @ (self._std.double() * math.tau**0.5).log().expand_as(free)
            start = ((visible - self._base).square() @ free).double() / -2 - constant
        else:
            start = (visible @ (self._base * free)).double() - softplus(
                self._base
            ).double() @ free.double()
        start = start - len(energies.hidden_bias) * math.log(2)
        end, logits = -energies.alone(visible).double(), energies.logits(visible)

        def at(beta: Tensor) -> Tensor:
            summed = softplus(logits * beta.to(logits.dtype).unsqueeze(-1))
            return start.lerp(end, beta) + summed.sum(-1, dtype=torch.float64)

        return at

    def log_marginal(self, v: Any) -> Tensor:
        """Of examples as the RBM takes them, unnormalised and in float64."""
        if self._clamp is not None:
            raise TypeError(
                "log-likelihoods need the evidence of the RBM itself, with no unit held"
            )
        rows, lead = self._read(v)
        with full_precision(rows.device):
            return -self._energies.free(self._units(rows)).double().view(lead)

    def observables(self, position: Tensor) -> Values:
        return {"free_energy": self._energies.free(self._units(position))}

    def log_likelihood(self, values: Values, batch: Batch) -> Tensor:
        if self._clamp is not None and self._energies.gaussian:
            raise ValueError("held Gaussian units have no density: use method='gibbs'")
        visible = values["visible"]
        height = -self._energies.free(self._units(visible)).double()
        if self._clamp is None:
            return height
        return height.where(((visible == self._std * self._given) | ~self._clamp).all(), -math.inf)

    def _read(self, v: Any) -> tuple[Tensor, torch.Size]:
        v = as_tensor(v).detach().to(self._energies.weight)
        return inputs.rows(v, self.space.dim, bounded=not self._energies.gaussian)

    def _units(self, position: Tensor) -> Tensor:
        return position / self._std if self._energies.gaussian else position

    def _placed(self, units: Tensor) -> Tensor:
        """As positions, with the held ones put back."""
        units = units if self._clamp is None else self._given.where(self._clamp, units)
        return units * self._std if self._energies.gaussian else units
