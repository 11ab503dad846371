"""Stochastic gradient Langevin dynamics, plain and preconditioned."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchmc.backends.bundle import Coefficients
from torchmc.dynamics import langevin, preconditioner
from torchmc.optim.block import Block
from torchmc.optim.groups import Group, tau_of
from torchmc.optim.minibatch import MinibatchSampler


class SGLD(MinibatchSampler):
    """Stochastic gradient Langevin dynamics (Welling and Teh 2011).

        θ ← θ − lr·∇U/N + sqrt(2·lr·temperature/N)·ξ

    N is `num_data`, and the paper's ε is 2·lr/N. At temperature 0 this is `torch.optim.SGD`.
    The arguments are those of `MinibatchSampler`.
    """

    def _rule(self, group: Group, lr: float) -> Coefficients:
        return langevin.overdamped(lr, tau_of(group))


class PSGLD(SGLD):
    """SGLD with a diagonal RMSprop preconditioner G (Li et al. 2016).

        θ ← θ − lr·G·∇U/N + sqrt(2·lr·G·temperature/N)·ξ

    G is 1 for a weight whose gradients have the average size in its group, and at most 100. It
    is learnt in the first `warmup` steps and then frozen, since a moving G biases the draws.
    With `lr` given, `warmup` is 500 by default. Without, G is learnt in the first half of it.
    The other arguments are those of `MinibatchSampler`.
    """

    _own_warmup = 500

    def _bind(self, block: Block, fault: Tensor) -> None:
        block.bind(fault, scale=block.buffers("scale", lambda: block.filled(1.0)))
        # Kept after the warm-up too: torch.distributed.checkpoint needs the same keys throughout.
        block.buffers("square", lambda: block.filled(0.0))

    def _before_update(self, blocks: Sequence[Block], step: int) -> None:
        if step > self.warmup:
            return
        last = math.ceil(self.warmup / 2) if self._tunes_lr else self.warmup
        if step > last or (last - step) % math.ceil(last / preconditioner.UPDATES):
            return
        for _, siblings in itertools.groupby(blocks, lambda block: id(block.group)):
            self._adapt(list(siblings), step, step / last)

    def _adapt(self, blocks: Sequence[Block], step: int, progress: float) -> None:
        """Update one group's preconditioner, unless the device has skipped this step."""
        states, total, count = [], torch.zeros((), device=blocks[0].device), 0
        for block in blocks:
            passed = block.bundle.passed(step)
            for state, force in zip(block.states, block.forces(), strict=True):
                square = preconditioner.averaged_square(state["square"], force)
                torch.where(passed, square, state["square"], out=state["square"])
                states.append((state, passed))
            roots = torch.stack([state["square"].sqrt().sum() for state in block.states])
            total = total + block.summed(roots.sum()).to(total.device)
            count += sum(param.numel() for param in block.params)
        squares = [state["square"] for state, _ in states]
        scales = preconditioner.scales(squares, total / count, progress)
        for (state, passed), scale in zip(states, scales, strict=True):
            torch.where(passed, scale, state["scale"], out=state["scale"])
