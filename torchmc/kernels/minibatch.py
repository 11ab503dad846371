"""The minibatch samplers as kernels. Each chain has its own batches, drawn with replacement."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchmc import arguments
from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness
from torchmc.errors import SamplingError
from torchmc.kernels.kernel import Info, Kernel, Tuning
from torchmc.optim import sghmc, sgld
from torchmc.optim.minibatch import MinibatchSampler
from torchmc.targets.problem import Problem
from torchmc.targets.space import Space
from torchmc.targets.view import View

_TUNING_EPOCHS = 20


class _Center(NamedTuple):
    """It keeps the view that it was made in, so another block's move leaves it unbiased."""

    view: View
    point: Point

    @classmethod
    def at(cls, target: View, position: Tensor) -> _Center:
        view = target.untempered()  # The ladder has yet to be tuned.
        return cls(view, view.evaluate(position))


class _State(NamedTuple):
    """`sampler` holds a [chains, size] tensor for each name, and moves them in place.

    Under tempering each rung has its own. Or the hot ones, which feel little of the gradient's
    noise, would hide the heat of the coldest from the thermometer and from the tuning.
    """

    position: Tensor
    sampler: MinibatchSampler
    center: _Center | None
    warmup: int


@dataclass(frozen=True)
class _Minibatch(Kernel):
    """A minibatch optimizer, on many chains at once.

    Args:
        lr: as for the optimizer of the same name. Left out, it is tuned in the warm-up.
        batch_size: the rows in a minibatch.
        center: values by name, such as a trained model's `state_dict()`, for control variates. The
            gradient is then the full one at the center, plus the minibatch's change from there.
        recenter: move the center to each chain's position every so many steps, as SVRG does.
    """

    lr: float | None = None
    _: KW_ONLY
    batch_size: int
    center: Mapping[str, Any] | None = None
    recenter: int | None = None

    exact = compares_densities = False
    _optimizer: ClassVar[type[MinibatchSampler]]

    def __post_init__(self) -> None:
        if self.lr is not None:
            arguments.real("lr", self.lr, above=0)
        self._settle(batch_size=arguments.whole("batch_size", self.batch_size, at_least=1))
        if self.recenter is not None:
            arguments.whole("recenter", self.recenter, at_least=1)
        if not isinstance(self.center, Mapping | None):
            raise TypeError(
                "center must be values by name, such as model.state_dict(), got "
                f"{type(self.center).__name__}"
            )

    def usual_warmup(self, problem: Problem) -> int:
        """A chain at a tuned `lr` takes some epochs to forget that it was hot."""
        if self.lr is not None:
            return super().usual_warmup(problem)
        return max(2000, _TUNING_EPOCHS * problem.table().size // self.batch_size)

    def init(self, target: View, position: Tensor, *, seed: int = 0, warmup: int = 0) -> _State:
        space, size = target.space, target.problem.table().size
        if self.batch_size >= size and (self.center is not None or self.recenter):
            raise ValueError(
                f"batch_size={self.batch_size} takes all {size} rows, so there is no noise for "
                "center or recenter to remove: leave them out"
            )
        rungs = 1 if target.beta is None else len(target.beta.unique())
        chains = len(position) // rungs
        names = [f"{name} at rung {rung}" for rung in range(rungs - 1) for name in space.names]
        parts = [part.clone().requires_grad_() for part in _pieces(position, space, chains)]
        sampler = self._optimizer(
            list(zip([*names, *space.names], parts, strict=True)),
            self.lr,
            num_data=size,
            prior="in_loss",
            seed=seed,
            distributed=False,
            **self._options(warmup),
        )
        sampler.hold_chains(chains)
        center = None
        if self.center is not None:
            given = space.unconstrain(self.center)
            if not given.isfinite().all():
                raise ValueError("center must be finite, and within the bounds of the prior")
            center = _Center.at(target, given.repeat(len(position), 1))
        elif self.recenter is not None:
            center = _Center.at(target, position)
        return _State(position, sampler, center, warmup)

    def refresh(self, target: View, state: _State) -> _State:
        """The momentum carries on."""
        parts = state.sampler.sampled
        with torch.no_grad():
            torch._foreach_copy_(parts, _pieces(state.position, target.space, len(parts[0])))
        return state

    def step(
        self, target: View, state: _State, tuning: Tuning, randomness: Randomness
    ) -> tuple[_State, Info]:
        position, sampler, center, warmup = state
        if self.recenter and sampler.steps_taken and sampler.steps_taken % self.recenter == 0:
            center = _Center.at(target, position)
        parts, moved = sampler.sampled, torch.empty_like(position)
        gradient, value = self._loss_gradient(target, position, center, randomness)
        # Where the model raised or failed a check, the gradient is finite and means nothing.
        gradient[:, 0].masked_fill_(~value.isfinite(), torch.nan)
        for part, piece in zip(parts, _pieces(gradient, target.space, len(parts[0])), strict=True):
            part.grad = piece
        try:
            sampler.step()
        except SamplingError as error:
            if not value.isfinite().all():
                error.add_note(
                    "A chain is where the density is zero or the model raises, and a minibatch "
                    "kernel cannot reject. A weight with bounds needs a prior with those bounds."
                )
            raise
        if sampler.steps_taken > warmup:
            sampler.expect_equilibrium(jumps=target.beta is not None)
        with torch.no_grad():
            torch._foreach_copy_(_pieces(moved, target.space, len(parts[0])), parts)
        return state._replace(position=moved, center=center), Info({})

    def _loss_gradient(
        self, target: View, position: Tensor, center: _Center | None, randomness: Randomness
    ) -> tuple[Tensor, Tensor]:
        """An unbiased estimate of ∇U/N, and the value that it comes from."""
        data, rows = target.problem.table(), self.batch_size
        if rows >= data.size:
            _, value, gradient = target.evaluate(position)
            return gradient / -data.size, value
        batch = data.rows(randomness.integers(data.size, (len(position), rows)))
        weights = -1 / data.size, -1 / rows
        _, value, gradient = target.part(position, batch, *weights, per_chain=True)
        if center is None:
            return gradient, value
        noisy = center.view.part(center.point.position, batch, *weights, per_chain=True).gradient
        noise = noisy.add(center.point.gradient, alpha=1 / data.size)
        if target.beta is not None:
            noise *= target.beta.unsqueeze(-1)
        return gradient - noise, value

    def _options(self, warmup: int) -> dict[str, Any]:
        return {"warmup": warmup} if self.lr is None else {}


def _pieces(table: Tensor, space: Space, chains: int) -> list[Tensor]:
    """Views of [rungs · chains, dim], in the order of the sampler's tensors."""
    return [piece for rows in table.split(chains) for piece in rows.split(space.sizes, dim=1)]


@dataclass(frozen=True)
class SGLD(_Minibatch):
    """`torchmc.SGLD`, for many chains."""

    _optimizer = sgld.SGLD


@dataclass(frozen=True)
class PSGLD(_Minibatch):
    """`torchmc.PSGLD`, for many chains. It learns its preconditioner in half of the warm-up."""

    _optimizer = sgld.PSGLD

    def _options(self, warmup: int) -> dict[str, Any]:
        if self.lr is None:
            return super()._options(warmup)
        return {"warmup": arguments.whole("warmup", warmup, at_least=2) // 2}


@dataclass(frozen=True)
class SGHMC(_Minibatch):
    """`torchmc.SGHMC`, for many chains."""

    momentum: float = 0.9

    _optimizer = sghmc.SGHMC

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.real("momentum", self.momentum, at_least=0, below=1)

    def _options(self, warmup: int) -> dict[str, Any]:
        return super()._options(warmup) | {"momentum": self.momentum}


@dataclass(frozen=True)
class SGNHT(SGHMC):
    """`torchmc.SGNHT`, for many chains, which share each tensor's thermostat."""

    _optimizer = sghmc.SGNHT
