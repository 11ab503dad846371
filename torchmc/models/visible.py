"""An RBM's visible units, as a target of `sample`."""

import math

from torch import Tensor

from torchmc.models.energies import Energies
from torchmc.models.layers import Layers
from torchmc.targets.data import Batch
from torchmc.targets.field import MarkovField
from torchmc.targets.space import Space, Values


class VisibleUnits(MarkovField):
    """Those where `clamp` holds stay at `given`. `std` is that of Gaussian units, or 1."""

    observed = ("free_energy",)

    def __init__(
        self, energies: Energies, std: Tensor, given: Tensor, clamp: Tensor | None
    ) -> None:
        self._energies, self._std, self._given, self._clamp = energies, std, given, clamp
        ranges = {} if energies.gaussian else {"visible": (0, 1)}
        self.space = Space({"visible": energies.visible_bias}, {}, ranges)

    def starts(self, chains: int, key: int) -> Tensor:
        drawn = Layers(*self._energies, key).starts(chains)
        return self._std * (drawn if self._clamp is None else self._given.where(self._clamp, drawn))

    def swept(self, position: Tensor, key: int) -> Tensor:
        visible = Layers(*self._energies, key).gibbs(position / self._std, 1, self._clamp)
        visible *= self._std
        return visible if self._clamp is None else position.where(self._clamp, visible)

    def observables(self, position: Tensor) -> Values:
        return {"free_energy": self._energies.free(position / self._std)}

    def log_likelihood(self, values: Values, batch: Batch) -> Tensor:
        if self._clamp is not None and self._energies.gaussian:
            raise ValueError("held Gaussian units have no density: use method='gibbs'")
        visible = values["visible"]
        height = -self._energies.free(visible / self._std).double()
        if self._clamp is None:
            return height
        return height.where(((visible == self._std * self._given) | ~self._clamp).all(), -math.inf)
