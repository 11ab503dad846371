"""The Ising model on a rectangular lattice."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchmc import arguments
from torchmc.backends import units_for
from torchmc.backends.units import Lattice
from torchmc.targets.data import Batch
from torchmc.targets.field import MarkovField
from torchmc.targets.space import Space, Values
from torchmc.tensors import as_tensor, broadcast

_LEAST_BETA = 1e-20
"""It stands for zero, which would free the spins that an infinite field holds."""


class Ising(MarkovField):
    """Spins of ±1, with p ∝ exp(−H / temperature) and H = −coupling·Σ xⱼxₖ − Σ fieldⱼ·xⱼ.

    The first sum has each pair of neighbours once. As a target of `sample` it gives
    `draws["spins"]`, and the "energy" and "magnetisation" per site.

    Args:
        shape: (rows, columns), or the side of a square.
        coupling: negative for an antiferromagnet.
        field: a number, or one for each site.
        clamp: for each site, +1 or −1 to hold the spin there, or 0 to leave it free.
        periodic: whether opposite borders are neighbours. A side of 2 then has each bond twice.
        device: by default that of `field` or `clamp`.
    """

    observed = ("energy", "magnetisation")

    def __init__(
        self,
        shape: Any,
        temperature: float,
        *,
        coupling: float = 1.0,
        field: Any = 0.0,
        clamp: Any = None,
        periodic: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        sides = [*shape] if np.ndim(shape) else (shape, shape)
        if len(sides) != 2:
            raise ValueError(f"shape must be (rows, columns), or (1, n) for a chain; got {shape!r}")
        rows, columns = (arguments.whole("a side", side, at_least=1) for side in sides)
        self.shape = torch.Size((rows, columns))
        self._temperature = arguments.real("temperature", temperature, above=0)
        self._coupling = arguments.real("coupling", coupling)
        devices = (given.device for given in (field, clamp) if isinstance(given, Tensor))
        like = torch.empty((), dtype=torch.float32, device=device or next(devices, None))
        self._field = broadcast("field", field, self.shape).to(like, copy=True)
        if not self._field.isfinite().all():
            raise ValueError("field must be finite: hold a spin with clamp=")
        held = broadcast("clamp", 0 if clamp is None else clamp, self.shape)
        self._clamp = held.to(like, copy=True)
        if held.dtype == torch.bool or not (self._clamp == self._clamp.sign()).all():
            raise ValueError("clamp must be +1 or -1 where a spin is held, and 0 where it is free")
        self.space = Space({"spins": like.expand(self.shape)}, {}, {"spins": (-1, 1)})
        self._units = units_for(like.device)
        wraps = periodic and rows > 1, periodic and columns > 1
        logits = (self._field * (2 / self._temperature)).where(
            self._clamp == 0, self._clamp * math.inf
        )
        self._lattice = Lattice(
            2 * self._coupling / self._temperature,
            logits.contiguous(),
            *_colouring(self.shape, wraps, like.device),
            wraps,
        )

    @property
    def temperature(self) -> float:
        return self._temperature

    def __repr__(self) -> str:
        return f"Ising({tuple(self.shape)}, {self._temperature:g}, coupling={self._coupling:g})"

    def energy(self, spins: Any) -> Tensor:
        """H of each lattice in [..., rows, columns], in float64."""
        return self._energy(self._checked(spins).float())

    def gibbs(self, spins: Any, steps: int = 1, *, seed: int | None = None) -> Tensor:
        """[..., rows, columns], after that many checkerboard sweeps."""
        spins, steps = self._checked(spins), arguments.whole("steps", steps, at_least=0)
        return self._swept(spins, arguments.seed(seed), steps)

    def swendsen_wang(self, spins: Any, steps: int = 1, *, seed: int | None = None) -> Tensor:
        """[..., rows, columns], after that many cluster moves (Swendsen and Wang 1987).

        Neighbours whose bond is satisfied are joined with probability 1 − exp(−2·|coupling| / T).
        Each cluster then flips or not, as a single spin would in its total field.
        """
        spins, key = self._checked(spins), arguments.seed(seed)
        moved = self._clamped(spins.float())
        for step in range(arguments.whole("steps", steps, at_least=0)):
            moved = self.flipped(moved, key, step=step)
        return moved.to(spins.dtype)

    def starts(self, chains: int, key: int) -> Tensor:
        """All up and all down by turns. A random start would freeze into stripes when cold."""
        spins = self._field.new_ones(chains, *self.shape)
        spins[1::2] = -1
        return self._clamped(spins).flatten(1)

    def swept(self, position: Tensor, key: int, beta: Tensor | None = None) -> Tensor:
        return self._swept(position, key, 1, beta)

    def flipped(
        self, position: Tensor, key: int, beta: Tensor | None = None, step: int = 0
    ) -> Tensor:
        """After one cluster move."""
        spins, lattice = position.reshape(-1, *self.shape), self._lattice
        heat = _heat(beta, spins).view(-1, 1, 1)
        strength = abs(lattice.coupling) / heat
        log_odds = strength + strength.neg().expm1().neg().log()
        joined = self._units.switch(log_odds.repeat(2, 1, *self.shape), key, 2 * step)
        for bonds, dim in zip(joined, (-2, -1), strict=True):
            bonds.mul_(spins).mul_(lattice.shifted(spins, 1, dim))
        labels = self._units.clusters(joined > 0 if lattice.coupling > 0 else joined < 0).flatten()
        pulls = (spins * lattice.field).div_(heat).flatten()
        keeps = self._units.switch(
            torch.zeros_like(pulls).index_add_(0, labels, pulls), key, 2 * step + 1
        )
        return keeps.mul_(2).sub_(1).index_select(0, labels).view(position.shape).mul_(position)

    def based_on(self, reference: Any, key: int) -> Self:
        if reference is not None:
            raise ValueError("a lattice is tempered from uniform spins, so it takes no reference")
        return self

    def base_draws(self, count: int, key: int) -> Tensor:
        ups = self._units.switch(self._field.new_zeros(count, *self.shape), key, 0)
        return self._clamped(2 * ups - 1).flatten(1)

    def heights(self, position: Tensor) -> Callable[[Tensor], Tensor]:
        uniform = (self._clamp == 0).sum(dtype=torch.float64) * -math.log(2)
        own = self._energy(position.view(-1, *self.shape)) / -self._temperature
        return lambda beta: uniform.lerp(own, beta)

    def observables(self, position: Tensor) -> Values:
        energy = self._energy(position.view(-1, *self.shape)) / self.space.dim
        return {"energy": energy, "magnetisation": position.mean(-1)}

    def log_likelihood(self, values: Values, batch: Batch) -> Tensor:
        spins = values["spins"]
        allowed = ((spins != 0) & (spins != -self._clamp)).all()
        return (-self._energy(spins) / self._temperature).where(allowed, -math.inf)

    def _energy(self, spins: Tensor) -> Tensor:
        near = self._lattice.shifted(spins, 1, -2) + self._lattice.shifted(spins, 1, -1)
        pairs, alone = (((spins * by).sum(-1).double().sum(-1)) for by in (near, self._field))
        return -(self._coupling * pairs + alone)

    def _swept(self, spins: Tensor, key: int, steps: int, beta: Tensor | None = None) -> Tensor:
        moved = spins.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        lattices = moved.view(-1, *self.shape)
        self._units.sweep(lattices, self._lattice, _heat(beta, lattices), key, range(steps))
        return moved.to(spins.dtype)

    def _clamped(self, spins: Tensor) -> Tensor:
        return spins.where(self._clamp == 0, self._clamp)

    def _checked(self, spins: Any) -> Tensor:
        spins = as_tensor(spins).detach().to(self.space.device)
        if spins.shape[-2:] != self.shape:
            raise ValueError(f"spins must end in {list(self.shape)}, got {list(spins.shape)}")
        if not spins.dtype.is_signed:
            spins = spins.float()
        if spins.numel() and not all(end == 1 for end in spins.abs().aminmax()):
            raise ValueError("spins must be +1 or -1. From 0 and 1, use 2.0 * x - 1.")
        return spins


def _heat(beta: Tensor | None, spins: Tensor) -> Tensor:
    """1/β, for each lattice."""
    ones = spins.new_ones(len(spins))
    return ones if beta is None else ones.div_(beta.clamp(min=_LEAST_BETA))


def _colouring(
    shape: torch.Size, wraps: tuple[bool, bool], device: torch.device
) -> tuple[Tensor, int]:
    """Each site's colour, and how many there are. A ring of odd length needs a third."""
    lines, count = [torch.arange(side, device=device) % 2 for side in shape], 2
    for line, wrap in zip(lines, wraps, strict=True):
        if wrap and len(line) % 2:
            line[-1], count = 2, 3
    return ((lines[0].unsqueeze(1) + lines[1]) % count).to(torch.int8), count
