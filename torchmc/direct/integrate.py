"""Plain Monte Carlo integration."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Uniform

from torchmc import arguments
from torchmc.direct.batches import Batches, Source
from torchmc.draws.averages import Estimate
from torchmc.dynamics.randomness import Randomness
from torchmc.errors import SamplingError, warn
from torchmc.targets.priors import compact
from torchmc.tensors import as_tensor, widened

_FEWEST_EFFECTIVE = 20
_FEWEST_FLOATS = 1e5
"""Along each side of a box. With fewer, its points are float64."""


def integrate(
    function: Callable[[Any], Any],
    over: Any,
    *,
    draws: int = 1_000_000,
    batch_size: int | None = None,
    seed: int | None = None,
) -> Estimate:
    """A function's mean under a distribution, or its integral over a box, in constant memory.

    Args:
        function: takes points [batch, *shape] to values [batch, ...].
        over: a distribution, a dict of them by name, or the corners `(low, high)` of a box.
        batch_size: the most points in one call of `function`. By default, what takes a few MB.

    Returns:
        `.mean` and `.stderr`, in float64, each shaped as one value.

    Warns:
        SamplingWarning: if so few draws make up the variance that `stderr` means little.
    """
    arguments.function("function", function)
    draws = arguments.whole("draws", draws, at_least=2)
    over, volume = _box(over) if isinstance(over, tuple | list) else (over, 1.0)
    source = Source("over", over)
    batches, sums = Batches(batch_size, source.example), _Sums()
    randomness = Randomness(arguments.seed(seed), source.device)
    while rows := min(batches.size, draws - sums.count):
        points = source.argument(source.draw(rows, randomness))
        with randomness.lent():
            sums.add(batches.call("function", function, rows, points))
    mean, stderr = sums.estimate()
    if not stderr.isfinite().all():
        raise SamplingError(
            "the function was NaN or infinite at some points, or too large to square. Restrict "
            "the region, or give it a value there with torch.where."
        )
    if (effective := sums.effective()) < min(_FEWEST_EFFECTIVE, draws / _FEWEST_EFFECTIVE):
        warn(
            f"this standard error is unreliable: it rests on about {effective:.0f} of the {draws} "
            "draws. The function has a rare or a heavy tail, and perhaps no finite variance. Draw "
            "from a distribution that favours its large values, and divide by that density."
        )
    return Estimate(volume * mean, volume * stderr)


class _Sums:
    """Of powers of the distance from the first batch's mean, which keeps them precise."""

    count = 0

    def add(self, values: Tensor) -> None:
        if values.is_complex():
            raise TypeError("the function must be real: return torch.view_as_real of its values")
        if not self.count:
            self._origin, self._is_event = values.double().mean(0), values.dtype == torch.bool
            self._totals = self._origin.new_zeros(3, *self._origin.shape)
        power = values.double() - self._origin
        self._totals += torch.stack([power.sum(0), power.square_().sum(0), power.square_().sum(0)])
        self.count += len(values)

    def estimate(self) -> Estimate:
        first, second, _ = self._totals / self.count
        variance = (second - first.square()).clamp(min=0) / (self.count - 1)
        return Estimate(self._origin + first, variance.sqrt())

    def effective(self) -> float:
        """The fewest draws that a variance rests on: for a rare event, the number of hits."""
        _, second, fourth = self._totals
        unseen = (second == 0) & ((self._origin == 0) | self._is_event)
        counts = (second.square() / fourth).nan_to_num(math.inf, math.inf).masked_fill(unseen, 0)
        return min(counts.flatten().tolist(), default=math.inf)


class _OpenUniform(Uniform):
    """It keeps off the borders, where an integrand may be infinite."""

    def sample(self, sample_shape: Any = ()) -> Tensor:
        low, high = compact(self.low), compact(self.high)
        # Half a step of the generator, so that a zero stands for its own share of the box.
        half = torch.finfo(low.dtype).eps / 4
        shares = low.new_empty(self._extended_shape(sample_shape)).uniform_().clamp_(min=half)
        return shares.mul_(high - low).add_(low).clamp_(low.nextafter(high), high.nextafter(low))


def _box(corners: Any) -> tuple[Uniform, float]:
    """The uniform distribution between them, and the volume."""
    if len(corners) != 2:
        raise ValueError(f"a box is its two corners, (low, high); got {len(corners)} items")
    if isinstance(corners, list) and all(type(c) is tuple and len(c) == 2 for c in corners):
        raise ValueError(
            f"{corners} could be two corners, or a range for each dimension. Give the corners, as "
            "([low₀, low₁], [high₀, high₁])."
        )
    like = next((widened(as_tensor(c)) for c in corners if hasattr(c, "dtype")), torch.empty(0))
    low, high = torch.broadcast_tensors(*(as_tensor(c).to(like.device).double() for c in corners))
    sides = high - low
    if not ((sides > 0) & sides.isfinite()).all():
        raise ValueError(
            "a box needs finite corners (low, high), not ranges, with low < high in every "
            "dimension. For an unbounded region, draw from a distribution and divide the function "
            "by its density."
        )
    if not 0 < sides.prod() < math.inf:
        raise ValueError("this box's volume is beyond float64: take the mean under a Uniform")
    if (sides > _FEWEST_FLOATS * torch.finfo(like.dtype).eps * low.abs().maximum(high.abs())).all():
        low, high = low.to(like.dtype), high.to(like.dtype)
    # A cube's corners are single numbers, which are far quicker to apply than a short row.
    if len(low.unique()) == len(high.unique()) == 1:
        low, high = low.min().expand_as(low), high.min().expand_as(high)
    return _OpenUniform(low, high), sides.prod().item()
