"""The primitives of models with binary units, in plain torch. A back end overrides some.

A unit is on when its logit exceeds a standard logistic value from `torchmc.backends.noise`, which
happens with probability sigmoid(logit). So a draw is a pure function of (key, step, element).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.backends import noise


class Lattice(NamedTuple):
    """A spin is up with logit `coupling` · Σ neighbours + `field`.

    `field` is float32 and `colours` int8, both [rows, columns]. Neighbours differ in colour.
    `wraps` says for each dimension whether its ends are neighbours.
    """

    coupling: float
    field: Tensor
    colours: Tensor
    colour_count: int
    wraps: tuple[bool, bool]

    def shifted(self, spins: Tensor, by: int, dim: int) -> Tensor:
        """`roll` along dimension -2 or -1, with zeros from beyond an open border."""
        rolled = spins.roll(by, dim)
        if not self.wraps[dim]:
            rolled.select(dim, 0 if by > 0 else -1).zero_()
        return rolled


class Units:
    """What is written in place is contiguous, and in float32 or float64."""

    def switch(self, logits: Tensor, key: int, step: int) -> Tensor:
        """Replace each logit by a draw of 0 or 1."""
        thresholds = noise.logistic(logits.numel(), key, step, logits.device)
        return logits.gt_(thresholds.view(logits.shape))

    def add_product(self, total: Tensor, units: Tensor, matrix: Tensor) -> Tensor:
        """total += units @ matrix. It may be faster if all the units are 0 or 1."""
        return total.addmm_(units, matrix)

    def sweep(self, spins: Tensor, lattice: Lattice, heat: Tensor, key: int, steps: range) -> None:
        """At each step, redraw float32 [chains, rows, columns] in place, a colour at a time.

        Each chain's logits are divided by its `heat`, a finite float32.
        """
        for step in steps:
            for colour in range(lattice.colour_count):
                near = sum(lattice.shifted(spins, by, dim) for by in (1, -1) for dim in (-2, -1))
                logits = lattice.field.add(near, alpha=lattice.coupling).div_(heat.view(-1, 1, 1))
                ups = self.switch(logits, key, step)
                torch.where(lattice.colours == colour, ups.mul_(2).sub_(1), spins, out=spins)

    def clusters(self, bonds: Tensor) -> Tensor:
        """For each site of [chains, rows, columns], the least flat index that it is joined to.

        `bonds` is a bool [2, chains, rows, columns], to the site above and to that on the left.
        """
        labels = torch.arange(bonds[0].numel(), device=bonds.device)
        sites = labels.view(bonds.shape[1:])
        first = sites.expand_as(bonds)[bonds]
        second = torch.stack([sites.roll(1, -2), sites.roll(1, -1)])[bonds]
        while not torch.equal(ends := labels[first], others := labels[second]):
            labels = labels.scatter_reduce(0, ends.maximum(others), ends.minimum(others), "amin")
            while not torch.equal(roots := labels[labels], labels):
                labels = roots
        return labels.view(sites.shape)
