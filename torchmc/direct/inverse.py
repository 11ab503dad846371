"""Inverse-CDF sampling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchmc import arguments
from torchmc.direct import tabulation
from torchmc.direct.quantiles import Quantiles
from torchmc.draws.room import check_room
from torchmc.dynamics import metropolis
from torchmc.dynamics.randomness import Randomness
from torchmc.errors import SamplingError
from torchmc.tensors import all_finite, as_tensor, on_copies, widened

_CHUNK = 1 << 16


class InverseCDF(Distribution):
    """A distribution of single numbers, drawn as F⁻¹(u) with u uniform.

    Give one of three functions, which works on each element of a float64 tensor.

    Args:
        quantile: F⁻¹ itself.
        cdf: F, which is tabulated and inverted. It may have jumps.
        log_prob: the logarithm of a density, which need not be normalised. It is integrated into
            such a table. NaN counts as a density of zero.
        bounds: `(low, high)`, between which the values lie. Either may be infinite.
        dtype: that of the draws.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        *,
        quantile: Callable[[Tensor], Any] | None = None,
        cdf: Callable[[Tensor], Any] | None = None,
        log_prob: Callable[[Tensor], Any] | None = None,
        bounds: tuple[float, float] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(validate_args=False)
        functions = {"quantile": quantile, "cdf": cdf, "log_prob": log_prob}
        if len(given := [name for name, f in functions.items() if f is not None]) != 1:
            raise ValueError(f"give exactly one of {list(functions)}, got {given}")
        if quantile is not None and bounds is not None:
            raise ValueError("a quantile function sets its own bounds: drop bounds=")
        (name,) = given
        live = partial(_elementwise, name, arguments.function(name, functions[name]))
        function = partial(_detached, live)
        self._like = torch.empty(0, dtype=dtype, device=device)
        if not self._like.is_floating_point():
            raise ValueError(f"dtype must be a floating-point one, got {dtype}")
        self._low, self._high = _ends(bounds)
        self._log_density = None if log_prob is None else live
        self._quantile: Callable[[Tensor], Tensor] = function
        if quantile is None:
            tabulate = tabulation.from_log_density if cdf is None else tabulation.from_cdf
            table = tabulate(function, self._low, self._high, self._like.device)
            self._quantile, self._log_total = Quantiles(table), table.log_total
            self._median = self._quantile(table.levels.new_full((1,), 0.5)).item()
        else:
            levels = torch.arange(1, 1000, dtype=torch.float64, device=self._like.device) / 1000
            if not (function(levels).diff() >= 0).all():
                raise ValueError("a quantile function must never fall or be NaN between 0 and 1")

    @property
    def support(self) -> constraints.Constraint:
        if self._high < math.inf:
            bounded = self._low > -math.inf
            ends = self._low, self._high
            return constraints.interval(*ends) if bounded else constraints.less_than(self._high)
        return constraints.greater_than_eq(self._low) if self._low > -math.inf else constraints.real

    def sample(self, sample_shape: Any = (), *, seed: int | None = None) -> Tensor:
        """Independent draws, in a tensor of this shape, or of this many."""
        sizes = sample_shape if isinstance(sample_shape, tuple | list) else [sample_shape]
        shape = [arguments.whole("sample_shape", size, at_least=0) for size in sizes]
        if math.prod(shape) > _CHUNK and self._like.is_cpu:
            check_room(math.prod(shape) * self._like.element_size(), ValueError, "Ask for fewer.")
        randomness = Randomness(arguments.seed(seed), self._like.device)
        draws = self._like.new_empty(shape)
        for part in draws.view(-1).split(_CHUNK):
            levels = randomness.uniform(part.new_empty(len(part), dtype=torch.float64))
            part.copy_(self._quantile(levels.clamp_(min=2.0**-54)))
        if not all_finite(draws):
            raise SamplingError(
                f"some draws are NaN, or too large for {draws.dtype}: check the function, or pass "
                "dtype=torch.float64"
            )
        if self._log_density is None:
            return draws
        low, high = draws.new_tensor([self._low, self._high])  # Its density is zero on a bound.
        return draws.clamp_(low.nextafter(high), high.nextafter(low))

    def icdf(self, value: Any) -> Tensor:
        """The quantiles at these probabilities."""
        levels = as_tensor(value).detach().to(self._like.device, torch.float64)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError("probabilities must be from 0 to 1")
        return self._quantile(levels.flatten()).view(levels.shape).to(self._like)

    def cdf(self, value: Any) -> Tensor:
        raise NotImplementedError("an InverseCDF has `sample`, `icdf` and `log_prob`, and no `cdf`")

    def log_prob(self, value: Any) -> Tensor:
        """The normalised log density, if the distribution was made from one."""
        if self._log_density is None:
            raise TypeError("an InverseCDF has a density only if it was given log_prob=")
        value = as_tensor(value).to(self._like.device, torch.float64)
        inside = (value > self._low) & (value < self._high)
        heights = self._log_density(value.where(inside, self._median).flatten()).view(value.shape)
        heights = metropolis.admissible(heights - self._log_total)
        return heights.where(inside, -math.inf).to(self._like)


def _elementwise(name: str, function: Callable[[Tensor], Any], points: Tensor) -> Tensor:
    try:
        values = as_tensor(on_copies(function, points))
    except (ValueError, RuntimeError) as error:
        hint = "" if name == "quantile" else " Does it need bounds=?"
        error.add_note(f"{name} is called on a tensor of many values at once.{hint}")
        raise
    if values.numel() != len(points):
        raise ValueError(
            f"{name} must work on each element, but took {len(points)} to shape "
            f"{list(values.shape)}"
        )
    return widened(values).to(points.device).reshape(-1)


def _detached(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    return function(points).detach()


def _ends(bounds: Any) -> tuple[float, float]:
    if isinstance(bounds, tuple | list) and any(end is None for end in bounds):
        raise ValueError(f"for no bound, write torch.inf or -torch.inf; got {bounds!r}")
    ends = as_tensor((-math.inf, math.inf) if bounds is None else bounds).double()
    if ends.shape != (2,) or not ends[0] < ends[1]:
        raise ValueError(f"bounds must be two numbers (low, high), with low < high; got {bounds!r}")
    return ends[0].item(), ends[1].item()
