"""One BlackJAX step on the same network: compiled, with donated buffers, under each generator."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from blackjax.sgmcmc import diffusions
from jax.flatten_util import ravel_pytree
from torch import Tensor, nn

from experiments.benchmarks.models import LR, NUM_DATA, Residual, Workload
from experiments.benchmarks.timing import Step

# JAX would otherwise take most of a GPU's memory from torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def contenders(workload: Workload, momentum: bool, whole: bool) -> dict[str, Step]:
    return {
        f"BlackJAX ({generator})": _step(workload, momentum, whole, generator)
        for generator in ("threefry2x32", "rbg")
    }


def _step(workload: Workload, momentum: bool, whole: bool, generator: str) -> Step:
    device = jax.devices("gpu" if workload.x.is_cuda else "cpu")[0]

    def convert(tensor: Tensor) -> Any:
        return jnp.array(tensor.numpy(force=True), device=device)

    names = {param: name for name, param in workload.model.named_parameters()}
    position: Any = {name: convert(param) for param, name in names.items()}
    given: Any = convert(workload.x), convert(workload.y)
    if not whole:
        position = ravel_pytree(position)[0]  # One vector is its quickest form.
        given = position * 1e-3

    def log_posterior(values: Any, x: Any, y: Any) -> Any:
        logits = forward(workload.model, lambda param: values[names[param]], x)
        squares = sum(jnp.sum(value**2) for value in values.values())
        return jax.nn.log_softmax(logits)[jnp.arange(len(y)), y].mean() - squares / (2 * NUM_DATA)

    @partial(jax.jit, donate_argnums=(0, 1))
    def advance(key: Any, state: Any, given: Any) -> Any:
        key, now = jax.random.split(key)
        gradient = jax.grad(log_posterior)(state[0], *given) if whole else given
        if momentum:
            return key, diffusions.sghmc()(now, *state, gradient, LR, 1 / NUM_DATA)
        return key, (diffusions.overdamped_langevin()(now, *state, gradient, LR, 1 / NUM_DATA),)

    state = (position, jax.tree.map(jnp.zeros_like, position)) if momentum else (position,)
    carried: list[Any] = [jax.random.key(0, impl=generator), state]

    def step() -> None:
        carried[:] = advance(carried[0], carried[1], given)
        carried[0].block_until_ready()

    return step


def forward(module: nn.Module, value: Callable[[Any], Any], x: Any) -> Any:
    """The torch module in JAX. `value` gives the array that stands for a parameter."""
    match module:
        case nn.Sequential():
            for child in module:
                x = forward(child, value, x)
            return x
        case Residual():
            return jax.nn.relu(forward(module.branch, value, x) + forward(module.skip, value, x))
        case nn.Linear():
            return x @ value(module.weight).T + value(module.bias)
        case nn.Conv2d():
            padding = [(size, size) for size in module.padding]
            return jax.lax.conv_general_dilated(x, value(module.weight), module.stride, padding)
        case nn.BatchNorm2d():
            x = jax.nn.standardize(x, (0, 2, 3), epsilon=module.eps)
            return x * value(module.weight)[:, None, None] + value(module.bias)[:, None, None]
        case nn.ReLU():
            return jax.nn.relu(x)
        case nn.Tanh():
            return jnp.tanh(x)
        case nn.AdaptiveAvgPool2d():
            return x.mean((2, 3))
        case nn.Flatten():
            return x.reshape(len(x), -1)
    raise TypeError(f"no JAX form of {type(module).__name__}")
