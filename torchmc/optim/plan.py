"""How a sampler's parameters are laid out for the fused passes, worked out once."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmc import shards
from torchmc.backends import backend_for
from torchmc.backends.bundle import STREAM_LIMIT, new_fault
from torchmc.optim.block import Block
from torchmc.optim.groups import (
    Group,
    check_parameter,
    refuse_unused_in_loss,
    settle_prior,
)
from torchmc.ranks import Ranks
from torchmc.targets.patterns import refuse_aliases


def fingerprint(groups: Sequence[Group], state: Mapping[Tensor, Any]) -> list[Any]:
    """All that a plan relies on. It changes if a parameter is frozen, moved or replaced."""
    marks: list[Any] = [id(state), len(state)]
    for group in groups:
        params = group["params"]
        marks += (group["prior"], group["weight_decay"], group["num_data"], group["anchored"])
        marks += map(id, params)
        marks += [
            p.requires_grad and (p.data_ptr() or (shards.local(p).data_ptr(),)) for p in params
        ]
    return marks


class Plan:
    """The sampled parameters in blocks, and one fault register for each device.

    A parameter's noise stream is its place among all the parameters, frozen ones included.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, dict[str, Tensor]],
        describe: Callable[[Tensor], str],
    ) -> None:
        self.params = [param for group in groups for param in group["params"]]
        streams = {param: stream for stream, param in enumerate(self.params)}
        self.blocks: list[Block] = []
        for group in groups:
            settle_prior(group)
            kinds = defaultdict(list)
            for param in group["params"]:
                if param.requires_grad and param.numel():
                    check_parameter(param, group, describe)
                    refuse_unused_in_loss(param, group, describe)
                    backend = backend_for(shards.local(param).detach())
                    spread = shards.is_sharded(param), shards.group_of(param)
                    kinds[param.device, param.dtype, backend, spread].append(param)
            self.blocks += [
                Block(group, ps, [streams[p] for p in ps], [state.get(p, {}) for p in ps])
                for ps in kinds.values()
            ]
        refuse_aliases([param for block in self.blocks for param in block.params], describe)
        self.faults = {block.device: new_fault(block.device) for block in self.blocks}
        self.on_host = torch.device("cpu") in self.faults
        self.is_sharded = any(block.is_sharded for block in self.blocks)
        self.fingerprint: list[Any] = []

    def share_faults(self, ranks: Ranks) -> None:
        """Make a fault on one device or rank stop the step on all."""
        first, *others = self.faults.values()
        for other in others:
            first.clamp_(min=other.to(first.device))
        ranks.maximise(first)
        for other in others:
            other.copy_(first)

    def take_fault(self) -> tuple[int, Tensor] | None:
        """The step and parameter of the latest fault, now cleared. This waits for the device."""
        for fault in self.faults.values():
            if (code := int(fault.item())) >= 0:
                for register in self.faults.values():
                    register.fill_(-1)
                return code // STREAM_LIMIT, self.params[code % STREAM_LIMIT]
        return None
