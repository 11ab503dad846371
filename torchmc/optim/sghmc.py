"""Stochastic gradient Hamiltonian Monte Carlo, plain and with a thermostat."""

import math
from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchmc import arguments
from torchmc.backends import normal_like
from torchmc.backends.bundle import Coefficients
from torchmc.dynamics import langevin, thermostat
from torchmc.optim.block import Block
from torchmc.optim.groups import Group, noise_key, tau_of
from torchmc.optim.minibatch import MinibatchSampler
from torchmc.optim.sampler import Options


class SGHMC(MinibatchSampler):
    """Stochastic gradient Hamiltonian Monte Carlo (Chen et al. 2014), in the BAOA splitting.

    With h = sqrt(2·lr / (num_data·(1 + momentum))), a step is

        v ← v − h·∇U;  θ ← θ + h·v/2
        v ← momentum·v + sqrt((1 − momentum²)·temperature)·ξ;  θ ← θ + h·v/2

    At temperature 0 this is `torch.optim.SGD` with that momentum. The other arguments are those of
    `MinibatchSampler`.
    """

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | None = None,
        momentum: float = 0.9,
        *,
        num_data: int,
        warmup: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._extra_defaults = {"momentum": momentum}
        super().__init__(params, lr, num_data=num_data, warmup=warmup, **options)

    def _rule(self, group: Group, lr: float) -> Coefficients:
        return langevin.underdamped(lr, tau_of(group), group["momentum"])

    def _check_group(self, group: Group) -> None:
        group["momentum"] = arguments.real("momentum", group["momentum"], at_least=0, below=1)

    def _bind(self, block: Block, fault: Tensor) -> None:
        def thermal() -> list[Tensor]:
            # Steps count from 1, so step 0 of each stream is free for this.
            std = math.sqrt(tau_of(block.group))
            key = noise_key(block.group)
            return normal_like(block.positions, block.streams, key, 0, std, block.offsets)

        block.bind(fault, velocity=block.buffers("velocity", thermal))


class SGNHT(SGHMC):
    """SGHMC with a Nosé-Hoover thermostat on each tensor (Ding et al. 2014).

    A thermostat raises its tensor's friction, up to tenfold, until the kinetic energy matches the
    temperature. That removes minibatch heat on average over the tensor, leaving the noisiest
    directions warm and the others cool. So `heating` is the heat before its removal, and a warning
    comes when that nearly doubles the temperature. The arguments are those of `SGHMC`.
    """

    def _tolerance(self, group: Group) -> float:
        # The less momentum, the less friction there is to add.
        return super()._tolerance(group) + 0.75 * group["momentum"] ** 2

    def _check_group(self, group: Group) -> None:
        group["momentum"] = arguments.real("momentum", group["momentum"], above=0, below=1)

    def _bind(self, block: Block, fault: Tensor) -> None:
        super()._bind(block, fault)
        for state, friction in zip(block.states, block.bundle.friction, strict=True):
            state["friction"] = friction.copy_(state.get("friction", friction))

    def _after_update(self, blocks: Sequence[Block], step: int) -> None:
        # The heat of a search for `lr` would wind the friction up.
        for block in blocks if step % thermostat.INTERVAL == 0 and not self.is_tuning else ():
            bundle, group = block.bundle, block.group
            if tau := tau_of(group):
                energy = block.summed(bundle.kinetic()).div_(tau)
                adjusted = thermostat.adjusted_friction(
                    bundle.friction, energy, block.sizes, group["momentum"]
                )
                torch.where(bundle.passed(step), adjusted, bundle.friction, out=bundle.friction)
