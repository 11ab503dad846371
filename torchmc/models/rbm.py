"""The restricted Boltzmann machine."""

import warnings
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from torchmc import arguments
from torchmc.errors import SamplingError, SamplingWarning
from torchmc.models import training
from torchmc.models.energies import Energies
from torchmc.models.layers import Layers
from torchmc.models.visible import VisibleUnits
from torchmc.tensors import as_tensor, broadcast, widened, working_dtype

_SPREADS = (0.5, 10.0)
"""Those of the data that Gaussian units can fit, as multiples of their `std`."""


class RBM(nn.Module):
    """Binary hidden units h and visible units v, with p ∝ exp(−E).

    Bernoulli: E = −visible_bias·v − hidden_bias·h − h·weight·v.
    Gaussian: E = |u − visible_bias|²/2 − hidden_bias·h − h·weight·u, with u = v / std.

    Each method takes `v` as [..., n_visible], or as images of that many pixels. `seed` fixes a
    method's draws; None takes one from torch's global generator.

    Args:
        visible: the kind of the visible units.
        std: that of Gaussian units given the hidden ones: a number, or one for each. By default, 1.
    """

    std: Tensor | None
    _chains: Tensor | None

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        visible: Literal["bernoulli", "gaussian"] = "bernoulli",
        *,
        std: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_visible = arguments.whole("n_visible", n_visible, at_least=1)
        self.n_hidden = arguments.whole("n_hidden", n_hidden, at_least=1)
        self.visible = arguments.choice("visible", visible, ["bernoulli", "gaussian"])
        weight = torch.randn(self.n_hidden, self.n_visible, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight * (0.5 / sum(weight.shape) ** 0.5))
        self.visible_bias = nn.Parameter(weight.new_zeros(self.n_visible))
        self.hidden_bias = nn.Parameter(weight.new_zeros(self.n_hidden))
        if visible == "gaussian":
            std = broadcast("std", 1 if std is None else std, self.visible_bias.shape)
            if not ((std := std.to(weight, copy=True)).isfinite() & (std > 0)).all():
                raise ValueError("std must be finite and above 0")
        elif std is not None:
            raise ValueError("std is for visible='gaussian'")
        self.register_buffer("std", std)
        self.register_buffer("_chains", None, persistent=False)

    def extra_repr(self) -> str:
        return f"{self.n_visible}, {self.n_hidden}, visible={self.visible!r}"

    def forward(self, v: Any) -> Tensor:
        """The hidden features: the probability that each hidden unit is on."""
        rows, lead = self._read(v)
        return self._energies().logits(rows).sigmoid().view(*lead, self.n_hidden).to(self.weight)

    def energy(self, v: Any, h: Any) -> Tensor:
        rows, lead = self._read(v)
        if (h := as_tensor(h).to(rows)).shape[-1:] != (self.n_hidden,):
            raise ValueError(f"h must be [..., {self.n_hidden}], got shape {list(h.shape)}")
        return self._energies().joint(rows.view(*lead, self.n_visible), h)

    def free_energy(self, v: Any) -> Tensor:
        """−log Σₕ exp(−E), so that log p(v) = −free_energy(v) − log_partition()."""
        rows, lead = self._read(v)
        return self._energies().free(rows).view(lead)

    @torch.no_grad()
    def log_partition(self) -> Tensor:
        """log Z, exactly and in float64. It needs a binary layer of at most 25 units."""
        total = self._energies().log_partition()
        return total if self.std is None else total + self.std.double().log().sum()

    @torch.no_grad()
    def pseudo_likelihood(self, v: Any) -> Tensor:
        """Σᵢ log p(vᵢ | the other units), exactly, in nats for each example."""
        rows, lead = self._read(v)
        if self.std is not None or not torch.equal(rows, rows.round()):
            raise ValueError(
                "the pseudo-likelihood is for Bernoulli units that are 0 or 1: round grey values"
            )
        return self._energies().pseudo_likelihood(rows).view(lead)

    @torch.no_grad()
    def gibbs(
        self,
        v: Any,
        steps: int = 1,
        *,
        clamp: Any = None,
        mean: bool = False,
        seed: int | None = None,
    ) -> Tensor:
        """Each example is a chain: draw h given v, then v given h, `steps` times.

        Args:
            clamp: a mask that broadcasts to `v`, true for the units to hold as they are.
            mean: return the last mean of v given h, in place of a draw, as suits a picture.
        """
        v, steps = as_tensor(v), arguments.whole("steps", steps, at_least=0)
        rows, _ = self._read(v)
        mask = None if clamp is None else self._mask(clamp, v.shape)
        moved = self._layers(seed).gibbs(rows, steps, mask, mean) if steps else rows.clone()
        if self.std is not None:
            moved = (moved * self.std).view(v.shape)
            moved = moved if mask is None else v.to(moved).where(mask.view(v.shape), moved)
        return moved.reshape(v.shape).to(self.weight.dtype)

    @torch.no_grad()
    def generate(
        self, count: int, steps: int = 1000, *, mean: bool = False, seed: int | None = None
    ) -> Tensor:
        """The ends of `count` Gibbs chains that start from the visible biases alone."""
        count = arguments.whole("count", count, at_least=1)
        steps, layers = arguments.whole("steps", steps, at_least=1), self._layers(seed)
        drawn = layers.gibbs(layers.starts(count), steps, mean=mean)
        return (drawn if self.std is None else drawn * self.std).to(self.weight.dtype)

    def as_target(self, v: Any = None, clamp: Any = None) -> VisibleUnits:
        """The model as it is now, for `sample`, with one example's units held where `clamp` is."""
        if (v is None) != (clamp is None):
            raise TypeError("to hold some units, give both an example and the mask clamp=")
        energies = self._energies(copy=True)
        std = energies.visible_bias.new_ones(()) if self.std is None else widened(self.std).clone()
        if v is None:
            return VisibleUnits(energies, std, std, None)
        rows, _ = self._read(v := as_tensor(v).detach())
        if len(rows) != 1:
            raise ValueError(f"a target holds one example, got {len(rows)}: use gibbs for many")
        return VisibleUnits(energies, std, rows[0].clone(), self._mask(clamp, v.shape)[0])

    def loss(
        self, v: Any, steps: int = 1, *, persistent: bool = True, seed: int | None = None
    ) -> Tensor:
        """The batch's mean free energy, less that of chains that have just taken `steps` sweeps.

        Its gradient estimates that of the mean negative log-likelihood; its value says little. The
        chains start from this batch or, if `persistent`, go on from the last call.
        """
        (rows, _), steps = self._read(v), arguments.whole("steps", steps, at_least=1)
        with torch.no_grad():
            layers = self._layers(seed)
            data = layers.observed(rows)
            kept = self._chains if persistent and self._chains is not None else data[:0]
            chains = layers.gibbs(torch.cat([kept.to(data), data[len(kept) :]]), steps)
            self._chains = chains if persistent else self._chains
        energies = self._energies()
        return energies.free(data).mean() - energies.free(chains).mean()

    def fit(
        self,
        data: Any,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        weight_decay: float = 0.0,
        steps: int = 1,
        persistent: bool = True,
        seed: int | None = None,
        progress: bool = True,
    ) -> Self:
        """Train by persistent contrastive divergence, or by CD-`steps`. Ctrl-C keeps the training.

        Args:
            data: a tensor or an array, or a `Dataset` or `DataLoader`, whose labels are ignored.
            epochs: by default 10, or as many more as make 5000 updates.
            batch_size: 64 by default. There are as many persistent chains.
            lr: the first rate, which falls to zero: 0.1 by default, or 0.01 for Gaussian units.
        """
        epochs = None if epochs is None else arguments.whole("epochs", epochs, at_least=1)
        size = None if batch_size is None else arguments.whole("batch_size", batch_size, at_least=1)
        lr = (
            (0.1 if self.std is None else 0.01) if lr is None else arguments.real("lr", lr, above=0)
        )
        decay = arguments.real("weight_decay", weight_decay, at_least=0)
        steps, seed = arguments.whole("steps", steps, at_least=1), arguments.seed(seed)
        if frozen := [name for name, p in self.named_parameters() if not p.requires_grad]:
            raise ValueError(f"fit trains every parameter, but {frozen} are frozen: use loss()")
        examples = training.Examples(data, size, lambda batch: self._read(batch)[0].detach(), seed)
        own = self._energies(copy=True)
        # Two of an update's three products prefer the weights laid out by visible unit.
        layers = Layers(*own._replace(weight=own.weight.T.contiguous().T), seed)
        self._begin(layers, examples)
        try:
            training.train(layers, examples, epochs, lr, decay, steps, persistent, progress)
        finally:
            learnt = layers.weight, layers.visible_bias, layers.hidden_bias
            if finite := all(tensor.square().sum().isfinite() for tensor in learnt):
                with torch.no_grad():
                    torch._foreach_copy_([self.weight, self.visible_bias, self.hidden_bias], learnt)
        if not finite:
            raise SamplingError(f"training diverged, and the model is as it was: lower lr={lr:g}")
        return self

    def _begin(self, layers: Layers, examples: training.Examples) -> None:
        """Biases that were never trained start from the data's mean."""
        mean = examples.mean
        if layers.gaussian:
            spread = (examples.mean_square - mean.square()).mean().clamp(min=0).sqrt().item()
            if not _SPREADS[0] < spread < _SPREADS[1]:
                message = (
                    f"the data's standard deviation is {spread:.3g} times the units' std, which "
                    "will fit it badly. Standardise the data, or build the RBM with another std=."
                )
                warnings.warn(message, SamplingWarning, stacklevel=3)
        else:
            mean = ((mean * examples.rows + 1) / (examples.rows + 2)).logit()
        if not (layers.visible_bias.any() or layers.hidden_bias.any()):
            layers.visible_bias.copy_(mean).sub_(layers.weight.sum(0), alpha=0.5)
            layers.hidden_bias.sub_(layers.weight @ examples.mean.to(layers.weight))

    def _energies(self, copy: bool = False) -> Energies:
        tensors = [widened(t) for t in (self.weight, self.visible_bias, self.hidden_bias)]
        weight, visible, hidden = (t.detach().clone() if copy else t for t in tensors)
        return Energies(weight, visible, hidden, self.std is not None)

    def _layers(self, seed: int | None) -> Layers:
        return Layers(*self._energies(), arguments.seed(seed))

    def _read(self, v: Any) -> tuple[Tensor, torch.Size]:
        """As [rows, n_visible], in units of `std`, and the shape that the rows had."""
        v, size = as_tensor(v), self.n_visible
        splits = [k for k in (-1, 1, -2, -3, 0) if v.ndim and v.shape[k:].numel() == size]
        if not splits:
            raise ValueError(
                f"v must be [..., {size}], or images of that size; got {list(v.shape)}"
            )
        rows = v.to(self.weight.device, working_dtype(self.weight.dtype)).reshape(-1, size)
        low, high = map(float, rows.detach().aminmax()) if len(rows) else (0, 0)
        if not abs(high - low) < torch.inf:
            raise ValueError("v holds NaN or infinity. Fill a missing value with any number.")
        if self.std is None and (low < 0 or high > 1):
            raise ValueError(
                f"Bernoulli units take values from 0 to 1, but these go from {low:g} to {high:g}. "
                "Divide pixels by 255, or use visible='gaussian' on standardised data."
            )
        return (rows if self.std is None else rows / self.std), v.shape[: splits[0]]

    def _mask(self, clamp: Any, shape: torch.Size) -> Tensor:
        mask = broadcast("clamp", clamp, shape).to(self.weight.device)
        if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
            raise ValueError("clamp must be a mask, true for the units to hold")
        return mask.bool().reshape(-1, self.n_visible)
