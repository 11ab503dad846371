"""Tunes a group's `lr` in a warm-up, so that the chain arrives and is then only slightly heated.

An `lr` that is cool enough to sample with is far too small to get there. So the warm-up first
searches with as large a one as is safe, and then lowers it geometrically to that at which the
noisiest direction, as `torchmc.optim.hot_direction` measures it, has an excess of `AIM`.

All is measured on forces in units where lr · force² is an excess temperature. Every step of the
warm-up waits for the device.
"""

import base64
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchmc.backends.bundle import Coefficients
from torchmc.dynamics.langevin import heat_scale
from torchmc.optim.block import Block
from torchmc.optim.groups import Group
from torchmc.optim.hot_direction import BURST, Picks, noisiest
from torchmc.optim.thermometer import AIM

Array = NDArray[np.float64]

DEFAULT_WARMUP = 2000
FIRST_LR = 1e-6
NO_SCHEDULE = (
    "the warm-up tunes lr, so a scheduler cannot set it. Give lr and no warmup, or build the "
    "scheduler once sampler.is_tuning is False: it then starts from the tuned lr."
)
SEARCH = 0.3
"""The share of the warm-up in which `lr` is large."""
_COOLING = 0.9
"""By this share of it, `lr` has come down."""
_LATE = 0.7
"""What is measured after this share decides the `lr`."""
_BUDGET = 0.3
"""In the search, the most that a step changes the loss by, in nats a datum, unless the loss is
falling steadily. A larger gradient lowers `lr` at once, so the search cannot diverge."""
_GROWTH, _LEAP = 1.3, 4.0
"""The most that `lr` is raised by, at a step of the search and on the word of one burst."""
_BOOST_RATE, _BOOST_BAR = 0.3, 0.4
"""A move's score is 1 if all go downhill, and averages 0 or less in equilibrium."""
_MEMORY = 0.9
_SHORTEST_BURST = 8
_FEWEST_STEPS = 100
"""Fewer late steps than this measure the noise too roughly."""
_WATCHED_CHAINS = 4
"""A burst finds one chain's direction among a few chains, and not among thousands."""
_UNSEEN = 4.0
"""The picks have missed a direction if the force's square is this many times what they imply."""
_TRAVEL, _PULL = 8.0, 16.0
"""Squared standard errors: of the way that a pick was pulled, beyond the largest that chance gives
among them all, and of its pull at the end."""
_LEFTOVER = 9.0
"""The excess temperature that the cooling may leave behind, for the burn-in to remove."""


class Reading(NamedTuple):
    """One step's picks, and the squared norm of all the forces. Those are times `scale`."""

    force: Array
    position: Array
    scale: Array
    stands_for: Array
    square: float


def require_temperature(temperature: float) -> None:
    if temperature == 0:
        raise ValueError(
            "lr is tuned to keep the heating small beside the temperature, so at temperature=0 "
            "it cannot be: give lr"
        )


def refuse_schedules(groups: Sequence[Group]) -> None:
    """A scheduler leaves an "initial_lr", or else is known by the `lr` that it has set."""
    for group in groups:
        if group.get("tuner"):
            if "initial_lr" in group or group["lr"] != group["tuner"].lr:
                raise ValueError(NO_SCHEDULE)
            require_temperature(group["temperature"])


def watch(blocks: Sequence[Block]) -> list[list[Picks]]:
    """The picks of each group that is being tuned."""
    tuned = [block for block in blocks if block.group.get("tuner")]
    return [
        [Picks(block, min(1.0, _WATCHED_CHAINS / block.group["tuner"].chains)) for block in own]
        for _, own in itertools.groupby(tuned, lambda block: id(block.group))
    ]


def read(watched: Sequence[Picks], rule: Coefficients) -> Reading:
    """From the blocks of a group, whose `rule` is given at lr = 1. It is alike on all shards."""
    parts, square = [], 0.0
    for picks in watched:
        block = picks.block
        forces, position = list(block.forces(scaled=True)), picks.of(block.positions)
        scales = block.bundle.operands.scale
        scale = picks.of(scales) if scales else torch.ones_like(position)
        norm = torch.stack(torch._foreach_norm(forces)).square().sum()
        square += block.summed(norm).nan_to_num().item()
        rows = picks.joined(torch.stack([picks.of(forces), position, scale]))
        parts.append(torch.cat([rows, picks.stands_for[None]]).cpu().numpy())
    now, unit = Reading._make([*np.concatenate(parts, axis=1, dtype=float), 0.0]), heat_scale(rule)
    return now._replace(force=now.force * unit, square=square * unit**2)


def _nothing() -> Array:
    return np.zeros(0)


@dataclass(eq=False, repr=False)
class Tuner:
    """For one group. It holds only numbers and arrays, and `encoded` holds them all."""

    chains: int = 1
    """The rows of every tensor are so many independent chains."""
    lr: float = FIRST_LR
    last: Array = field(default_factory=_nothing)
    """The previous step's picked forces and positions."""

    # The search: moving averages of lr, of the squared force and of its squared cosine to a move.
    hottest_lr: float = 0.0
    square: float = 0.0
    alignment: float = 0.0
    boost: float = 0.0
    has_peaked: bool = False

    # The measurement. A level is the noisiest direction's excess for each unit of lr.
    burst: Array = field(default_factory=_nothing)
    filled: int = 0
    unseen: float = 0.0
    levels: Array = field(default_factory=_nothing)
    target: float = 0.0

    # The verdict: each pick's sums of force, of time and of noise, by lr and then by late steps.
    journey: Array = field(default_factory=_nothing)
    ending: Array = field(default_factory=_nothing)

    def encoded(self) -> str:
        """As one plain value, since torch.distributed.checkpoint lets no tensor change shape."""
        arrays = {name: np.asarray(value) for name, value in vars(self).items()}
        return base64.b64encode(safetensors.numpy.save(arrays)).decode()

    @classmethod
    def decoded(cls, text: str) -> Tuner:
        tuner = cls()
        for name, array in safetensors.numpy.load(base64.b64decode(text)).items():
            setattr(tuner, name, array.copy() if array.ndim else array.item())
        return tuner

    def advance(
        self, now: Reading, rule: Coefficients, tau: float, step: int, warmup: int, groups: int
    ) -> float:
        """The `lr` for this step. The `groups` share the aim, as one direction can span them."""
        if self.last.shape != (2, len(now.force)):  # The first step, or a parameter was frozen.
            self.last, self.square = np.stack([now.force, now.position]), now.square
            length = min(BURST, max(_SHORTEST_BURST, warmup // 10))
            self.burst, self.filled = np.zeros((length, len(now.force))), 0
            self.journey, self.ending = np.zeros((2, 3, len(now.force)))
        self._follow(now, step / warmup)
        self._measure(now, rule, step, warmup, AIM / groups)
        safe = self._safe_lr(now, _BUDGET * self.chains / groups / (2 * tau))
        if step <= SEARCH * warmup or not self.target:
            self.has_peaked |= bool(safe < self.lr)
            self.lr = min(self.lr * _GROWTH, safe)
            self.hottest_lr += (1 - _MEMORY) * (self.lr - self.hottest_lr)
        else:
            left = max(1.0, _COOLING * warmup - step)
            planned = self.lr * (self.target / self.lr) ** (1 / left)
            self.lr = min(planned, max(safe, self.target))
        self.last = np.stack([now.force, now.position])
        return self.lr

    def still_pulled(self) -> int | None:
        """A pick that was pulled further than diffusion explains, and is pulled that way still."""
        way, time, spread = self.journey
        pull, steps, noise = self.ending
        travels = way**2 > (_TRAVEL + 2 * math.log(len(way))) * (time + spread)
        goes_on = (pull * time * np.sign(way) > abs(way) * steps / 2) & (pull**2 > _PULL * noise)
        found = np.flatnonzero(travels & goes_on)
        return int(found[0]) if len(found) else None

    def leftover(self, warmup: int) -> float:
        """Roughly the excess temperature that the cooling leaves, for want of rows to average.

        It is rate · N / (4 · batch). The heat of the search stands for N / batch, as its `lr` is
        about the inverse of the curvature.
        """
        if not self.has_peaked or len(self.levels) * len(self.burst) < _FEWEST_STEPS:
            return math.inf
        rate = math.log(max(1.0, self.hottest_lr / self.lr)) / ((_COOLING - SEARCH) * warmup)
        return rate * float(self.levels.mean()) * self.hottest_lr / 4

    def _safe_lr(self, now: Reading, budget: float) -> float:
        """`boost`, a logarithm, rises while moves keep going downhill, and else falls to zero."""
        self.square += (1 - _MEMORY) * (now.square - self.square)
        plain = budget / max(self.square, 1e-30)
        move = (now.position - self.last[1]) / now.scale
        force = now.force * now.stands_for
        size = math.sqrt((force @ now.force) * (move * now.stands_for @ move))
        if size:
            cosine = -float(force @ move) / size
            self.alignment += (1 - _MEMORY) * (cosine**2 - self.alignment)
            score = cosine / math.sqrt(self.alignment or 1.0)
            self.boost += _BOOST_RATE * (score - _BOOST_BAR)
        # A boost that is not used is not saved up.
        self.boost = max(0.0, min(self.boost, math.log(self.lr * _GROWTH / plain)))
        return plain * math.exp(self.boost)

    def _measure(
        self, now: Reading, rule: Coefficients, step: int, warmup: int, aim: float
    ) -> None:
        """Bursts follow one another, so that the last ends with the warm-up."""
        length = len(self.burst)
        if not self.filled and (warmup - step + 1) % length:
            return
        self.burst[self.filled] = now.force
        self.filled += 1
        self.unseen += now.square / self.chains - _UNSEEN * float(now.force**2 @ now.stands_for)
        if self.filled < length:
            return
        noise, whole = noisiest(torch.from_numpy(self.burst), torch.from_numpy(now.stands_for))
        # For a true force, lr times this is a quarter of the curvature times the time step squared.
        stiffness = max(whole, self.unseen / length) * (1 - rule.keep) / (1 + rule.keep)
        level = max(noise, stiffness)
        self.filled, self.unseen = 0, 0.0
        if step - length >= _LATE * warmup:
            self.levels = np.append(self.levels, level)
            level = float(self.levels.mean())
        self.target = min(aim / max(level, 1e-30), _LEAP * self.lr)

    def _follow(self, now: Reading, progress: float) -> None:
        noise = (now.force - self.last[0]) ** 2 / 2
        ones = np.ones_like(noise)
        if progress > SEARCH / 2:
            self.journey += self.lr * np.stack([now.force, ones, self.lr * noise])
        if progress > _LATE:
            self.ending += np.stack([now.force, ones, noise])


def verdict(
    tuner: Tuner,
    watched: Sequence[Picks],
    warmup: int,
    describe: Callable[[Tensor], str],
) -> str | None:
    """The warning that is due at the end of a warm-up that was too short."""
    pick, leftover = tuner.still_pulled(), tuner.leftover(warmup)
    if pick is not None:
        params = [param for picks in watched for param in picks.block.params]
        ends = np.cumsum([count for picks in watched for count in picks.counts])
        cause = f"{describe(params[np.searchsorted(ends, pick, 'right')])} is still travelling"
        remedy = f"Use warmup={5 * warmup} or more, standardise the inputs, or start nearer"
    elif leftover == math.inf:
        cause = "lr could not be measured well"
        remedy = f"Use warmup={DEFAULT_WARMUP}, or give lr"
    elif leftover > _LEFTOVER:
        cause = f"the weights are left with some {leftover:.0f} times the posterior's variance"
        remedy = (
            f"Use warmup={int(float(f'{leftover * warmup / 2:.1g}'))} or more, or larger batches"
        )
    else:
        return None
    return (
        f"a warm-up of {warmup} steps was too short to arrive: {cause}, so the draws that follow "
        f"may not be of the posterior. {remedy}."
    )
