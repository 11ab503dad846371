"""Makes a transformers `Trainer` a loop that samples the posterior."""

from typing import Any

import torch
from torch import Tensor, nn

from torchmc.optim.minibatch import MinibatchSampler

_OTHER_OBJECTIVES = ("weight_decay", "label_smoothing_factor", "neftune_noise_alpha")


def prepare_trainer(trainer: Any, sampler: MinibatchSampler) -> None:
    """Make `sampler` the optimizer of a `transformers.Trainer`, and undo what would bias it.

    Gradients are not clipped, `lr` is the sampler's and does not decay unless a schedule other
    than the linear one was asked for, the model runs in eval mode, and the loss is a mean over
    all the accumulated batches and ranks.
    """
    if not hasattr(trainer, "model_accepts_loss_kwargs"):
        raise TypeError(f"trainer must be a transformers.Trainer, got {type(trainer).__name__}")
    if not isinstance(sampler, MinibatchSampler):
        raise TypeError(
            "a Trainer steps on minibatches, so the sampler must be SGLD, PSGLD, SGHMC or SGNHT; "
            f"got {type(sampler).__name__}"
        )
    args = trainer.args
    is_constant = args.lr_scheduler_type in ("linear", "constant", "constant_with_warmup")
    if sampler.is_tuning and (args.warmup_steps or trainer.lr_scheduler or not is_constant):
        raise ValueError(
            "the sampler tunes lr, so the Trainer cannot schedule it: give the sampler lr, or "
            "leave out warmup_steps, lr_scheduler_type and any scheduler"
        )
    if given := [name for name in _OTHER_OBJECTIVES if getattr(args, name, None)]:
        raise ValueError(
            f"leave {' and '.join(given)} out of the TrainingArguments: the posterior is set by "
            "the model's loss and the sampler's prior"
        )
    trainer.optimizer, trainer.compute_loss = sampler, _Loss(trainer)
    args.max_grad_norm = 0.0
    if args.lr_scheduler_type == "linear":
        args.lr_scheduler_type = type(args.lr_scheduler_type)("constant_with_warmup")
    if sampler.is_tuning:
        trainer.lr_scheduler = _Unscheduled(sampler)


class _Unscheduled:
    """A Trainer with no scheduler makes one, which would overwrite the tuned `lr`."""

    def __init__(self, sampler: MinibatchSampler) -> None:
        self._sampler = sampler

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self._sampler.param_groups]

    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class _Loss:
    """Stands in for `Trainer.compute_loss`, which is called just after `model.train()`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._compute, self._is_tried = trainer, trainer.compute_loss, False

    def __call__(self, model: nn.Module, inputs: Any, *args: Any, **options: Any) -> Any:
        if model.training:
            for module in model.modules():  # A layer saves memory only in training mode.
                module.training = vars(module).get("gradient_checkpointing") is True
            if not self._is_tried:
                self._try(model, inputs, options.get("num_items_in_batch"))
        return self._compute(model, inputs, *args, **options)

    @torch.no_grad()
    def _try(self, model: nn.Module, inputs: Any, count: Tensor | None) -> None:
        """The Trainer takes any model with **kwargs to divide its loss by the count it is given."""
        trainer = self._trainer
        first, again, halved = (
            self._compute(model, dict(inputs), num_items_in_batch=given).mean().item()
            for given in (count, count, count if count is None else 2 * count)
        )
        torch.clear_autocast_cache()
        if abs(first - again) > 1e-5 * abs(first):
            raise ValueError(
                "the model gave one batch two losses, so it defines no posterior. Set the dropout "
                "rates in its config to zero, or turn gradient checkpointing off."
            )
        if halved > 0.75 * first > 0 or halved < 0.75 * first < 0:
            trainer.model_accepts_loss_kwargs = False
            parts = trainer.args.gradient_accumulation_steps * trainer.args.world_size
            if trainer.compute_loss_func and parts > 1:
                raise ValueError("compute_loss_func must divide a sum by its num_items_in_batch")
        self._is_tried = True
