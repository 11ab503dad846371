"""The parameters of one group that share a device and a dtype, bound to a back end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from torchmc import shards
from torchmc.backends import backend_for
from torchmc.backends.bundle import Bundle, Coefficients, Operands, dense_strides
from torchmc.optim.checkpoint import SCALARS
from torchmc.optim.groups import Group, noise_key
from torchmc.optim.precisions import Precisions
from torchmc.targets import priors
from torchmc.targets.hierarchy import HierarchicalNormal
from torchmc.tensors import working_dtype

_GIBBS_INTERVAL = 10
"""Steps between two draws of a hierarchical prior's precisions."""


class Block:
    """Holds the parameters' state, and turns the group's prior into a force.

    A Gaussian prior becomes operands of the fused update. Any other is differentiated by
    autograd and added to a copy of the gradients. Of sharded `params`, all else here is the
    rank's own part.
    """

    bundle: Bundle

    def __init__(
        self,
        group: Group,
        params: Sequence[Tensor],
        streams: Sequence[int],
        states: Sequence[Mapping[str, Tensor]],
    ) -> None:
        self.group, self.params, self.streams = group, params, streams
        self.states = [{name: shards.local(t) for name, t in state.items()} for state in states]
        self.weights = [shards.local(param).detach() for param in params]
        self.offsets = list(map(shards.offset_of, params))
        self.shard_group = shards.group_of(params[0])
        self.is_sharded = shards.is_sharded(params[0])
        self.device, self.dtype = params[0].device, working_dtype(params[0].dtype)
        self.sizes = torch.tensor([p.numel() for p in params], dtype=self.dtype, device=self.device)
        self._master = self._copies("master") if self.dtype != params[0].dtype else None
        self._anchor = self._copies("anchor") if group["anchored"] else None
        self._center = self._anchor
        self._precision: list[Tensor] | None = None
        self._decay, self._mean = group["weight_decay"], 0.0
        self._prior: Distribution | None = None
        self._gibbs: Precisions | None = None
        if isinstance(group["prior"], HierarchicalNormal):
            self._gibbs = Precisions(group, params, self.positions, self.states, streams[0])
            self._decay = 1 / group["num_data"]
            self._precision = list(
                map(self._laid_out, self._gibbs.values, self.weights, strict=True)
            )
        elif type(group["prior"]) is Normal:
            self._fold(group["prior"])
        elif isinstance(group["prior"], Distribution):
            self._prior = priors.map_tensors(group["prior"], lambda _, t: t.to(self.device))

    @property
    def positions(self) -> Sequence[Tensor]:
        """The weights in full precision."""
        return self._master or self.weights

    def summed(self, partial: Tensor) -> Tensor:
        """In place, over the ranks that hold the other shards."""
        return shards.summed(partial, self.shard_group)

    def whole_states(self) -> dict[Tensor, dict[str, Tensor]]:
        """As the optimizer holds them. torch.distributed.checkpoint refuses an empty one."""
        return {
            param: {"placeholder": self.sizes.new_zeros(())}
            | {n: t if n in SCALARS else shards.spread_like(param, t) for n, t in state.items()}
            for param, state in zip(self.params, self.states, strict=True)
        }

    def buffers(self, name: str, create: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """The state called `name`, one tensor a parameter; `create` supplies any that is new."""
        fresh = create() if any(name not in state for state in self.states) else self.weights
        for state, weight, default in zip(self.states, self.weights, fresh, strict=True):
            state[name] = self._laid_out(state.get(name, default), weight)
        return [state[name] for state in self.states]

    def filled(self, value: float) -> list[Tensor]:
        return [torch.full_like(weight, value, dtype=self.dtype) for weight in self.weights]

    def bind(self, fault: Tensor, **operands: Any) -> None:
        """Make the bundle, with the sampler's own operands."""
        first = self.params[0]
        exact = self._prior is not None or first.grad_dtype != first.dtype
        self.bundle = backend_for(self.weights[0])(
            Operands(
                self.weights,
                self.streams,
                gradient_dtype=self.dtype if exact else first.dtype,
                master=self._master,
                center=self._center,
                precision=self._precision,
                offsets=self.offsets,
                **operands,
            ),
            noise_key(self.group),
            fault,
        )

    def gradients(self) -> list[Tensor | None]:
        """The loss's gradients, plus that of a prior which the fused update cannot apply."""
        gradients = [param.grad for param in self.params]
        if self.is_sharded:
            gradients = list(map(shards.local, gradients))
        if self._prior is None:
            return gradients
        points = self.positions
        if self._anchor:
            points = [point - anchor for point, anchor in zip(points, self._anchor, strict=True)]
        pulls = [score / -self.group["num_data"] for score in priors.scores(self._prior, points)]
        pairs = zip(pulls, gradients, strict=True)
        return [
            pull if gradient is None else pull.add_(gradient.detach()) for pull, gradient in pairs
        ]

    def forces(self, scaled: bool = False) -> Iterator[Tensor]:
        """∇U/N in full, as new tensors. If `scaled`, times the root of any preconditioner."""
        scales = self.bundle.operands.scale if scaled else None
        for index, gradient in enumerate(self.gradients()):
            force = self.positions[index] - self._mean
            if self._center:
                force -= self._center[index]
            force *= self._decay * self._precision[index] if self._precision else self._decay
            if gradient is not None:
                force += gradient.detach()
            yield force.mul_(scales[index]) if scales else force

    def update(self, rule: Coefficients, step: int) -> None:
        self.bundle.update(Coefficients(*rule[:-2], self._decay, self._mean), step)
        if self._gibbs and self._precision and step % _GIBBS_INTERVAL == 0:
            self._gibbs.redraw(step)
            for spread, precision in zip(self._precision, self._gibbs.values, strict=True):
                spread.copy_(precision)

    def _fold(self, prior: Normal) -> None:
        loc, scale = priors.compact(prior.loc), priors.compact(prior.scale)
        self._decay = 1 / self.group["num_data"]
        if scale.numel() == 1:
            self._decay /= scale.item() ** 2
        else:
            self._precision = [self._laid_out(scale**-2, weight) for weight in self.weights]
        if loc.numel() == 1:
            self._mean = loc.item()
        else:
            self._center = [self._laid_out(loc, weight) for weight in self.weights]
            if self._anchor:
                self._center = [c + a for c, a in zip(self._center, self._anchor, strict=True)]

    def _copies(self, name: str) -> list[Tensor]:
        return self.buffers(name, lambda: [w.to(self.dtype, copy=True) for w in self.weights])

    def _laid_out(self, tensor: Tensor, weight: Tensor) -> Tensor:
        """`tensor` in the form that back ends need beside `weight`: itself, if it has it."""
        form = weight.shape, dense_strides(weight), self.dtype, self.device
        if (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) == form:
            return tensor
        return torch.empty_like(weight, dtype=self.dtype).copy_(tensor)
