"""The exact kernels as `torch.optim` classes. `ExactSampler` lists the arguments they share."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim.optimizer import ParamsT

from torchmc import arguments, kernels
from torchmc.kernels.kernel import TunedKernel
from torchmc.sampling.closures import Closure
from torchmc.sampling.exact import ExactSampler


class MALA(ExactSampler):
    """The Metropolis-adjusted Langevin algorithm: a step of `SGLD` on all the data, then a test."""

    _kernel_class = kernels.MALA


class HMC(ExactSampler):
    """Hamiltonian Monte Carlo.

    Args:
        steps: the mean number of leapfrog steps, which is jittered. Left out, the warm-up tunes
            it; with no warm-up, it is 8.
        batch_sizes: for split HMC, the rows in each minibatch. `step` then takes one closure for
            each, which returns the mean loss over its own rows.
    """

    _kernel_class = kernels.HMC

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | None = None,
        *,
        num_data: int,
        steps: int | None = None,
        batch_sizes: Iterable[int] | None = None,
        **options: Any,
    ) -> None:
        if batch_sizes is not None:
            batch_sizes = [arguments.whole("a batch size", n, at_least=1) for n in batch_sizes]
            if len(batch_sizes) < 2 or sum(batch_sizes) != num_data:
                raise ValueError(
                    f"batch_sizes must be two or more that add up to num_data, {num_data}; got "
                    f"{len(batch_sizes)} that add up to {sum(batch_sizes)}"
                )
        self._extra_defaults = {"kernel": {"steps": steps}, "batch_sizes": batch_sizes}
        super().__init__(params, lr, num_data=num_data, **options)

    def _closures(self, closure: Any) -> Sequence[Closure]:
        sizes = self.param_groups[0]["batch_sizes"]
        several = isinstance(closure, Sequence)
        if not sizes and not several:
            return super()._closures(closure)
        if not sizes or not several or len(closure) != len(sizes):
            raise ValueError(
                "split HMC takes a list of closures, one for each entry of batch_sizes=, which "
                f"weighs their losses. Here batch_sizes is {sizes}."
            )
        return closure

    def _batch_sizes(self) -> Sequence[int]:
        return self.param_groups[0]["batch_sizes"] or super()._batch_sizes()

    def _kernel(self) -> TunedKernel:
        group = self.param_groups[0]
        return kernels.SplitHMC(**group["kernel"]) if group["batch_sizes"] else super()._kernel()


class NUTS(ExactSampler):
    """The No-U-Turn sampler. A trajectory doubles at most `max_depth` times."""

    _kernel_class = kernels.NUTS

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | None = None,
        *,
        num_data: int,
        max_depth: int = 10,
        **options: Any,
    ) -> None:
        self._extra_defaults = {"kernel": {"max_depth": max_depth}}
        super().__init__(params, lr, num_data=num_data, **options)
