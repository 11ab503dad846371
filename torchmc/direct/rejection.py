"""Rejection sampling."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmc import arguments
from torchmc.direct.batches import Batches, Source
from torchmc.direct.harvest import Harvest, budget_for, check_fits
from torchmc.draws.conclusion import concluded
from torchmc.draws.draws import Draws
from torchmc.draws.origin import Origin
from torchmc.draws.stores import Stacked
from torchmc.dynamics import metropolis
from torchmc.dynamics.randomness import Randomness
from torchmc.errors import SamplingError
from torchmc.targets.space import Values
from torchmc.tensors import widened

_ROUNDINGS, _LEAST_SLACK, _MOST_SLACK = 4, 2e-4, 1e-2
"""The target may exceed an envelope that touches it by a few roundings of its logarithm, and by
those within a float32 formula, but never by enough to bias the draws."""


class AcceptedDraws(Draws):
    """`Draws`, and the `acceptance_rate` among the `proposals` that were made."""

    def __init__(self, values: Values, harvest: Harvest, seed: int) -> None:
        whole = [name for name, value in values.items() if value.eq(value.round()).all()]
        tables = {name: value.cpu().unsqueeze(0) for name, value in values.items()}
        super().__init__(Stacked(tables, {}, origin=Origin(keys=[seed], discrete=whole)))
        self.acceptance_rate, self.proposals = harvest.rate, harvest.tried


def rejection_sample(
    log_prob: Callable[[Any], Any],
    proposal: Any,
    *,
    k: float | None = None,
    log_k: float | None = None,
    log_proposal: Callable[[Any], Any] | None = None,
    draws: int = 1000,
    budget: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
) -> AcceptedDraws:
    """Independent, exact draws from P̃ = exp(log_prob), under the envelope k·Q̃ ≥ P̃.

    Args:
        log_prob: takes points [batch, *shape] to [batch]. NaN counts as a density of zero.
        proposal: a distribution, whose draws are named "x", or a dict of them by name.
        k: the envelope's factor. Give this or its logarithm, `log_k`.
        log_proposal: log Q̃, if that is not the proposal's own, normalised `log_prob`.
        budget: the most proposals to make. By default 10,000 a draw, and at least 10 million.
        batch_size: the most points in one call of `log_prob`.

    Raises:
        SamplingError: if a proposal shows P̃ above the envelope, or the budget will not do.
    """
    arguments.function("log_prob", log_prob)
    if (k is None) == (log_k is None):
        raise ValueError("give the envelope's factor as either k= or log_k=")
    if log_proposal is not None:
        arguments.function("log_proposal", log_proposal)
    lift = arguments.real(
        "log_k", log_k if k is None else math.log(arguments.real("k", k, above=0))
    )
    draws = arguments.whole("draws", draws, at_least=1)
    budget, source = budget_for(budget, draws), Source("proposal", proposal)
    check_fits(source.example, draws)
    batches, harvest = Batches(batch_size, source.example), Harvest(draws)
    randomness = Randomness(arguments.seed(seed), source.device)

    def trial(count: int) -> tuple[Values, Tensor]:
        values = source.draw(count, randomness)
        points = source.argument(values)
        with randomness.lent():
            target = batches.numbers("log_prob", log_prob, count, points).to(source.device)
            if log_proposal is None:
                under = source.log_prob(values)
            else:
                under = batches.numbers("log_proposal", log_proposal, count, points)
        log_ratio = target.double() - under.to(source.device) - lift
        if (log_ratio > 0).any() and (violation := _violation(log_ratio, target, lift, values)):
            harvest.discard()
            raise SamplingError(violation)
        return values, metropolis.accepts(log_ratio, randomness)[0]

    def accepted() -> AcceptedDraws:
        return AcceptedDraws(harvest.values(), harvest, randomness.seed)

    def run() -> AcceptedDraws:
        if not harvest.gather(trial, batches, budget):
            raise SamplingError(
                f"{harvest.shortfall(budget)} Use a proposal closer to the target and the least k "
                "that covers it, or raise budget. In many dimensions, use torchmc.sample. Note "
                "that NaN counts as a density of zero."
            )
        return accepted()

    return concluded(run, lambda: accepted() if harvest.accepted else None)


def _violation(log_ratio: Tensor, target: Tensor, lift: float, values: Values) -> str | None:
    rounding = torch.finfo(widened(target).dtype).eps * (abs(lift) + target.double().abs())
    slack = (_LEAST_SLACK + _ROUNDINGS * rounding).clamp(max=_MOST_SLACK)
    excess = log_ratio.where((log_ratio > slack) | log_ratio.isposinf(), 0)
    if not excess[worst := excess.argmax()] > 0:
        return None
    place = ", ".join(f"{name} = {value[worst].cpu().numpy()}" for name, value in values.items())
    needed = lift + excess[worst]
    return (
        f"the envelope is violated: at {place}, the target is {excess[worst].exp():.6g} times "
        f"k·Q̃. So k must be at least {needed.exp():.6g} (log_k={needed:.6g}). If no k is enough, "
        "use a proposal with heavier tails. If this is rounding, compute log_prob in float64."
    )
