"""Turns the checks that would stop a batch of chains into a verdict on each chain."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Validity(TorchFunctionMode):
    """While active, `torch.distributions` and `cholesky` note their conditions, and never raise.

    A branch on a tensor can be neither vectorised nor traced. And with validation simply turned
    off, a value outside a distribution's support would get a finite, wrong density.
    """

    def __init__(self) -> None:
        super().__init__()
        self._conditions: list[Tensor] = []
        self._not_nan: Tensor | None = None

    def applied_to(self, log_density: Tensor) -> Tensor:
        """−∞ unless every condition held."""
        if not self._conditions:
            return log_density
        # Those on a distribution's own numbers are on the CPU, wherever the value is.
        held = torch.cat([c.reshape(-1).to(log_density.device) for c in self._conditions]).all()
        return log_density.where(held, -torch.inf)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch._is_all_true or (
            function is Tensor.__bool__
            and sys._getframe(1).f_globals["__name__"] == "torch.distributions.constraints"
        ):
            if args[0] is not self._not_nan:  # A NaN shows in the density without any help.
                self._conditions.append(args[0])
            return True
        if function is torch.linalg.cholesky:
            factor, info = torch.linalg.cholesky_ex(*args, **(kwargs or {}))
            self._conditions.append(info == 0)
            return factor
        result = function(*args, **(kwargs or {}))
        if function is Tensor.__eq__ and args[0] is args[1]:
            self._not_nan = result
        return result
