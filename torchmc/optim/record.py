"""From a running sampler to `Draws`."""

from typing import Any

from torch import nn

from torchmc import arguments
from torchmc.draws.draws import Draws
from torchmc.draws.snapshots import Snapshots, check_room
from torchmc.draws.stores import Recording
from torchmc.draws.tally import Tally
from torchmc.optim.sampler import Sampler
from torchmc.tensors import working_dtype


def record(
    model: nn.Module, sampler: Sampler, *, burn_in: int, thin: int, keep: int | None = None
) -> Draws:
    """Keep draws of `model` as `sampler` steps, in a `Draws` that fills as the loop runs.

    Nothing is kept during the sampler's warm-up, or while its temperature or `lr` is zero. A draw
    of a minibatch sampler is weighted by the `lr` that made it.
    Steps are the sampler's own count, so a resumed sampler
    does not burn in again.

    Args:
        burn_in: the steps to pass over after the warm-up.
        thin: the steps from one draw to the next, counting only those that could be kept.
        keep: the most draws to hold. On reaching it, every other draw is dropped and `thin`
            doubles, so that at least half this many stay evenly spread over the run.
    """
    if not isinstance(model, nn.Module) or not isinstance(sampler, Sampler):
        raise TypeError(
            "record takes an nn.Module and a torchmc sampler, got "
            f"{type(model).__name__} and {type(sampler).__name__}"
        )
    recorder = _Recorder(
        model,
        sampler,
        burn_in=arguments.whole("burn_in", burn_in, at_least=0),
        thin=arguments.whole("thin", thin, at_least=1),
        keep=None if keep is None else arguments.whole("keep", keep, at_least=1),
    )
    sampler.register_step_post_hook(recorder)
    return recorder.draws


class _Recorder:
    """The step hook."""

    def __init__(
        self, model: nn.Module, sampler: Sampler, burn_in: int, thin: int, keep: int | None
    ) -> None:
        held = set(model.parameters())
        sampled = [p for group in sampler.param_groups for p in group["params"] if p.requires_grad]
        if strangers := [sampler.describe(param) for param in sampled if param not in held]:
            raise ValueError(
                f"the sampler moves {', '.join(strangers[:3])}, which the model does not hold, so "
                "draws would be incomplete. Pass a module that holds every sampled parameter."
            )
        size = sum(param.numel() * working_dtype(param.dtype).itemsize for param in sampled)
        check_room(size * (keep or 1), ValueError)
        sampler.attach(model)
        self._store = Recording()
        self._tally = Tally()
        self.draws = Draws(self._store, model, tally=self._tally)
        self._snapshots = Snapshots(model)
        self._burn_in, self._thin, self._keep = burn_in, thin, keep
        self._due = self._passed_over = 0
        self._stride = 1

    def __call__(self, sampler: Any, *_: Any) -> None:
        weight = sampler.weight()
        steps = sampler.steps - sampler.warmup - self._burn_in
        if steps <= 0:
            return
        self._tally.observe(sampler.transition())
        # Counting steps that cannot be kept would lock the thinning onto a schedule's cycle.
        self._passed_over += weight == 0
        if weight == 0 or (steps - self._passed_over) % self._thin:
            return
        self._due += 1
        if self._due % self._stride == 0 and len(self.draws) == self._keep:
            self._stride *= 2
            self._store.retain(slice(1, None, 2))
            self._tally.halve()
        if self._due % self._stride == 0:
            self._store.append(self._snapshots.take(sampler.draw(), sampler.precisions), weight)
            self._tally.keep()
