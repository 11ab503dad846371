"""Keeps the states of running chains, and turns them into `Draws`."""

import torch
from torch import Tensor

from torchmc.draws.draws import Draws
from torchmc.draws.snapshots import check_room
from torchmc.draws.stores import Stacked
from torchmc.draws.tally import Tally
from torchmc.kernels.kernel import TunedKernel
from torchmc.sampling.chains import Chains
from torchmc.targets.lending import named_tensors
from torchmc.targets.posterior import Posterior
from torchmc.targets.problem import Problem


class Collector:
    """The draws go to the CPU, into memory that is reserved at the start."""

    def __init__(self, problem: Problem, chains: int, draws: int, thin: int) -> None:
        space = problem.space
        needed = chains * draws * space.dim * space.dtype.itemsize * (1 + bool(space.transforms))
        check_room(needed, ValueError, "Keep fewer, with smaller draws= and a larger thin=.")
        self._positions = torch.empty(chains, draws, space.dim, dtype=space.dtype, device="cpu")
        self._problem, self._thin = problem, thin
        self.tally = Tally()
        self.count = 0

    def observe(self, chains: Chains, stats: dict[str, Tensor]) -> None:
        """A transition after the warm-up."""
        if isinstance(chains.kernel, TunedKernel):
            stats = stats | {"step_size": chains.warmup.tuning.step_size[:, 0]}
        self.tally.observe(stats)
        if (chains.steps - chains.warmup_steps) % self._thin == 0:
            self._positions[:, self.count] = chains.state.position
            self.tally.keep()
            self.count += 1

    def draws(self, chains: Chains) -> Draws:
        values = self._problem.space.constrain_all(self._positions[:, : self.count])
        error = chains.target.autograd.last_error
        if not isinstance(self._problem, Posterior):
            return Draws(Stacked(values, {}), tally=self.tally, last_error=error)
        model = self._problem.model
        constants = {
            name: tensor.detach().to("cpu", copy=True)
            for name, tensor in named_tensors(model).items()
            if name not in values
        }
        return Draws(Stacked(values, constants), model, self._problem, self.tally, error)
