"""Checks that ranks which claim to be one chain are one."""

import gc
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from torchmc import shards
from torchmc.diagnostics import health
from torchmc.draws.snapshots import mark
from torchmc.errors import SamplingError
from torchmc.ranks import Ranks

_LONGEST_GAP = 1024
_TOLERANCE = 1e-5
"""Machines of different kinds round differently."""

REMEDY = (
    "Ranks are replicas of one chain, so wrap the model in DistributedDataParallel, or shard it "
    "with fully_shard. For independent chains of unwrapped models, give each sampler its own "
    "chain=."
)


def check_is_due(step: int) -> bool:
    return health.check_is_due(step, _LONGEST_GAP)


def require_whole_team(ranks: Ranks, params: Sequence[Tensor]) -> None:
    """Ranks that average their gradients are one chain, or each gets too weak a pull."""
    if ranks.size == dist.get_world_size():
        return
    # A parameter knows nothing of a wrapper, and a training stack does not show it to the sampler.
    own = set(params)
    wrappers = [o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)]
    sizes = [w.process_group.size() for w in wrappers if own.intersection(w.parameters())]
    sizes += [p.device_mesh.size() for p in params if shards.is_sharded(p)]  # type: ignore[attr-defined]
    if max(sizes, default=1) > ranks.size:
        raise ValueError(
            f"this model's gradients are averaged over {max(sizes)} ranks, but its chain has "
            f"{ranks.size}, so the draws would be too wide. Leave chain= and distributed= out, or "
            "wrap each chain's model in a process group of its own."
        )


def require_alike(ranks: Ranks, weights: Sequence[Tensor]) -> None:
    """By each tensor's mark. This waits for the device."""
    first, *others = ranks.exchange([mark(weight).double().numpy() for weight in weights])
    for rank, other in enumerate(others, 1):
        if list(map(len, first)) != list(map(len, other)) or any(
            abs(a - b).max() > _TOLERANCE * abs(a).max() for a, b in zip(first, other, strict=True)
        ):
            raise SamplingError(f"replicas 0 and {rank} hold different weights. {REMEDY}")
