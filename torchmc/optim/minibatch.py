"""What SGLD, PSGLD, SGHMC and SGNHT share: everything but the update rule."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchmc import arguments, shards
from torchmc.backends.bundle import Coefficients
from torchmc.errors import SamplingError, warn
from torchmc.optim import replicas, tuner
from torchmc.optim.block import Block
from torchmc.optim.clipping import ClippingWatch
from torchmc.optim.groups import Group, starting_lr, tau_of
from torchmc.optim.hot_direction import Picks
from torchmc.optim.pace import PaceWatch
from torchmc.optim.plan import Plan, fingerprint
from torchmc.optim.sampler import Options, Sampler
from torchmc.optim.thermometer import AIM, Overheating, Thermometer
from torchmc.ranks import ALONE

_INSPECTION_INTERVAL = 50
"""Steps between the only moments at which a step waits for the device."""
_PROBATION = 64
"""The first steps, in which replicas are not yet known to share their gradients."""


class MinibatchSampler(Sampler):
    """A sampler that takes one fused step on each minibatch's gradient, with no test.

    Args:
        lr: left out, each group that has none of its own tunes one, to keep the heating small.
        warmup: the first steps, which do that and are not recorded. The default is 2000.

    The other arguments are those of `Sampler`.
    """

    _own_warmup = 0
    """The default with `lr` given, for a sampler that has something else to learn."""
    _is_built = False

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | None = None,
        *,
        num_data: int,
        warmup: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, num_data=num_data, **options)
        default = tuner.DEFAULT_WARMUP if self._tunes_lr else self._own_warmup
        if not default and warmup:
            raise ValueError(
                "with lr given, a warmup has nothing to tune: leave lr out, or pass over the "
                "first steps with record's burn_in"
            )
        if self._tunes_lr and warmup == 0:
            raise ValueError("with warmup=0 nothing is tuned: give lr, or a longer warmup")
        if warmup is not None:
            default = arguments.whole("warmup", warmup, at_least=min(1, default))
        for group in (self.defaults, *self.param_groups):
            group["warmup"] = default
        self._is_built = True

    @property
    def is_tuning(self) -> bool:
        return super().is_tuning and self._tunes_lr

    @property
    def _tunes_lr(self) -> bool:
        """Such a group has a "tuner", which becomes None when it is done."""
        return any("tuner" in group for group in self.param_groups)

    @property
    def heating(self) -> float | None:
        """The hottest tensor's measured temperature over the one asked for: ideally 1.

        It is None until the first window of steps at a temperature above zero has closed: 50
        steps, or 100 at momentum 0.9, after any tuning of `lr`.
        """
        readings = [t.excess.max() for t in self._thermometers if t.excess is not None]
        return 1 + float(max(readings)) if readings else None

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
        plan, is_first, is_tuning = self._plan, not self.state, self.is_tuning
        if plan is None or plan.fingerprint != fingerprint(self.param_groups, self.state):
            plan = self._new_plan()
        for block in plan.blocks:
            block.bundle.check(block.gradients(), step)
        plan.share_faults(self.replicas if self._ranks_may_differ(plan, step) else ALONE)
        if plan.on_host or is_tuning:
            self._raise_fault(plan)
        if plan is not self._plan:
            self._adopt(plan)
            if is_first and self._is_dry_run(plan):
                return loss

        if is_tuning:
            tuner.refuse_schedules(self.param_groups)
        self._clipping.observe(plan.blocks, step)
        self._before_update(plan.blocks, step)
        if is_tuning:
            self._tune(plan, step)
        for block, thermometer in zip(plan.blocks, self._thermometers, strict=True):
            group = block.group
            lr = float(group["lr"])
            rule = self._rule(group, lr)
            block.update(rule, step)
            thermometer.count(rule, lr)
        self._after_update(plan.blocks, step)
        for group in self.param_groups:
            group["step"] = step
        torch.clear_autocast_cache()  # It would go on serving the earlier weights.
        if self.replicas.size > 1 and replicas.check_is_due(step):
            copies = [x for block in plan.blocks if not block.is_sharded for x in block.positions]
            replicas.require_alike(self.replicas, copies)
        if plan.on_host:
            self._report_clipping()
        if is_tuning and step == self.warmup:
            self._end_tuning()
        if step % _INSPECTION_INTERVAL == 0:
            self._inspect()
        return loss

    def add_param_group(self, param_group: Group) -> None:
        given = self.defaults | param_group if isinstance(param_group, dict) else {}
        if given.get("lr", 0.0) is not None:
            super().add_param_group(param_group)
            return
        if self._is_built and (self.steps_taken or not self.is_tuning):
            raise ValueError("a group that is added now misses the tuning: give it an lr")
        tuner.require_temperature(given["temperature"])
        super().add_param_group(param_group | {"lr": tuner.FIRST_LR})
        self.param_groups[-1]["tuner"] = tuner.Tuner()

    def state_dict(self) -> dict[str, Any]:
        self._raise_fault(self._plan)
        saved = super().state_dict()
        for group in saved["param_groups"]:
            if "tuner" in group:
                group["tuner"] = group["tuner"].encoded() if group["tuner"] else ""
        return saved

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._is_built = True
        for group in self.param_groups:
            if isinstance(text := group.get("tuner"), str):
                group["tuner"] = tuner.Tuner.decoded(text) if text else None

    def hold_chains(self, chains: int) -> None:
        """Say that the rows of every tensor are so many chains, whose losses are added up."""
        for group in self.param_groups:
            if group.get("tuner"):
                group["tuner"].chains = chains

    def weight(self) -> float:
        return sum(float(group["lr"]) for group in self.param_groups if group["temperature"] > 0)

    def expect_equilibrium(self, jumps: bool = False) -> None:
        """Say that draws are being kept, which makes the check of the heating stricter.

        With `jumps`, something else is about to move the weights, which is then no sign of burn-in.
        """
        for thermometer in self._thermometers:
            thermometer.expect_equilibrium(jumps)

    def draw(self) -> dict[Tensor, Tensor]:
        self._raise_fault(self._plan)
        self.expect_equilibrium()
        self._pace.has_drawn = True
        blocks = self._plan.blocks if self._plan else ()
        pairs = [pair for b in blocks for pair in zip(b.params, b.positions, strict=True)]
        return {param: shards.spread_like(param, position) for param, position in pairs}

    def _rule(self, group: Group, lr: float) -> Coefficients:
        """The update, from `torchmc.dynamics.langevin`."""
        raise NotImplementedError

    def _tolerance(self, group: Group) -> float:
        """The excess temperature that is let pass without a warning."""
        return 0.25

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
        self._watched: list[list[Picks]] = []
        self._clipping, self._pace, self._probation = ClippingWatch(), PaceWatch(), _PROBATION

    def _new_plan(self) -> Plan:
        self._raise_fault(self._plan)
        if self._plan is None:
            self._agree()
        self._place_anchors()
        plan = Plan(self.param_groups, self.state, self.describe)
        if all(param.grad is None for param in plan.params):
            message = (
                "no parameter has a gradient, so all follow their prior: call backward() first"
            )
            warn(message)
        for block in plan.blocks:
            if block.group.get("tuner") and not self.is_tuning:
                raise SamplingError(
                    f"{self.describe(block.params[0])} was frozen in the warm-up, so its group "
                    "has no tuned lr. Give that group an lr when the sampler is built."
                )
            self._bind(block, plan.faults[block.device])
        return plan

    def _adopt(self, plan: Plan) -> None:
        earlier = {tuple(t.block.streams): t for t in self._thermometers}
        self._plan, self._thermometers, self._watched = plan, [], []
        for block in plan.blocks:
            self.state.update(block.whole_states())
            if thermometer := earlier.get(tuple(block.streams)):
                thermometer.follow(block)
            self._thermometers.append(
                thermometer or Thermometer(block, self._tolerance(block.group))
            )
        plan.fingerprint = fingerprint(self.param_groups, self.state)

    def _tune(self, plan: Plan, step: int) -> None:
        self._watched = self._watched or tuner.watch(plan.blocks)
        groups = [watched[0].block.group for watched in self._watched]
        lrs = torch.empty(len(groups), dtype=torch.float64, device="cpu")
        for index, (group, watched) in enumerate(zip(groups, self._watched, strict=True)):
            tau = tau_of(group)
            rule = self._rule(group, 1.0)
            reading = tuner.read(watched, rule)
            lrs[index] = group["tuner"].advance(reading, rule, tau, step, self.warmup, len(groups))
        self.replicas.broadcast(lrs)  # Machines of different kinds round differently.
        for group, lr in zip(groups, lrs.tolist(), strict=True):
            group["lr"] = group["tuner"].lr = lr

    def _end_tuning(self) -> None:
        for thermometer in self._thermometers:
            thermometer.restart()
        message = None
        for watched in self._watched:
            group = watched[0].block.group
            message = message or tuner.verdict(group["tuner"], watched, self.warmup, self.describe)
            group["tuner"] = None
        if message:
            warn(message)

    def _ranks_may_differ(self, plan: Plan, step: int) -> bool:
        """In their faults. Replicas that have stayed alike share gradients, and so share a NaN."""
        self._probation -= 1
        is_read_late = not plan.on_host and step % _INSPECTION_INTERVAL == 0
        return plan.is_sharded or self._probation >= 0 or is_read_late

    def _is_dry_run(self, plan: Plan) -> bool:
        """torch.distributed.checkpoint has the state made by a step with no lr or gradient."""
        if any(group["lr"] for group in self.param_groups):
            return False
        gradients = [shards.local(param.grad) for param in plan.params if param.grad is not None]
        if any(self.replicas.exchange(any(bool(gradient.any()) for gradient in gradients))):
            return False
        self._forget()
        return True

    def _report_clipping(self) -> None:
        if norm := self._clipping.read():
            message = (
                f"the gradient's norm is pinned at {norm:.3g}, so it is clipped. That weakens "
                "the data's pull, and the draws are not of the posterior. Turn clipping off and "
                "lower lr; for a transformers Trainer, call torchmc.prepare_trainer."
            )
            warn(message)

    def _raise_fault(self, plan: Plan | None) -> None:
        if plan and (fault := plan.take_fault()):
            step, param = fault
            raise SamplingError(
                f"the gradient of {self.describe(param)} was NaN or infinite at step {step}, so "
                "that step was not taken. Lower lr, or look for NaN in the batch and the loss."
            )

    def _inspect(self) -> None:
        self._raise_fault(self._plan)
        self._report_clipping()
        for thermometer in () if self.is_tuning else self._thermometers:
            if found := thermometer.read():
                message = self._overheated(found, thermometer.block.group)
                warn(message)
        blocks = [thermometer.block for thermometer in self._thermometers]

        def fastest(group: Group) -> Coefficients:
            """A schedule may start low, or end low."""
            return self._rule(group, max(starting_lr(group), float(group["lr"])))

        if factor := self._pace.read(blocks, fastest):
            message = (
                f"lr is far too small: the weights take over {factor / (2 * AIM):.0f} steps to "
                "forget where they were, so the draws are too narrow. Try an lr "
                f"{factor:.1g} times as large, or leave it out, to have it tuned."
            )
            warn(message)

    def _overheated(self, found: Overheating, group: Group) -> str:
        what = "one direction of the weights" if found.param is None else self.describe(found.param)
        better = found.factor * starting_lr(group)
        return (
            f"gradient noise heats {what} to {found.heating:.3g} times the temperature asked for, "
            f"so the draws are too wide. Use lr={better:.2g} or less ({1 / found.factor:.3g} times "
            "smaller) or, on minibatches, larger ones. Then record anew: the draws so far stay hot."
        )
