"""Parameter groups: what a user may put in one, checked and completed."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from torchmc import arguments, shards
from torchmc.backends.noise import ELEMENT_LIMIT
from torchmc.errors import SamplingError
from torchmc.ranks import key_for
from torchmc.targets import priors

Group = dict[str, Any]
"""An entry of `Optimizer.param_groups`."""

RUN_KEYS = (
    *("sampler", "format", "num_data", "seed", "chain"),
    *("step", "warmup", "kernel", "batch_sizes"),
)
"""The same in every group. They live there as every way to save an optimizer keeps groups."""

_LABEL_KEYS = ("name", "initial_lr")
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def complete(given: Group, defaults: Group, bounded: bool) -> Group:
    """A new group: the user's settings over the defaults, with each parameter listed once."""
    if not isinstance(given, dict):
        raise TypeError(f"a parameter group must be a dict, got {type(given).__name__}")
    known = ["params", *(key for key in defaults if key not in RUN_KEYS), *_LABEL_KEYS]
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"a parameter group cannot set {unknown}; it can set {known}")
    group = {**defaults, **given, "params": _distinct(given["params"])}
    # A group that states its prior in one way overrides a default stated in the other.
    if given.get("weight_decay") and "prior" not in given:
        group["prior"] = None
    if given.get("prior") is not None and "weight_decay" not in given:
        group["weight_decay"] = 0.0
    group["lr"] = arguments.real("lr", group["lr"], at_least=0)
    group["temperature"] = arguments.real("temperature", group["temperature"], at_least=0)
    settle_prior(group, bounded)
    return group


def noise_key(group: Group) -> int:
    return key_for(group["seed"], group["chain"])


def tau_of(group: Group) -> float:
    """The temperature per datum, as in `torchmc.dynamics.langevin`."""
    return group["temperature"] / group["num_data"]


def starting_lr(group: Group) -> float:
    """The `lr` that the user can change. Under a scheduler, the current one follows from it."""
    return float(group.get("initial_lr") or group["lr"])


def settle_prior(group: Group, bounded: bool = False) -> None:
    """Check that the group states its prior in exactly one way, and take a private copy of it."""
    prior = group["prior"]
    decay = arguments.real("weight_decay", group["weight_decay"] or 0.0, at_least=0)
    ways = "prior=Normal(0.0, 1.0) or another distribution, weight_decay > 0, or prior='in_loss'"
    if prior is None and not decay:
        raise ValueError(f"every parameter group needs a prior. Give one of: {ways}.")
    if prior is not None and decay:
        raise ValueError("weight_decay is a prior too: give prior= or weight_decay=, not both")
    if isinstance(prior, Distribution):
        group["prior"] = priors.elementwise(prior, bounded and not group["anchored"])
    elif prior is not None and not (isinstance(prior, str) and prior == "in_loss"):
        error = ValueError if isinstance(prior, str) else TypeError
        raise error(f"prior={prior!r} is not understood. Give one of: {ways}.")
    if not isinstance(group["anchored"], bool):
        raise TypeError(f"anchored must be True or False, got {group['anchored']!r}")
    if group["anchored"] and group["prior"] == "in_loss":
        raise ValueError("anchored=True cannot move a prior that is in the loss")
    group["weight_decay"] = decay


def check_parameter(parameter: Tensor, group: Group, describe: Callable[[Tensor], str]) -> None:
    """Refuse a parameter that cannot be sampled under the group's prior."""
    if parameter.dtype not in _DTYPES or parameter.layout is not torch.strided:
        raise TypeError(
            f"{describe(parameter)} is {parameter.dtype}, {parameter.layout}; "
            "only dense, real floating-point parameters can be sampled"
        )
    if parameter.numel() > ELEMENT_LIMIT:
        raise ValueError(
            f"{describe(parameter)} has more than 2**34 elements; split it into several parameters"
        )
    prior = group["prior"]
    if not shards.is_by_rows(parameter):
        raise ValueError(
            f"{describe(parameter)} is a DTensor that is not sharded by rows, as fully_shard does "
            "by default, and no other kind can be sampled"
        )
    if shards.is_sharded(parameter) and getattr(prior, "batch_shape", torch.Size()).numel() > 1:
        raise ValueError(
            f"{describe(parameter)} is sharded, so its prior must be one distribution for all its "
            "elements. To centre that on the current weights, pass anchored=True."
        )
    if isinstance(prior, Distribution) and not priors.fits(prior, parameter.shape):
        raise ValueError(
            f"a prior of shape {list(prior.batch_shape)} does not fit {describe(parameter)}. Give "
            "each such parameter a group and a prior of its own, or pass anchored=True to centre "
            "one prior on all the current weights."
        )


def refuse_unused_in_loss(param: Tensor, group: Group, describe: Callable[[Tensor], str]) -> None:
    if group["prior"] == "in_loss" and param.grad is None:
        raise SamplingError(
            f"{describe(param)} has prior='in_loss' but no gradient, so it has no prior and would "
            "wander for ever. Add its prior to the loss, or freeze it."
        )


def _distinct(params: Tensor | nn.Module | Iterable[Any]) -> Any:
    if isinstance(params, nn.Module):
        return list(params.named_parameters())
    if isinstance(params, Tensor | set):
        return params  # torch wraps the one and refuses the other.
    first: dict[int, Any] = {}
    for entry in params:
        first.setdefault(id(entry[1] if isinstance(entry, tuple) else entry), entry)
    return list(first.values())
