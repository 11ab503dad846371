"""Draws that a user hands over, as positions of a problem."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchmc.diagnostics.columns import FEWEST_DRAWS
from torchmc.diagnostics.weights import systematic
from torchmc.draws.draws import Draws
from torchmc.targets.space import Space
from torchmc.tensors import as_tensor


def exact_positions(draws: Any, space: Space) -> Tensor:
    """As `positions_of`, for an estimate that any bias of the draws would enter unseen."""
    if isinstance(draws, Draws) and draws.approximate:
        raise ValueError(
            "the draws must be exact, and those of MCLMC, ABC or a minibatch sampler would bias "
            "the result. Use torchmc.sample with its default method."
        )
    return positions_of(draws, space)


def positions_of(draws: Any, space: Space) -> Tensor:
    """As `all_positions`, of equal weight: others are resampled within each chain."""
    position = all_positions(draws, space)
    if not isinstance(draws, Draws):
        return position
    picks = systematic(draws.weights, len(draws), offset=0.5).to(space.device)
    return position.take_along_dim(picks.unsqueeze(-1), dim=1)


def all_positions(draws: Any, space: Space) -> Tensor:
    """[chains, draws, dim].

    Besides `Draws`, it takes values by name, each [chains, draws, *shape], [draws, *shape] or one
    point; and one such array, if there is one variable.
    """
    if not isinstance(draws, Draws | Mapping) and len(space.names) > 1:
        raise TypeError(f"draws must be Draws, or a dict with values for each of {space.names}")
    named = draws if isinstance(draws, Draws | Mapping) else {space.names[0]: draws}
    if missing := [name for name in space.names if name not in named]:
        raise ValueError(f"the draws must be of the target, but have no values for {missing}")
    values, leads = {}, set()
    for name, shape in space.shapes.items():
        value = as_tensor(named[name])
        lead = value.shape[: max(0, value.ndim - len(shape))]
        leads.add(lead)
        if value.shape != lead + shape or len(lead) > 2 or len(leads) > 1 or not lead.numel():
            raise ValueError(
                f"the draws of {name!r} must have shape [chains, draws, *{list(shape)}], with as "
                f"many as the other variables; got {list(value.shape)}"
            )
        values[name] = value.reshape(lead.numel(), *shape)
    position = space.unconstrain_all(values).view(*(1, 1, *lead)[-2:], space.dim)
    if not position.isfinite().all():
        raise ValueError("the draws must be finite, and strictly within the target's constraints")
    return position


def require_enough(position: Tensor, multiple: int = 1) -> Tensor:
    if position.shape[1] < (fewest := multiple * FEWEST_DRAWS):
        raise ValueError(f"this needs at least {fewest} draws a chain, got {position.shape[1]}")
    return position
