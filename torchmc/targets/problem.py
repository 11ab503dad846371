"""What a sampler is asked to sample, one point at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchmc.targets.data import Batch, Data
from torchmc.targets.space import Space, Values


class Problem(ABC):
    """log density = log prior + Σ log-likelihood of each batch. All are float64 scalars."""

    space: Space
    traceable = True
    """Whether `log_likelihood` may be vectorised and traced, if it lets itself be."""
    remedy_for_noise: str
    """What to do if the same point gets different values."""

    @abstractmethod
    def start(self) -> tuple[Tensor, Tensor]:
        """A position, and how far from it each coordinate of a dispersed start may lie."""

    def log_prior(self, values: Values) -> Tensor | float:
        return 0.0

    @abstractmethod
    def log_likelihood(self, values: Values, batch: Batch) -> Tensor: ...

    def differentiate(
        self, values: Values, batch: Batch, gradient: bool
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        """The log-likelihood by plain autograd, and if asked, its gradient by each value."""
        leaves = {name: value.detach().requires_grad_(gradient) for name, value in values.items()}
        with torch.enable_grad():  # The density itself may take a derivative.
            total = self.log_likelihood(leaves, batch)
        if not total.requires_grad or not gradient:
            return total.detach(), [None] * len(leaves)
        return total.detach(), torch.autograd.grad(total, [*leaves.values()], allow_unused=True)

    def check(self, values: Values, settled: bool) -> None:  # noqa: B027
        """Raise if the density is unfit for a Metropolis test here, as by being too coarse."""

    def batches(self, chains: int) -> Iterable[Batch]:
        """All the data, in pieces small enough for this many chains. It can be read repeatedly."""
        return [()]

    def table(self) -> Data:
        """The data, for a sampler that picks rows."""
        raise TypeError("this method takes minibatches of data, so it needs a torchmc.Posterior")

    def split(self, batch_size: int | None) -> Sequence[Batch]:
        """All the data, in two minibatches or more."""
        batches = self.table().partition(batch_size)
        if len(batches) < 2:
            raise ValueError("split HMC needs a batch_size smaller than the data")
        return batches
