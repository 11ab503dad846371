"""Picks variables, a model's parameters and their priors by glob patterns."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution


def chosen_parameters(model: nn.Module, patterns: str | Iterable[str] | None) -> dict[str, Tensor]:
    named: dict[str, Tensor] = dict(model.named_parameters())
    if patterns is None:
        chosen = {name: param for name, param in named.items() if param.requires_grad}
    else:
        chosen = {name: named[name] for name in matching(patterns, list(named))}
    if not chosen:
        raise ValueError("there is nothing to sample: no parameter has requires_grad=True")
    if odd := [name for name, param in chosen.items() if not param.is_floating_point()]:
        raise TypeError(f"only real floating-point parameters can be sampled, and {odd} are not")
    names = {param: f"parameter {name!r}" for name, param in chosen.items() if param.numel()}
    refuse_aliases(names, names.__getitem__)
    return chosen


def refuse_aliases(params: Iterable[Tensor], describe: Callable[[Tensor], str]) -> None:
    owners: dict[tuple[torch.device, int], Tensor] = {}
    for param in params:
        owner = owners.setdefault((param.device, param.data_ptr()), param)
        if owner is not param and param.data_ptr():
            raise ValueError(
                f"{describe(owner)} and {describe(param)} are two parameters on the same memory, "
                "which would get its noise and its prior twice. Tie them as `b.weight = a.weight`."
            )


def assigned_priors(prior: Any, names: list[str], kind: str = "prior") -> dict[str, Distribution]:
    if not isinstance(prior, Mapping):
        return dict.fromkeys(names, prior)
    covering: dict[str, list[str]] = {name: [] for name in names}
    for pattern in prior:
        for name in _matches(pattern, names):
            covering[name].append(pattern)
    for name, patterns in covering.items():
        if len(patterns) != 1:
            raise ValueError(
                f"the {kind}'s patterns must cover each of {names} exactly once, but {name!r} is "
                f"covered by {patterns or 'none'}"
            )
    return {name: prior[pattern] for name, (pattern,) in covering.items()}


def matching(patterns: str | Iterable[str], names: list[str]) -> list[str]:
    """In the order of `names`. Each pattern must match one."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    found = {name for pattern in patterns for name in _matches(pattern, names)}
    return [name for name in names if name in found]


def _matches(pattern: str, names: list[str]) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"a pattern must be a string, such as '0.*', got {type(pattern).__name__}")
    if found := [name for name in names if fnmatchcase(name, pattern)]:
        return found
    raise ValueError(f"the pattern {pattern!r} matches nothing; the names are {names}")
