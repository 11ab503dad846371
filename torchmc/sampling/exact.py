"""What the MALA, HMC and NUTS optimizers share: one chain of a kernel, on a closure."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT
from torch.utils._pytree import tree_map_only

from torchmc import arguments
from torchmc.dynamics.metrics import Diagonal
from torchmc.dynamics.point import Point
from torchmc.errors import SamplingError, warn
from torchmc.kernels.kernel import TunedKernel, Tuning
from torchmc.optim import replicas
from torchmc.optim.groups import Group, noise_key, settle_prior, starting_lr
from torchmc.optim.plan import fingerprint
from torchmc.optim.sampler import Options, Sampler
from torchmc.optim.tuner import NO_SCHEDULE
from torchmc.sampling import slips
from torchmc.sampling.chains import Chains
from torchmc.sampling.closures import Closure, ClosureProblem
from torchmc.sampling.monitor import Monitor
from torchmc.sampling.starts import check_start
from torchmc.targets.patterns import refuse_aliases
from torchmc.targets.space import Values
from torchmc.targets.target import Target

_DEFAULT_WARMUP = 500


class ExactSampler(Sampler):
    """A sampler with a Metropolis test, whose draws have no bias from the step size.

    Args:
        lr: stands for the leapfrog step h, as num_data·h²/(2·temperature). Left out, it is tuned.
        warmup: the first steps, which tune `lr` and a metric, and are not recorded. The default is
            500 without `lr`, and 0 with it.
        target_acceptance: the mean acceptance probability that the warm-up aims at.

    The other arguments are those of `Sampler`. All groups have one temperature, above zero.
    """

    _takes_bounded_priors = True
    _kernel_class: type[TunedKernel]
    _has_strays: bool

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | None = None,
        *,
        num_data: int,
        warmup: int | None = None,
        target_acceptance: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        if warmup is None:
            warmup = _DEFAULT_WARMUP if lr is None else 0
        warmup = arguments.whole("warmup", warmup, at_least=0)
        if not warmup and (lr is None or target_acceptance is not None):
            raise ValueError(
                "without a warm-up nothing is tuned: give lr, and no target_acceptance"
            )
        kernel = {**self._extra_defaults.get("kernel", {}), "target_acceptance": target_acceptance}
        checked = vars(self._kernel_class(**kernel))
        self._extra_defaults = self._extra_defaults | {
            "warmup": warmup,
            "kernel": {name: checked[name] for name in kernel},
        }
        # Any start will do for the tuning. This one suits a loss of unit curvature.
        super().__init__(params, 0.01 if lr is None else lr, num_data=num_data, **options)

    @property
    def stats(self) -> dict[str, Any]:
        """The latest step's acceptance probability, whether it diverged, and so on."""
        return {name: value.item() for name, value in self.transition().items()}

    def transition(self) -> dict[str, Tensor]:
        return self._stats

    def refresh(self) -> None:
        """Say that the closure now stands for another loss, as after a Gibbs step elsewhere."""
        self._stale = True

    @torch._disable_dynamo
    def step(self, closure: Closure | Sequence[Closure] | None = None) -> Tensor:  # type: ignore[override]
        """One transition. Returns the mean loss at the new point, in float64.

        `closure` calls `backward()` and returns the mean loss over all the data. It is called many
        times. An error of arithmetic at a proposal rejects it; after any other, the parameters are
        put back.
        """
        closures = self._closures(closure)
        if self.is_tuning and any("initial_lr" in group for group in self.param_groups):
            raise ValueError(NO_SCHEDULE)
        if self._fingerprint != self._current_fingerprint():
            self._rebuild_problem()
        problem = self._problem
        problem.closures = closures
        buffers = self._module.buffers() if self._module is not None else ()
        problem.buffers = [(buffer, buffer.clone()) for buffer in buffers]
        values = problem.copies()
        if self.replicas.size > 1 and (not self._chains or replicas.check_is_due(self.steps_taken)):
            replicas.require_alike(self.replicas, list(values.values()))
        strays = self._strays(values)
        for precisions in problem.precisions.values():
            precisions.redraw(self.steps_taken + 1)
            self.refresh()
        try:
            with torch.no_grad():
                if strays:
                    self._has_strays = True
                    slips.check_strays(problem, values, strays)
                chains = self._ready(values)
                before = chains.state
                stats = chains.advance()
                values, _ = problem.space.constrain(chains.state.position[0])
                self._commit(chains, values, stats)
                self._update_buffers(before, chains.state, values)
        finally:
            problem.load(values)
        if chains.steps > self.warmup and self.weight():
            self._inspect(chains)
        _, log_jacobian = problem.space.constrain(chains.state.position[0])
        likelihood = chains.state.log_density[0] - problem.log_prior(values) - log_jacobian
        group = self.param_groups[0]
        return likelihood * (-group["temperature"] / group["num_data"])

    def draw(self) -> dict[Tensor, Tensor]:
        return {param: self._values[name] for name, param in self._problem.params.items()}

    def weight(self) -> float:
        return float(any(group["lr"] for group in self.param_groups))

    def _closures(self, closure: Any) -> Sequence[Closure]:
        if not callable(closure):
            raise TypeError(
                f"{type(self).__name__}.step needs a closure that calls backward() and returns the "
                "mean loss over all the data, as torch.optim.LBFGS does. To save it, use its "
                "state_dict(), not torch.distributed.checkpoint's get_state_dict."
            )
        return [closure]

    def _strays(self, values: Values) -> list[Tensor | None]:
        """Gradients made since the last step, the first time, unless the user changed more too."""
        found = [param.grad for param in self._problem.params.values()]
        if self._has_strays or self._stale or not self._stats or all(g is None for g in found):
            return []
        last = (self._values.get(name, value).to(value.dtype) for name, value in values.items())
        unchanged = all(map(torch.equal, last, values.values(), strict=True))
        return found if self._chains and unchanged else []

    def _batch_sizes(self) -> Sequence[int]:
        return [self.param_groups[0]["num_data"]]

    def _kernel(self) -> TunedKernel:
        return self._kernel_class(**self.param_groups[0]["kernel"])

    def _check_group(self, group: Group) -> None:
        first = self.param_groups[0] if self.param_groups else group
        if not group["step"]:  # A scheduler may later bring it to zero.
            arguments.real("lr", group["lr"], above=0)
        if arguments.real("temperature", group["temperature"], above=0) != first["temperature"]:
            raise ValueError("a Metropolis test needs one temperature for all the groups")
        if group["warmup"] and group["lr"] != first["lr"]:
            raise ValueError(
                "a warm-up tunes each parameter's scale, so groups cannot differ in lr"
            )

    def _forget(self) -> None:
        self._fingerprint: list[Any] = []
        self._chains: Chains | None = None
        self._stats: dict[str, Tensor] = {}
        self._monitor = Monitor()
        self._stale = self._has_strays = False

    def _current_fingerprint(self) -> list[Any]:
        temperatures = [group["temperature"] for group in self.param_groups]
        return [*fingerprint(self.param_groups, self.state), *temperatures]

    def _rebuild_problem(self) -> None:
        for group in self.param_groups:
            self._check_group(group)
            settle_prior(group, bounded=True)
        self._agree()
        self._place_anchors()
        sizes = self._batch_sizes()
        self._problem = ClosureProblem(self.param_groups, self.state, sizes, self.replicas)
        refuse_aliases(self._problem.params.values(), self.describe)
        self._chains, self._fingerprint = None, self._current_fingerprint()

    def _ready(self, values: Values) -> Chains:
        """The chain, standing at `values`, with the step that `lr` now asks for."""
        chains = self._chains = self._chains or self._new_chains()
        problem = self._problem
        held, _ = problem.space.constrain(chains.state.position[0])
        if not all(
            torch.equal(held[name].to(value.dtype), value) for name, value in values.items()
        ):
            problem.load(values)
            chains.state = self._checked_start(chains.target, problem.start()[0])
        elif self._stale:
            chains.state = self._checked_start(chains.target, chains.state.position[0])
        self._stale = False
        if not self.is_tuning:
            chains.warmup.tuning = self._at_current_lr(chains.warmup.tuning)
        return chains

    def _at_current_lr(self, tuning: Tuning) -> Tuning:
        """A scheduler may have changed it. With no tuned metric, the groups' steps make one."""
        problem, step = self._problem, tuning.step_size
        if self.warmup:
            for group in self.param_groups:
                self._check_group(group)
            size = self._step_size(self.param_groups[0])
            return tuning._replace(step_size=torch.full_like(step, size))
        sizes = map(self._step_size, problem.group_of.values())
        scales = [step.new_full((1, n), h) for n, h in zip(problem.space.sizes, sizes, strict=True)]
        return Tuning(torch.ones_like(step), Diagonal(torch.cat(scales, dim=1)), tuning.steps)

    def _new_chains(self) -> Chains:
        group, problem = self.param_groups[0], self._problem
        target, position = Target(problem, chains=1), problem.start()[0]
        values = problem.copies()
        start = self._checked_start(target, position)
        if not self.steps_taken:
            slips.check_gradient_scale(target, start)
        problem.load(values)
        chains = Chains(
            self._kernel(),
            target,
            position[None],
            noise_key(group),
            self.warmup,
            self._step_size(group),
        )
        chains.steps = self.steps_taken
        saved = tree_map_only(Tensor, lambda t: t.to(position.device), group.get("progress"))
        if saved and saved["position"].shape == chains.state.position.shape:
            chains.warmup.load_state_dict(saved["warmup"])
            chains.state = target.evaluate(saved["position"])
        elif saved and self.warmup:
            raise SamplingError(
                "the parameters to sample are not those that this chain began with, so its "
                "tuning does not fit. Make a new sampler."
            )
        return chains

    def _checked_start(self, target: Target, position: Tensor) -> Point:
        point = check_start(target, position, gradient=True)
        if not point.gradient.isfinite().all():
            raise SamplingError("the gradient at the start is not finite: start elsewhere")
        return point

    def _step_size(self, group: Group) -> float:
        return (2 * float(group["lr"]) * group["temperature"] / group["num_data"]) ** 0.5

    def _commit(self, chains: Chains, values: Values, stats: dict[str, Tensor]) -> None:
        """Plain values in the groups survive every way to save an optimizer."""
        self._values, self._stats = values, stats
        for group in self.param_groups:
            group["step"] = chains.steps
            if chains.steps <= self.warmup:
                step = chains.warmup.tuning.step_size.item()
                group["lr"] = group["num_data"] * step**2 / (2 * group["temperature"])
        saved = {"position": chains.state.position, "warmup": chains.warmup.state_dict()}
        self.param_groups[0]["progress"] = saved

    def _update_buffers(self, before: Point, after: Point, values: Values) -> None:
        """Running statistics see each accepted point once, and no other."""
        problem = self._problem
        if problem.changes_buffers and not torch.equal(before.position, after.position):
            problem.buffers = []
            for batch in problem.batches(1):
                problem.log_likelihood(values, batch)

    def _inspect(self, chains: Chains) -> None:
        lr = None if self.warmup else starting_lr(self.param_groups[0])
        dtype, error = self._problem.coarsest, chains.target.autograd.last_error
        for fault in self._monitor.observe(self._stats, chains.state, dtype, lr, error):
            warn(fault)
