"""A classifier trained or sampled in a plain loop, by one recipe, within a budget of steps."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

import torchmc

_BURN_IN = 0.3
_PREDICTED_ROWS = 2000


class Recipe(NamedTuple):
    """`method` is "SGD" or the name of a sampler. Several chains of SGD are a deep ensemble.

    Under SGD, the prior is the weight decay that stands for it. The chains share the budget.
    `schedule` is "constant", "decay" (ε_t falls tenfold), or "cosine", in so many `cycles`.
    """

    method: str
    lr: float | None
    prior_std: float
    temperature: float = 1.0
    chains: int = 1
    schedule: str = "constant"
    cycles: int = 1
    exploration: float = 0.0

    def __str__(self) -> str:
        parts = [f"lr {self.lr or 'tuned'}", f"prior std {self.prior_std}"]
        parts += [f"{self.cycles} cycles"] * (self.cycles > 1)
        parts += [f"{self.chains} runs"] * (self.chains > 1)
        return ", ".join(parts + [f"T {self.temperature:g}"] * (self.method != "SGD"))


class Job(NamedTuple):
    """`steps`, and roughly `draws`, are totals over the chains."""

    network: Callable[[], nn.Module]
    x: Tensor
    y: Tensor
    batch: int
    steps: int
    draws: int = 100


class Fit(NamedTuple):
    """`probs` takes inputs to class probabilities. `warned` is whether a sampler did."""

    probs: Callable[[Tensor], Tensor]
    warned: bool


def fit(job: Job, recipe: Recipe, seed: int) -> Fit:
    torch.manual_seed(seed)
    job = job._replace(steps=job.steps // recipe.chains)
    if recipe.method == "SGD":
        members = [_optimised(job, recipe) for _ in range(recipe.chains)]
        return Fit(partial(_averaged, members), warned=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        draws = torchmc.merge([_sampled(job, recipe) for _ in range(recipe.chains)])
    warned = any(warning.category is torchmc.SamplingWarning for warning in caught)
    return Fit(partial(_predicted, draws), warned)


def _averaged(members: list[nn.Module], x: Tensor) -> Tensor:
    return torch.stack([model(x).double().softmax(-1) for model in members]).mean(0)


def _predicted(draws: torchmc.Draws, x: Tensor) -> Tensor:
    batches = list(x.split(_PREDICTED_ROWS))
    return draws.predictive(batches, torchmc.likelihoods.Categorical()).probs.double()


def _optimised(job: Job, recipe: Recipe) -> nn.Module:
    assert recipe.lr is not None
    model, decay = job.network().to(job.x.device), 1 / (len(job.x) * recipe.prior_std**2)
    optimizer = torch.optim.SGD(model.parameters(), recipe.lr, momentum=0.9, weight_decay=decay)
    _loop(job, model, optimizer, CosineAnnealingLR(optimizer, job.steps))
    return model.requires_grad_(False)


def _sampled(job: Job, recipe: Recipe) -> torchmc.Draws:
    model, prior = job.network().to(job.x.device), Normal(0.0, recipe.prior_std)
    options: dict[str, Any] = {"warmup": job.steps // 10} if recipe.method == "PSGLD" else {}
    options |= {"num_data": len(job.x), "prior": prior, "temperature": recipe.temperature}
    sampler = getattr(torchmc, recipe.method)(model, lr=recipe.lr, **options)
    burn_in = round(_BURN_IN * job.steps)
    sampling = (job.steps - burn_in) * (1 - recipe.exploration)
    thin = max(1, round(sampling * recipe.chains / job.draws))
    draws = torchmc.record(model, sampler, burn_in=max(0, burn_in - sampler.warmup), thin=thin)
    _loop(job, model, sampler, _scheduler(sampler, recipe, job.steps))
    return draws


def _scheduler(sampler: Any, recipe: Recipe, steps: int) -> LRScheduler | None:
    if recipe.schedule == "decay":
        return torchmc.PolynomialDecayLR(sampler, offset=steps / 65)
    if recipe.schedule == "cosine":
        length = steps // recipe.cycles
        return torchmc.CyclicalCosineLR(sampler, length, exploration=recipe.exploration)
    return None


def _loop(job: Job, model: nn.Module, optimizer: Any, scheduler: LRScheduler | None) -> None:
    for rows in itertools.islice(_batches(job), job.steps):
        optimizer.zero_grad()
        F.cross_entropy(model(job.x[rows]), job.y[rows]).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def _batches(job: Job) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(len(job.x), device=job.x.device).split(job.batch)
