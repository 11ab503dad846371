"""An optimizer's parameter groups and closure, as a problem to sample."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from torchmc import shards
from torchmc.errors import SamplingError
from torchmc.optim.groups import Group, refuse_unused_in_loss
from torchmc.optim.precisions import Precisions
from torchmc.ranks import Ranks
from torchmc.sampling.pooling import pooled_loss
from torchmc.targets.constraints import transform_for
from torchmc.targets.data import Batch
from torchmc.targets.hierarchy import SUFFIX, HierarchicalNormal
from torchmc.targets.precision import check_resolution
from torchmc.targets.priors import JointPrior
from torchmc.targets.problem import Problem
from torchmc.targets.space import Space, Values
from torchmc.tensors import as_tensor

Closure = Callable[[], Any]


class ClosureProblem(Problem):
    """exp(−U / temperature), where closure i gives the mean loss over `sizes[i]` rows.

    Evaluating it overwrites the parameters. `buffers` are put back after every call. Each of
    the `ranks` has an equal share of the rows.
    """

    traceable = False
    remedy_for_noise = (
        "The closure must give the loss on all the data, the same each time: turn off dropout with "
        "model.eval(), and do not move on to another minibatch. After changing the loss on "
        "purpose, call sampler.refresh()."
    )

    def __init__(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, dict[str, Tensor]],
        sizes: Sequence[int],
        ranks: Ranks,
    ) -> None:
        self._ranks = ranks
        self.closures: Sequence[Closure] = ()
        self.buffers: list[tuple[Tensor, Tensor]] = []
        self.changes_buffers = self._has_run = False
        self.coarsest = torch.float64
        """Of the dtypes of the parameters, and of the steps that led to the closure's loss."""
        self.params: Values = {}
        self.group_of: dict[str, Group] = {}
        distributions: dict[str, Distribution] = {}
        for number, group in enumerate(groups):
            prior = _prior_of(group)
            for index, param in enumerate(group["params"]):
                if shards.is_sharded(param):
                    raise ValueError(
                        "a Metropolis test needs the whole model on each rank: use "
                        "DistributedDataParallel, or for a sharded model, SGHMC or SGLD"
                    )
                if param.requires_grad and param.numel():
                    name = f"parameter {index} of group {number}"
                    self.params[name], self.group_of[name] = param, group
                    distributions |= {name: prior} if prior else {}
        centers = {
            name: state[param]["anchor"]
            for name, param in self.params.items()
            if "anchor" in state.get(param, ())
        }
        self.precisions = {
            name + SUFFIX: Precisions(
                self.group_of[name], [param], [param.detach()], [state[param]], label
            )
            for label, (name, param) in enumerate(self.params.items())
            if isinstance(distributions.get(name), HierarchicalNormal)
        }
        self.fixed_prior = not self.precisions
        self._prior = JointPrior(distributions, self.params, centers)
        transforms = {name: transform_for(name, s) for name, s in self._prior.supports.items()}
        self.space = Space(self.params, transforms)
        self._sizes, self._temperature = sizes, groups[0]["temperature"]
        self._batches = [(torch.tensor(index, device="cpu"),) for index in range(len(sizes))]

    def start(self) -> tuple[Tensor, Tensor]:
        position = self.space.inside(self.params)
        return position, torch.zeros_like(position)

    def copies(self) -> Values:
        """Of the parameters as they are now."""
        return {name: param.detach().clone() for name, param in self.params.items()}

    def log_prior(self, values: Values) -> Tensor | float:
        held = {name: gibbs.values[0] for name, gibbs in self.precisions.items()}
        return self._prior.log_prob(values | held) / self._temperature

    def log_likelihood(self, values: Values, batch: Batch) -> Tensor:
        return self.differentiate(values, batch, gradient=False)[0]

    def differentiate(
        self, values: Values, batch: Batch, gradient: bool
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        index = int(batch[0])
        factor = -self._sizes[index] / self._temperature
        loss = self._call(values, index).to(self.space.device, torch.float64)
        slopes = [param.grad for param in self.params.values()]
        if all(slope is None for slope in slopes):
            raise SamplingError("the closure left no gradient: it must call loss.backward()")
        pairs = zip(slopes, values.values(), strict=True)
        return loss * factor, [g if g is None else g.to(v.dtype) * factor for g, v in pairs]

    def batches(self, chains: int) -> Iterable[Batch]:
        return self._batches

    def split(self, batch_size: int | None) -> Sequence[Batch]:
        return self._batches

    def check(self, values: Values, settled: bool) -> None:
        names = {param: name for name, param in self.params.items()}
        for param, name in names.items():
            refuse_unused_in_loss(param, self.group_of[name], names.__getitem__)
        loss = self._call(values, 0, watch=True)
        # `loss.item()` and `loss.double()` hide that the mean was taken in float32.
        dtype = (
            torch.float32 if loss.dtype == torch.float64 and loss == loss.float() else loss.dtype
        )
        size = abs(loss.item()) if settled else min(1.0, abs(loss.item()))
        check_resolution(
            "the closure's loss",
            size * (self._sizes[0] * sum(self._sizes)) ** 0.5 / self._temperature,
            dtype,
            "Take the mean in float64, as in F.cross_entropy(…, reduction='none').double().mean().",
        )

    def load(self, values: Values) -> None:
        with torch.no_grad():
            for name, param in self.params.items():
                param.copy_(values[name])
                param.grad = None
        torch.clear_autocast_cache()  # It would go on serving the earlier weights.

    def _call(self, values: Values, index: int, watch: bool = False) -> Tensor:
        call = partial(self._own_loss, values, index, watch)
        return call() if self._ranks.size == 1 else pooled_loss(self._ranks, call, self.params)

    def _own_loss(self, values: Values, index: int, watch: bool) -> Tensor:
        self.load(values)
        watch, self._has_run = watch or not self._has_run, True
        try:
            with torch.enable_grad():
                loss = self.closures[index]()
        finally:
            for buffer, before in self.buffers:
                self.changes_buffers |= watch and not torch.equal(buffer, before)
                buffer.copy_(before)
        if loss is None or as_tensor(loss).numel() != 1:
            raise TypeError(f"the closure must return the mean loss, one number, got {loss!r}")
        if watch:
            dtypes = _dtypes_behind(loss) | {param.dtype for param in self.params.values()}
            self.coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        return as_tensor(loss).detach().reshape(())


def _dtypes_behind(loss: Any) -> set[torch.dtype]:
    """The graph still has its nodes after `backward()`."""
    nodes, waiting = set(), [getattr(loss, "grad_fn", None)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {output.dtype for node in nodes for output in node._input_metadata}


def _prior_of(group: Group) -> Distribution | None:
    if group["weight_decay"]:
        return Normal(0.0, (group["num_data"] * group["weight_decay"]) ** -0.5)
    return group["prior"] if isinstance(group["prior"], Distribution) else None
