"""The restricted Boltzmann machine."""

from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from torchmc import arguments
from torchmc.errors import SamplingError
from torchmc.models import inputs, training
from torchmc.models.energies import Energies
from torchmc.models.examples import Examples
from torchmc.models.layers import JUMP_INTERVAL, Layers
from torchmc.models.visible import VisibleUnits
from torchmc.tensors import as_tensor, broadcast, full_precision, widened, working_dtype


class RBM(nn.Module):
    """Binary hidden units h and visible units v, with p ∝ exp(−E).

        Bernoulli: E = −visible_bias·v − hidden_bias·h − h·weight·v.
        Gaussian: E = |u − visible_bias|²/2 − hidden_bias·h − h·weight·u, with u = v / std.

    Each method takes `v` as [..., n_visible], or as images of that many pixels. `seed` fixes a
    method's draws; None takes one from torch's global generator.

    Args:
        visible: the kind of the visible units.
        std: that of Gaussian units given the hidden ones: a number, or one for each. Left out,
            it is 1 until the first `fit`, which learns one for each unit.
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
        self._learns_std = visible == "gaussian" and std is None
        if visible == "gaussian":
            std = broadcast("std", 1 if std is None else std, self.visible_bias.shape)
            if not (std.isfinite() & (std > 0)).all():
                raise ValueError("std must be finite and above 0")
            std = std.to(weight, copy=True)
        elif std is not None:
            raise ValueError("std is for visible='gaussian'")
        self.register_buffer("std", std)
        self.register_buffer("_chains", None, persistent=False)
        self._updates = 0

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
        with full_precision(self.weight.device):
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
            clamp: a mask that broadcasts to `v`, true for the units to hold as they are. The
                others may be NaN.
            mean: return the last mean of v given h, in place of a draw, as suits a picture.
        """
        v, steps = as_tensor(v), arguments.whole("steps", steps, at_least=0)
        rows, mask = (self._read(v)[0], None) if clamp is None else self._held(v, clamp)
        moved = self._layers(seed).gibbs(rows, steps, mask, mean) if steps else rows.clone()
        if self.std is not None:
            moved = (moved * self.std).view(v.shape)
            moved = moved if mask is None else v.to(moved).where(mask.view(v.shape), moved)
        return moved.reshape(v.shape).to(self.weight.dtype)

    @torch.no_grad()
    def generate(
        self, count: int, steps: int = 1000, *, mean: bool = False, seed: int | None = None
    ) -> Tensor:
        """The ends of `count` Gibbs chains, which start far apart and jump between modes."""
        count = arguments.whole("count", count, at_least=1)
        steps, layers = arguments.whole("steps", steps, at_least=1), self._layers(seed)
        with full_precision(self.weight.device):
            drawn = layers.generate(count, steps, mean)
        return (drawn if self.std is None else drawn * self.std).to(self.weight.dtype)

    def as_target(self, v: Any = None, clamp: Any = None) -> VisibleUnits:
        """The model as it is now, for `sample`, with one example's units held where `clamp` is."""
        if (v is None) != (clamp is None):
            raise TypeError("to hold some units, give both an example and the mask clamp=")
        energies = self._energies(copy=True)
        std = energies.visible_bias.new_ones(()) if self.std is None else widened(self.std).clone()
        if v is None:
            return VisibleUnits(energies, std, std, None)
        rows, mask = self._held(as_tensor(v).detach(), clamp)
        if len(rows) != 1:
            raise ValueError(f"a target holds one example, got {len(rows)}: use gibbs for many")
        return VisibleUnits(energies, std, rows[0].clone(), mask[0].clone())

    def loss(
        self, v: Any, steps: int = 1, *, persistent: bool = True, seed: int | None = None
    ) -> Tensor:
        """The batch's mean free energy, less that of chains that have just taken `steps` sweeps.

        Its gradient estimates that of the mean negative log-likelihood; its value says little. The
        chains start from this batch or, if `persistent`, go on from the last call that trained.
        """
        (rows, _), steps = self._read(v), arguments.whole("steps", steps, at_least=1)
        learning = persistent and self.training and torch.is_grad_enabled()
        with torch.no_grad(), full_precision(self.weight.device):
            layers = self._layers(seed)
            chains = data = layers.observed(rows)
            if persistent and self._chains is not None:
                chains = torch.cat([self._chains.to(data), data[len(self._chains) :]])
                if self._updates % JUMP_INTERVAL == 0:
                    chains = layers.visible(layers.jump(layers.hidden(chains), layers.guides(data)))
            chains = layers.gibbs(chains, steps)
        if learning:
            self._chains, self._updates = chains, self._updates + 1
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
            lr: the first rate, which falls to zero: 0.1 by default. For Gaussian units it is
                1 / (n_visible + n_hidden), and at most 0.01.
        """
        epochs = None if epochs is None else arguments.whole("epochs", epochs, at_least=1)
        size = None if batch_size is None else arguments.whole("batch_size", batch_size, at_least=1)
        default = 0.1 if self.std is None else min(0.01, 1 / sum(self.weight.shape))
        lr = arguments.real("lr", default if lr is None else lr, above=0)
        decay = arguments.real("weight_decay", weight_decay, at_least=0)
        steps, seed = arguments.whole("steps", steps, at_least=1), arguments.seed(seed)
        if frozen := [name for name, p in self.named_parameters() if not p.requires_grad]:
            raise ValueError(f"fit trains every parameter, but {frozen} are frozen: use loss()")
        examples = Examples(data, size, lambda batch: self._rows(batch)[0].detach(), seed)
        own = self._energies(copy=True)
        # Two of an update's three products prefer the weights laid out by visible unit.
        layers = Layers(*own._replace(weight=own.weight.T.contiguous().T), seed)
        std = None if self.std is None else self.std.to(own.weight)
        try:
            with full_precision(self.weight.device):
                frame = training.begin(layers, examples, std, self._learns_std)
                training.train(
                    layers, examples, frame, epochs, lr, decay, steps, persistent, progress
                )
        finally:
            if finite := layers.are_finite():
                self._adopt(layers, examples.unit)
        if not finite:
            raise SamplingError(f"training diverged, and the model is as it was: lower lr={lr:g}")
        return self

    @torch.no_grad()
    def _adopt(self, layers: Layers, std: Tensor | None) -> None:
        for name in ("weight", "visible_bias", "hidden_bias"):
            getattr(self, name).copy_(getattr(layers, name))
        if self.std is not None and std is not None:
            self.std.copy_(std)

    def _energies(self, copy: bool = False) -> Energies:
        tensors = [widened(t) for t in (self.weight, self.visible_bias, self.hidden_bias)]
        weight, visible, hidden = (t.detach().clone() if copy else t for t in tensors)
        return Energies(weight, visible, hidden, self.std is not None)

    def _layers(self, seed: int | None) -> Layers:
        return Layers(*self._energies(), arguments.seed(seed))

    def _read(self, v: Any) -> tuple[Tensor, torch.Size]:
        """As [rows, n_visible], in units of `std`, and the shape that the rows had."""
        rows, lead = self._rows(v)
        return (rows if self.std is None else rows / self.std), lead

    def _rows(self, v: Any) -> tuple[Tensor, torch.Size]:
        bounded, dtype = self.std is None, working_dtype(self.weight.dtype)
        return inputs.rows(as_tensor(v).to(self.weight.device, dtype), self.n_visible, bounded)

    def _held(self, v: Tensor, clamp: Any) -> tuple[Tensor, Tensor]:
        """The rows and their mask."""
        mask = inputs.mask(clamp, v.shape, self.n_visible).to(v.device)
        rows, _ = self._read(v.where(mask | (v == v), 0.5))
        return rows, mask.to(rows.device).reshape(rows.shape)
