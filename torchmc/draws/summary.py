"""A table of the draws, with a verdict on the run."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchmc import diagnostics
from torchmc.diagnostics import health
from torchmc.diagnostics.columns import FEWEST_DRAWS
from torchmc.draws.averages import table_moments
from torchmc.draws.stores import Store
from torchmc.tensors import spaced

_MOST_LISTED = 20
"""A value with more elements than this gets one row."""
_MOST_EXAMINED = 256
"""Evenly spaced elements stand for a larger tensor of a model, or of discrete values."""
_MOST_AT_ONCE = 1 << 19

_REMEDIES = health.Remedies(
    "Use a smaller step: lower the kernel's step_size, or give it target_acceptance=0.98 (for "
    "MCLMC, a lower energy_error).",
    "Leave the step to be tuned, or use a longer warmup.",
)


class Row(NamedTuple):
    """Over several elements: the average `mean` and `std`, and the worst of the rest."""

    mean: float
    std: float
    mcse: float
    ess_bulk: float
    ess_tail: float
    rhat: float


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table and a verdict. `faults` is empty for a healthy run."""

    rows: dict[str, Row]
    faults: list[str]
    basis: str

    @property
    def healthy(self) -> bool:
        return not self.faults

    def __repr__(self) -> str:
        width = max(map(len, self.rows), default=0)
        lines = [" " * width + "".join(f"{field:>11}" for field in Row._fields)]
        for name, row in self.rows.items():
            figures = f"{row.mean:11.4g}{row.std:11.4g}{row.mcse:11.2g}"
            figures += f"{row.ess_bulk:11.0f}{row.ess_tail:11.0f}{row.rhat:11.3f}"
            lines.append(f"{name:{width}}{figures}")
        verdict = "Healthy" if self.healthy else "Not to be trusted"
        return "\n".join([*lines, "", f"{verdict}: {self.basis}.", *self.faults])


def summarise(store: Store, model: nn.Module | None, outputs: Tensor | None) -> Summary:
    """A model's parameters get a row each. Given its `outputs`, those are judged in their place."""
    layers = {} if model is None else dict(model.named_parameters())
    buffers = {} if model is None else dict(model.named_buffers())
    chains, draws = store.shape
    stats, discrete = store.stats(), store.origin.discrete
    weights = store.weights().flatten()
    weights = weights / weights.sum()
    if outputs is not None and outputs.eq(outputs[0, 0]).all():
        outputs = None  # They say nothing about the chains.
    rows: dict[str, Row] = {}
    judged: dict[str, Row] = {}
    frozen: list[str] = []
    first = store.first()
    for name in store.names:
        if name in buffers or store.is_constant(name) or not first[name].numel():
            continue
        is_layer = name in layers
        size = first[name].numel()
        sketched = is_layer or (name in discrete and size > _MOST_EXAMINED)
        elements = spaced(size, _MOST_EXAMINED if sketched else size)
        # A store on disk is never read whole.
        width = min(max(1, _MOST_AT_ONCE // len(weights)), _MOST_EXAMINED)
        tables = (store.table(name, some) for some in elements.split(width))
        figures, constant = _figures_of(tables, weights, name in discrete)
        found = dict(_rows(name, figures, constant, None if sketched else first[name].shape))
        rows |= found
        if name in discrete and constant.all():
            frozen.append(name)
        elif not is_layer or outputs is None:
            judged |= found
    if outputs is not None:
        parts = outputs.reshape(chains, draws, -1).split(_MOST_EXAMINED, dim=2)
        found = dict(_rows("outputs", *_figures_of(parts, weights, discrete=False), None))
        rows, judged = rows | found, judged | found
    worst = {name: (row.rhat, min(row.ess_bulk, row.ess_tail)) for name, row in judged.items()}
    faults = list(health.transition_faults(stats, _REMEDIES, store.origin.last_error).values())
    if frozen:
        faults.append(
            f"No chain ever changed {', '.join(frozen)}. Unless that is certain, the chains are "
            "trapped: sum it out, or move it together with what it is tied to."
        )
    if worst:
        faults += health.mixing_faults(worst, chains, draws)
    elif not frozen:
        faults.append("No value ever changed.")
    if not faults and "log_density" in stats:
        rhat = diagnostics.rhat(stats["log_density"]).item()
        if health.GROSS_RHAT < rhat < math.inf:  # It is infinite for a flat density.
            faults.append(f"R-hat is {rhat:.3f} for the log density: the chains disagree.")
    basis = f"{chains} chain{'s' * (chains > 1)} of {draws} draws"
    if store.origin.approximate:
        basis += ", which are approximate"
    if "round_trips" in stats:
        basis += f", with {stats['round_trips'].sum()} round trips"
    if outputs is not None:
        basis += ", judged on the outputs"
        if any(row.rhat > health.GROSS_RHAT for row in rows.values()) and not faults:
            basis += ". The chains disagree on the weights, so rely on predictions alone"
    elif layers:
        basis += ", judged on the weights. A network's have many modes, so prefer summary(x)"
    return Summary(rows, faults, basis)


def _rows(
    name: str, figures: Tensor, constant: Tensor, shape: torch.Size | None
) -> Iterator[tuple[str, Row]]:
    """Elements are listed only if the value's `shape` is given."""
    # What every chain holds at one value is fixed by a constraint, as a correlation's diagonal is.
    kept = ~constant | constant.all()
    if shape is not None and len(figures) <= _MOST_LISTED:
        indices = itertools.product(*map(range, shape))
        for index, row, shown in zip(indices, figures.tolist(), kept, strict=True):
            if shown:
                yield name + (str(list(index)) if index else ""), Row(*row)
    else:
        mean, std, mcse, bulk, tail, rhat = figures[kept].T
        worst = mean.mean(), std.mean(), mcse.max(), bulk.min(), tail.min(), rhat.max()
        yield name, Row(*map(float, worst))


def _figures_of(tables: Iterable[Tensor], weights: Tensor, discrete: bool) -> tuple[Tensor, Tensor]:
    figures, constant = zip(*(_figures(table, weights, discrete) for table in tables), strict=True)
    return torch.cat(figures), torch.cat(constant)


def _figures(columns: Tensor, weights: Tensor, discrete: bool) -> tuple[Tensor, Tensor]:
    """[columns, the fields of `Row`], and whether each column is constant."""
    moments = table_moments(columns, weights)
    mean = moments.mean
    figures = [mean, moments.std]
    if columns.shape[1] < FEWEST_DRAWS:
        figures += [torch.full_like(mean, math.nan)] * 4
    else:
        # Unequal weights cost draws, by Kish's factor.
        kish = 1 / (len(weights) * weights.square().sum())
        terms = columns
        if weights.min() < weights.max():  # Each draw's part in the error of a weighted mean.
            terms = (columns - mean) * (len(weights) * weights).view(*columns.shape[:2], 1)
        figures += [diagnostics.mcse(terms, discrete=discrete)]
        figures += [
            diagnostics.ess(columns, kind, discrete=discrete) * kish for kind in ("bulk", "tail")
        ]
        figures += [diagnostics.rhat(columns, discrete=discrete)]
    slack = 4 * torch.finfo(columns.dtype).eps if columns.is_floating_point() else 0
    constant = columns.amax((0, 1)).double() - columns.amin((0, 1)).double() <= slack * mean.abs()
    return torch.stack([figure.double() for figure in figures], dim=1), constant
