"""Turns each chain's product of the data with a vector into one product of matrices."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.matmul, torch.mv, Tensor.matmul, Tensor.__matmul__, Tensor.mv)


class VectorsFirst(TorchFunctionMode):
    """`vmap` stacks the vectors of v·Xᵀ into a matrix, but runs X·v a chain at a time."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs and all(type(operand) is Tensor for operand in args[:2]):
            if function in _PRODUCTS and (args[0].ndim, args[1].ndim) == (2, 1):
                return args[1] @ args[0].T
            if function is F.linear and args[0].ndim == 2 and args[1].shape[:-1] == (1,):
                product = (args[1][0] @ args[0].T).unsqueeze(-1)
                return product if len(args) < 3 or args[2] is None else product + args[2]
        return function(*args, **(kwargs or {}))
