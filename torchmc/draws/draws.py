"""The one result type."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchmc.draws import export
from torchmc.draws.averages import Moments, moments, table_moments
from torchmc.draws.ensemble import Ensemble, Outputs
from torchmc.draws.inputs import batches
from torchmc.draws.joined import joined
from torchmc.draws.predictive import Transform, predictive
from torchmc.draws.stores import Store
from torchmc.draws.summary import Summary, summarise
from torchmc.targets.data import Batch
from torchmc.targets.hierarchy import SUFFIX
from torchmc.targets.posterior import NOISE, Posterior
from torchmc.tensors import spaced, working_dtype
from torchmc.wrappers import bare_model

_MOST_AT_ONCE = 1 << 21
_JUDGED_OUTPUTS = 512


class Draws:
    """Weighted draws of named values, or of a model's parameters and buffers, in memory or on disk.

    Wherever a method takes `x`, that is a tensor, an array, a `Dataset` or a loader, or a tuple or
    dict of the model's arguments. The model runs in eval mode on its own device, and is left as it
    was. `transform` is applied to its output under each draw.
    """

    def __init__(self, store: Store, source: nn.Module | Posterior | None = None) -> None:
        self._store = store
        self._posterior = source if isinstance(source, Posterior) else None
        self._model = source.model if isinstance(source, Posterior) else source

    def __len__(self) -> int:
        """The number of draws in each chain."""
        return self._store.shape[1]

    def __repr__(self) -> str:
        what = ", ".join(self.names) if self._model is None else type(self._model).__name__
        return f"Draws({self._store.shape[0]} × {len(self)} of {what})"

    __iter__ = None  # Draws are reached by name.

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Tensor:
        """[chains, draws, *shape], by the module's own name for a parameter or buffer."""
        table = self._holding(name).table(name)
        if self._store.is_constant(name):
            return table[0, 0].clone().expand_as(table)
        return table.clone(memory_format=torch.contiguous_format)

    @property
    def names(self) -> list[str]:
        return list(self._store.names)

    @property
    def stats(self) -> dict[str, Tensor]:
        """What an exact sampler reported of its transitions, each as [chains, draws]."""
        return self._store.stats()

    @property
    def route(self) -> str | None:
        """How `sample` computed the density, and why in no faster way."""
        return self._store.origin.route

    @property
    def approximate(self) -> bool:
        """Whether their method has a bias that no number of draws removes."""
        return self._store.origin.approximate

    @property
    def weights(self) -> Tensor:
        """[chains, draws], summing to 1. A minibatch optimizer's follow its `lr`."""
        dtype = self._dtype(self.names[0]) if len(self) else None
        return self._shares().to(dtype or torch.get_default_dtype()).view(self._store.shape)

    def mean(self, name: str) -> Tensor:
        """The weighted mean."""
        return self._moments(name).mean

    def std(self, name: str) -> Tensor:
        """The weighted standard deviation."""
        return self._moments(name).std

    def flush(self) -> None:
        """Commit at once the draws that `record` would write to its `path` within a second."""
        self._store.flush()

    def using(self, model: nn.Module | Posterior) -> Draws:
        """The same draws, to be run in another instance of their model, or of their `Posterior`."""
        if not isinstance(model, nn.Module | Posterior):
            raise TypeError(
                f"model must be an nn.Module or a Posterior, got {type(model).__name__}"
            )
        draws = Draws(self._store, bare_model(model))
        if len(draws):
            ensemble = draws._ensemble()
            ensemble.check()
            known = {*self.names, *ensemble.marks}
            if extra := [n for n, _ in ensemble.model.named_parameters() if n not in known]:
                raise ValueError(f"the draws are of another model, which had no {extra[:3]}")
        return draws

    def predict(self, x: Any, transform: Transform = None) -> Moments:
        """The weighted `.mean` and `.var` of the outputs. Memory does not grow with the draws."""
        return Moments(*self._ensemble().reduce(batches(x, self._inputs), moments, transform))

    def predictive(self, x: Any, likelihood: Any = None, transform: Transform = None) -> Any:
        """The distribution of new targets at `x`, observation noise included.

        It has `log_prob(y)` and `log_likelihood(y)`. `Categorical()` and `Bernoulli()` add `probs`,
        `uncertainty` and scores; `Gaussian(std)` adds `mean`, `std`, `uncertainty` and `interval`.
        The likelihood defaults to that of the `Posterior`.
        """
        if likelihood is None and self._posterior is not None:
            likelihood = self._posterior.likelihood
        elif likelihood is None:
            likelihood = self._store.origin.rebuilt_likelihood()
        return predictive(self._ensemble(), x, likelihood, transform, self._noise())

    def outputs(self, x: Any, transform: Transform = None) -> Tensor:
        """Every draw's output, as [chains, draws, *output]."""
        return self._outputs(batches(x, self._inputs), transform)

    def summary(self, x: Any = None, transform: Transform = None) -> Summary:
        """A printable table, and a verdict on the run.

        A model is judged on its outputs at `x`, by default some rows of its `Posterior`'s data.
        """
        store, outputs = self._holding(), None
        if x is not None:
            outputs = self._outputs([next(batches(x, self._inputs))], transform, thinned=True)
        elif self._posterior is not None:
            outputs = self._judged_outputs(self._posterior, transform)
        return summarise(store, self._model, outputs)

    def to_arviz(self, log_likelihood: bool = False) -> Any:
        """ArviZ's container. `log_likelihood` adds that of each example, which its LOO needs."""
        store = self._holding()
        values = {name: store.table(name) for name in self.names if not store.is_constant(name)}
        groups = {"posterior": values, "sample_stats": self.stats}
        if log_likelihood:
            if self._posterior is None:
                raise ValueError("log-likelihoods need draws from sample() on a torchmc.Posterior")
            parts = [
                (self._pointwise(self._posterior, b), b[-1]) for b in self._posterior.batches(1)
            ]
            terms, targets = zip(*parts, strict=True)
            groups["log_likelihood"] = {"y": torch.cat(terms, dim=2)}
            if len({target.shape[1:] for target in targets}) == 1:
                groups["observed_data"] = {"y": torch.cat(targets).squeeze(-1)}
        return export.to_arviz(groups, self.weights)

    def _shares(self) -> Tensor:
        weights = self._store.weights().flatten()
        return weights / weights.sum()

    def _holding(self, name: str | None = None) -> Store:
        if not len(self):
            raise ValueError(
                "there are no draws yet. The first comes burn_in + thin steps after the sampler's "
                "warm-up, and none is kept while the temperature or lr is zero. Of several "
                "ranks, only a chain's first records."
            )
        if name is not None and name not in self:
            raise KeyError(f"there are no draws of {name!r}; the names are {self.names}")
        return self._store

    def _ensemble(self) -> Ensemble:
        if self._model is None:
            raise TypeError(
                "there is no model to predict with. If these draws are of a model's weights, pass "
                "it to torchmc.load or draws.using."
            )
        others = [name + SUFFIX for name in self.names]
        if self._noise() is not None:
            others.append(NOISE)
        snapshots, marks = self._holding().snapshots(), self._store.origin.marks
        shares = self._shares().tolist()
        return Ensemble(self._model, snapshots, shares, others, marks, self._inputs)

    @property
    def _inputs(self) -> int | None:
        return self._posterior.inputs if self._posterior else None

    def _noise(self) -> Tensor | None:
        """Each draw's noise std, if that was sampled."""
        sampled = self._store.origin.samples_noise or getattr(
            self._posterior, "samples_noise", False
        )
        return self._store.table(NOISE).flatten(0, 1) if sampled else None

    def _outputs(
        self, inputs: Iterable[Any], transform: Transform, thinned: bool = False
    ) -> Tensor:
        @functools.cache
        def judged(size: int, device: torch.device) -> Tensor:
            return spaced(size, _JUDGED_OUTPUTS).to(device)

        def stack(outputs: Outputs) -> list[Tensor]:
            values = [o.take(judged(o.numel(), o.device)) if thinned else o for o, _ in outputs]
            # Batches are joined along the first dimension, so the draws go last for now.
            return [torch.stack(values).movedim(0, -1)]

        (joined,) = self._ensemble().reduce(inputs, stack, transform)
        joined = joined.movedim(-1, 0).unflatten(0, self._store.shape).contiguous()
        return joined.cpu() if thinned else joined

    def _judged_outputs(self, posterior: Posterior, transform: Transform) -> Tensor:
        batch = posterior.probe(_JUDGED_OUTPUTS)
        args, kwargs = posterior.arguments(batch)

        def identified(output: Any) -> Tensor:
            return posterior.likelihood.identified(output, batch[-1])

        return self._outputs([kwargs or args], transform or identified, thinned=True)

    def _pointwise(self, posterior: Posterior, batch: Batch) -> Tensor:
        args, kwargs = posterior.arguments(batch)
        likelihoods = posterior.likelihood.by_draw(self._noise())

        def log_prob(output: Any) -> Tensor:
            return next(likelihoods).log_prob(output, batch[-1]).cpu()

        return self._outputs([kwargs or args], log_prob)

    def _dtype(self, name: str) -> torch.dtype:
        return working_dtype(self._store.first()[name].dtype)

    def _moments(self, name: str) -> Moments:
        """In float64. A large table is read a draw at a time."""
        store, shares = self._holding(name), self._shares()
        like = store.first()[name]
        if store.is_constant(name):
            found = Moments(like.clone(), torch.zeros_like(like))
        elif len(shares) * like.numel() <= _MOST_AT_ONCE:
            found = table_moments(store.table(name).reshape(*store.shape, like.numel()), shares)
        else:
            pairs = zip(store.snapshots(), shares.tolist(), strict=True)
            found = moments((draw[name].double(), share) for draw, share in pairs if share)
        return Moments(*(t.reshape(like.shape).to(self._dtype(name)) for t in found))


def merge(runs: Iterable[Draws], *, trim: bool = False) -> Draws:
    """The chains of independent runs on one target, side by side. Each chain weighs the same.

    Runs must be of one length, unless `trim` cuts the ends off the longer ones.
    """
    runs = list(runs)
    if not runs or not all(isinstance(run, Draws) for run in runs):
        raise TypeError("merge takes a list of Draws. Open stored ones with torchmc.load.")
    if len(set(map(len, runs))) > 1 and not trim:
        raise ValueError(
            f"the runs have {list(map(len, runs))} draws a chain. Pass trim=True to cut them all "
            "to the shortest."
        )
    return Draws(joined([run._holding() for run in runs]), runs[0]._posterior or runs[0]._model)
