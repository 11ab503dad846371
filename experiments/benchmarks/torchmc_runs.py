"""torchmc's whole run on a `Task`."""

from typing import Any

import torch
from torch import nn
from torch.distributions import LogNormal, Normal

import torchmc
from experiments.benchmarks.tasks import LOG_NOISE_STD, Task
from torchmc.kernels import Kernel
from torchmc.likelihoods import Bernoulli, Gaussian


def posterior_for(task: Task, device: torch.device | str, noise: Any = None) -> torchmc.Posterior:
    """`noise` is a prior on a regression's noise, in place of the task's."""
    noise = noise or LogNormal(0.0, LOG_NOISE_STD)
    layers = [m for a, b in task.layers for m in (nn.Linear(a, b), getattr(nn, task.activation)())]
    model = nn.Sequential(*layers[:-1]).to(device)
    likelihood = Gaussian(noise) if task.regression else Bernoulli()
    return torchmc.Posterior(model, (task.x, task.y), likelihood=likelihood, prior=Normal(0.0, 1.0))


def sample(task: Task, method: Kernel | None, device: str, **lengths: Any) -> Any:
    """Positions [chains, draws, dim]."""
    torch.manual_seed(0)
    draws = torchmc.sample(posterior_for(task, device), method, seed=0, progress=False, **lengths)
    parts = [draws[name].flatten(2) for name in draws.names if name != "noise_std"]
    if task.regression:
        parts.append(draws["noise_std"].log().unsqueeze(2))
    return torch.cat(parts, 2).numpy(force=True)
