"""What SGLD, PSGLD, SGHMC and SGNHT share: everything but the update rule."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim.optimizer import Optimizer, ParamsT

from torchmc import arguments
from torchmc.backends.bundle import Coefficients
from torchmc.errors import SamplingError, SamplingWarning
from torchmc.optim import checkpoint, groups
from torchmc.optim.block import Block
from torchmc.optim.groups import Group
from torchmc.optim.plan import Plan, fingerprint
from torchmc.optim.thermometer import Overheating, Thermometer
from torchmc.targets import priors
from torchmc.tensors import working_dtype

_INSPECTION_INTERVAL = 50
"""Steps between the only moments at which a step waits for the device."""
_USER_FRAME = 6
"""From a helper of `step`, past torch's wrappers, to the line that called it."""


class Options(TypedDict, total=False):
    """The optional arguments of `MinibatchSampler`, which every sampler takes."""

    prior: Distribution | Literal["in_loss"] | None
    weight_decay: float
    anchored: bool
    temperature: float
    seed: int | None


class MinibatchSampler(Optimizer):
    """An optimizer that samples exp(−U / temperature), with U = num_data · loss − log prior.

    Args:
        params: a module, or parameters, named parameters or groups as in `torch.optim`. A group
            can set any argument but `num_data`, `seed` and `warmup`.
        lr: as for `torch.optim.SGD`.
        num_data: the number of terms that the loss, a mean negative log-likelihood, would average
            over the whole data set.
        prior: a distribution, applied elementwise; or "in_loss" if the loss includes
            −log prior / num_data.
        weight_decay: in place of `prior`, a Gaussian one of precision num_data · weight_decay.
        anchored: apply the prior to the distance from the weights as they are now.
        temperature: 1 for the Bayes posterior, 0 to optimise.
        seed: fixes the noise. None draws one from torch's global generator.
    """

    _extra_defaults: Group = {}  # noqa: RUF012

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float,
        *,
        num_data: int,
        prior: Distribution | Literal["in_loss"] | None = None,
        weight_decay: float = 0.0,
        anchored: bool = False,
        temperature: float = 1.0,
        seed: int | None = None,
    ) -> None:
        self._forget()
        defaults = {
            "lr": lr,
            "prior": prior,
            "weight_decay": weight_decay,
            "anchored": anchored,
            "temperature": temperature,
            "sampler": type(self).__name__,
            "format": checkpoint.FORMAT,
            "num_data": arguments.whole("num_data", num_data, at_least=1),
            "seed": _chosen_seed(seed),
            "step": 0,
            "warmup": 0,
            **self._extra_defaults,
        }
        super().__init__(
            params.named_parameters() if isinstance(params, nn.Module) else params, defaults
        )
        if not any(p.requires_grad for group in self.param_groups for p in group["params"]):
            raise ValueError("there is nothing to sample: no parameter has requires_grad=True")
        # The groups have their own copies of the prior. So must groups that are added later.
        if isinstance(prior, Distribution):
            self.defaults["prior"] = priors.elementwise(prior)

    @property
    def steps(self) -> int:
        """The number of steps taken, warm-up included."""
        return self.param_groups[0]["step"]

    @property
    def warmup(self) -> int:
        """The number of first steps in which the sampler tunes itself, and is not recorded."""
        return self.param_groups[0]["warmup"]

    @property
    def heating(self) -> float | None:
        """The hottest tensor's measured temperature over the one asked for: ideally 1.

        It is None until the first window of steps at a temperature above zero has closed: 50
        steps, or 100 at momentum 0.9.
        """
        readings = [t.excess.max() for t in self._thermometers if t.excess is not None]
        return 1 + float(max(readings)) if readings else None

    def add_param_group(self, param_group: Group) -> None:
        run = {key: self.param_groups[0][key] for key in groups.RUN_KEYS if self.param_groups}
        group = groups.complete(param_group, self.defaults | run)
        self._check_group(group)
        super().add_param_group(group)
        sampled = [param for param in group["params"] if param.requires_grad]
        try:
            for param in sampled:
                groups.check_parameter(param, group, self.describe)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        for param in sampled if group["anchored"] else ():
            self.state[param]["anchor"] = param.detach().to(working_dtype(param.dtype), copy=True)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on the gradients that `backward()`, or one call of `closure`, has left.

        Raises:
            SamplingError: for a gradient that is not finite. The step then changes nothing. On a
                GPU the error comes later: at the next draw or checkpoint, or within 50 steps.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        step = self.param_groups[0]["step"] + 1
        plan = self._plan
        if plan is None or plan.fingerprint != fingerprint(self.param_groups, self.state):
            plan = self._new_plan()
        for block in plan.blocks:
            block.bundle.check(block.gradients(), step)
        if len(plan.faults) > 1:
            plan.share_faults()
        if plan.on_host:
            self._raise_fault(plan)
        if plan is not self._plan:
            self._adopt(plan)

        self._before_update(plan.blocks, step)
        for block, thermometer in zip(plan.blocks, self._thermometers, strict=True):
            group = block.group
            lr = float(group["lr"])
            rule = self._rule(group, lr, group["temperature"] / group["num_data"])
            block.update(rule, step)
            thermometer.count(rule, lr)
        self._after_update(plan.blocks, step)
        for group in self.param_groups:
            group["step"] = step
        if step % _INSPECTION_INTERVAL == 0:
            self._inspect()
        return loss

    def state_dict(self) -> dict[str, Any]:
        self._raise_fault(self._plan)
        saved = super().state_dict()
        return saved | {"param_groups": list(map(checkpoint.encode_group, saved["param_groups"]))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            decoded = list(map(checkpoint.decode_group, saved["param_groups"], self.param_groups))
            state.update(checkpoint.decode_state(saved, self.param_groups))
            return {"state": {}, "param_groups": decoded + saved["param_groups"][len(decoded) :]}

        # As the innermost pair of hooks, these keep the state from torch and from no one else.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def draw(self) -> dict[Tensor, Tensor]:
        """Each sampled parameter's current value in full precision, for keeping as a draw."""
        self._raise_fault(self._plan)
        for thermometer in self._thermometers:
            thermometer.expect_equilibrium()
        blocks = self._plan.blocks if self._plan else ()
        return {p: x for b in blocks for p, x in zip(b.params, b.positions, strict=True)}

    def describe(self, param: Tensor) -> str:
        """A parameter as messages name it."""
        if param in self.names:
            return f"parameter '{self.names[param]}'"
        for number, group in enumerate(self.param_groups):
            for index, candidate in enumerate(group["params"]):
                if candidate is param and "param_names" in group:
                    return f"parameter '{group['param_names'][index]}'"
                if candidate is param:
                    return f"parameter {index} of group {number} (shape {list(param.shape)})"
        raise KeyError(param)

    def _rule(self, group: Group, lr: float, tau: float) -> Coefficients:
        """The update, from `torchmc.dynamics.langevin`."""
        raise NotImplementedError

    def _tolerance(self, group: Group) -> float:
        """The excess temperature that is let pass without a warning."""
        return 0.25

    def _check_group(self, group: Group) -> None:
        """Check the sampler's own settings in a new group."""

    def _bind(self, block: Block, fault: Tensor) -> None:
        """Give a block its bundle, with whatever state the sampler keeps."""
        block.bind(fault)

    def _before_update(self, blocks: Sequence[Block], step: int) -> None:
        """Adapt to the step's gradients."""

    def _after_update(self, blocks: Sequence[Block], step: int) -> None:
        """Adapt to the step's outcome."""

    def _forget(self) -> None:
        self._plan: Plan | None = None
        self._thermometers: list[Thermometer] = []
        self.names: dict[Tensor, str] = getattr(self, "names", {})

    def _new_plan(self) -> Plan:
        self._raise_fault(self._plan)
        plan = Plan(self.param_groups, self.state, self.describe)
        if all(param.grad is None for param in plan.params):
            message = (
                "no parameter has a gradient, so all follow their prior: call backward() first"
            )
            warnings.warn(message, SamplingWarning, stacklevel=_USER_FRAME)
        for block in plan.blocks:
            self._bind(block, plan.faults[block.device])
        return plan

    def _adopt(self, plan: Plan) -> None:
        earlier = {tuple(t.block.streams): t for t in self._thermometers}
        self._plan, self._thermometers = plan, []
        for block in plan.blocks:
            self.state.update((p, s) for p, s in zip(block.params, block.states, strict=True) if s)
            if thermometer := earlier.get(tuple(block.streams)):
                thermometer.follow(block)
            self._thermometers.append(
                thermometer or Thermometer(block, self._tolerance(block.group))
            )
        plan.fingerprint = fingerprint(self.param_groups, self.state)

    def _raise_fault(self, plan: Plan | None) -> None:
        if plan and (fault := plan.take_fault()):
            step, param = fault
            raise SamplingError(
                f"the gradient of {self.describe(param)} was NaN or infinite at step {step}, so "
                "that step was not taken. Lower lr, or look for NaN in the batch and the loss."
            )

    def _inspect(self) -> None:
        self._raise_fault(self._plan)
        for thermometer in self._thermometers:
            if found := thermometer.read():
                message = self._overheated(found, thermometer.block.group)
                warnings.warn(message, SamplingWarning, stacklevel=_USER_FRAME)

    def _overheated(self, found: Overheating, group: Group) -> str:
        what = "one direction of the weights" if found.param is None else self.describe(found.param)
        # Under a scheduler, the `lr` that the user can change is the starting one.
        better = found.factor * float(group.get("initial_lr") or group["lr"])
        return (
            f"gradient noise heats {what} to {found.heating:.3g} times the temperature asked for, "
            f"so the draws are too wide. Use lr={better:.2g} or less ({1 / found.factor:.3g} times "
            "smaller) or, on minibatches, larger ones. Then record anew: the draws so far stay hot."
        )


def _chosen_seed(seed: int | None) -> int:
    if seed is not None:
        seed = arguments.whole("seed", seed, at_least=0)
        if seed >= 2**64:
            raise ValueError(f"seed must be below 2**64, got {seed}")
        return seed
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise ValueError(
            "under torch.distributed, seed= is required: the same on all replicas of a model, or "
            "their weights drift apart, and different for independent chains"
        )
    return int(torch.randint(2**63 - 1, (), device="cpu"))
