"""Records to disk, and picks up where a stored run left off.

The user's checkpoint is usually older than the latest commit. The steps between the two are then
taken a second time, and passed over.
"""

import weakref
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchmc import ranks, shards
from torchmc.draws.snapshots import Snapshot, mark
from torchmc.draws.stores import Stacked
from torchmc.errors import warn
from torchmc.optim.checkpoint import prior_of
from torchmc.optim.groups import noise_key
from torchmc.optim.recorder import Recorder
from torchmc.optim.sampler import Sampler
from torchmc.storage import manifest
from torchmc.storage.digests import digest
from torchmc.storage.spool import OPEN, Spool
from torchmc.targets.lending import named_tensors


@dataclass
class _Steps:
    """The latest that has been recorded, and those of the first and the last draw."""

    seen: int = 0
    first_draw: int = 0
    last_draw: int = 0


class DiskRecorder(Recorder):
    store: Spool

    def __init__(
        self, model: nn.Module, sampler: Sampler, burn_in: int, thin: int, path: Any
    ) -> None:
        super().__init__(model, burn_in, thin)
        folder = manifest.folder_for(path, sampler.param_groups[0]["chain"])
        if folder in OPEN and OPEN[folder].source() is sampler:
            raise ValueError(f"this sampler is being recorded to {folder} already: use a new path")
        self.store = Spool(folder, weakref.ref(sampler))
        self._identity = {
            "method": f"record of {type(sampler).__name__}",
            "model": digest([[name, list(p.shape)] for name, p in model.named_parameters()]),
            "burn_in": burn_in,
            "thin": thin,
            "warmup": sampler.warmup,
        }
        self._steps = _Steps()
        self._constants: Snapshot | None = None
        self._refusal: ValueError | None = None
        self._has_begun = self._is_restart = False
        self._first_weights = ""
        # Which rank writes is not known before the first step.
        in_job = ranks.are_several(sampler.distributed) or dist.is_torchelastic_launched()
        if in_job or folder in OPEN:
            self.store.look(self._identity)
        else:
            self.store.open(self._identity, {})
        self._first_look = sampler.register_step_pre_hook(self._before_first_step)
        sampler.register_state_dict_pre_hook(self._before_checkpoint)
        # A pool ends its workers without waiting for their threads.
        weakref.finalize(sampler, self.store.flush_or_log)

    def __call__(self, sampler: Any, *_: Any) -> None:
        if self._refusal:
            raise self._refusal
        step, steps = sampler.steps_taken, self._steps
        if step and not self._has_begun:
            steps = self._begin(sampler)
        if step > steps.seen:
            super().__call__(sampler)
            steps.seen = step
        elif step and step in (steps.first_draw, steps.last_draw):
            self._compare(sampler)

    def _before_first_step(self, sampler: Any, *_: Any) -> None:
        self._first_weights = _weights_of(sampler)

    def _begin(self, sampler: Sampler) -> _Steps:
        """After the first step, when the user's checkpoint is loaded and the ranks have met."""
        team = sampler.replicas if any(map(shards.is_sharded, sampler.sampled)) else ranks.ALONE
        groups, saved = sampler.param_groups, None
        settings = {
            "seed": noise_key(groups[0]),
            "num_data": groups[0]["num_data"],
            "prior": digest(list(map(prior_of, groups))),
        }
        with team.together():
            if not sampler.replicas.rank:
                saved = self.store.open(self._identity, settings)
        self._identity = self._identity | settings
        self._first_look.remove()
        self._has_begun, self._is_restart = True, sampler.steps_taken == 1
        if not (saved := team.exchange(saved)[0]):
            return self._steps
        steps = self._steps = _Steps(**saved["steps"])
        self._passed_over = saved["passed_over"]
        self._tally.load_state_dict(saved["tally"], sampler.sampled[0].device)
        if sampler.steps_taken == steps.seen + 1 and saved["weights"] not in (
            None,
            self._first_weights,
        ):
            self._refuse("weights, which are not those of the checkpoint")
        if steps.last_draw and sampler.steps_taken > steps.seen + self._thin:
            message = (
                f"{self.store.folder} was recorded up to step {steps.seen}, and the sampler goes "
                f"on from step {sampler.steps_taken}. The draws between are missing."
            )
            warn(message, UserWarning)
        return steps

    def _draw(self, sampler: Sampler, weight: float) -> None:
        snapshot, origin = self._take(sampler)
        if self._constants is None:
            self._constants = self._settled_constants(sampler, snapshot)
        steps = self._steps
        steps.seen = steps.last_draw = sampler.steps_taken
        steps.first_draw = steps.first_draw or sampler.steps_taken
        if sampler.replicas.rank:
            return
        values = {
            name: value[None, None]
            for name, value in snapshot.items()
            if value.layout is torch.strided and not _is_among(self._constants, name, value)
        }
        self._tally.keep()
        weights = torch.tensor([weight], dtype=torch.float64, device="cpu")
        draw = Stacked(values, self._constants, weights, self._tally.take(), origin)
        self.store.add(draw, self._state(), self._identity)

    def _settled_constants(self, sampler: Sampler, snapshot: Snapshot) -> Snapshot:
        """At the first draw, since weights may be frozen for only part of the burn-in."""
        marks = [mark(p).tolist() for p in self._model.parameters() if not p.requires_grad]
        self._identity = self._identity | {"frozen weights": digest(marks)}
        self.store.manifest.require(self._identity, self.store.folder)
        if self.store.shape[1]:
            return self.store.constants
        live, sampled = named_tensors(self._model), set(sampler.sampled)
        return {
            name: value
            for name, value in snapshot.items()
            if name in live and live[name] not in sampled and value.layout is torch.strided
        }

    def _compare(self, sampler: Sampler) -> None:
        """A draw that is made a second time should be the one that is stored."""
        snapshot, _ = self._take(sampler)
        if sampler.replicas.rank:
            return
        is_first = sampler.steps_taken == self._steps.first_draw
        stored = self.store.first() if is_first else self.store.last()
        if all(_is_close(value, snapshot.get(name, value)) for name, value in stored.items()):
            return
        if self._is_restart:
            self._refuse("data, lr or first weights")
        message = (
            f"step {sampler.steps_taken} did not repeat the draw in {self.store.folder}, "
            "which is kept. "
            "If only the order of the batches differs, the draws are still of the posterior. If "
            "the data or the loss does, stop and use a new path."
        )
        warn(message, UserWarning)

    def _refuse(self, difference: str) -> NoReturn:
        self._refusal = manifest.another_run(self.store.folder, difference)
        raise self._refusal

    def _before_checkpoint(self, sampler: Any) -> None:
        """A checkpoint must never be ahead of the store, or the draws between would be lost."""
        is_news = self._has_begun and sampler.steps_taken == self._steps.seen and not self._refusal
        if is_news and not sampler.replicas.rank:
            self.store.add(None, self._state(_weights_of(sampler)), self._identity)
            self.store.flush()

    def _state(self, weights: str | None = None) -> dict[str, Any]:
        return {
            "steps": asdict(self._steps),
            "passed_over": self._passed_over,
            "tally": self._tally.state_dict(),
            "weights": weights,
        }


def _weights_of(sampler: Sampler) -> str:
    return digest([mark(p).tolist() for p in sampler.sampled if not shards.is_sharded(p)])


def _is_close(first: Tensor, second: Tensor) -> bool:
    """Another number of ranks or threads rounds differently."""
    return first.shape != second.shape or first.double().allclose(second.double(), 1e-4, 1e-6)


def _is_among(constants: Snapshot, name: str, value: Tensor) -> bool:
    if (held := constants.get(name)) is None:
        return False
    if held is not value and held.dtype == value.dtype and torch.equal(held, value):
        constants[name] = value  # The next look is then by identity.
    return constants[name] is value
