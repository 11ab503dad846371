"""Gibbs sampling that overshoots, and so keeps its direction along a narrow ridge."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
)

from torchmc import arguments
from torchmc.kernels.gibbs import Gibbs


@dataclass(frozen=True)
class _Overrelaxed(Gibbs):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.conditionals is None:
            raise TypeError(f"{type(self).__name__} needs conditionals")


@dataclass(frozen=True)
class AdlerOverrelaxation(_Overrelaxed):
    """For Gaussian conditionals (Adler 1981): x ← μ + α·(x − μ) + √(1 − α²)·σ·ξ.

    `alpha` is 0 for plain Gibbs, and near −1 for a strongly correlated target.
    """

    _: KW_ONLY
    alpha: float = -0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(alpha=arguments.real("alpha", self.alpha, above=-1, below=1))

    def _draw(self, conditional: Distribution | Tensor, current: Tensor) -> Tensor:
        normal = _unwrapped(conditional)
        if not isinstance(normal, Normal | MultivariateNormal | LowRankMultivariateNormal):
            raise TypeError(
                "Adler's over-relaxation needs a Normal or a MultivariateNormal, got "
                f"{type(normal).__name__}. OrderedOverrelaxation takes other distributions."
            )
        mean, spread = normal.mean, (1 - self.alpha**2) ** 0.5
        return mean + self.alpha * (current - mean) + spread * (normal.sample() - mean)


@dataclass(frozen=True)
class OrderedOverrelaxation(_Overrelaxed):
    """For any conditionals of single numbers (Neal 1998), discrete ones too.

    The current value is ranked among `draws` new ones, and gives way to the one of opposite rank.
    """

    _: KW_ONLY
    draws: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(draws=arguments.whole("draws", self.draws, at_least=1))

    def _draw(self, conditional: Distribution | Tensor, current: Tensor) -> Tensor:
        scalar = _unwrapped(conditional)
        if not isinstance(scalar, Distribution) or scalar.event_shape:
            raise TypeError(
                "ordered over-relaxation needs a distribution of independent numbers, got "
                f"{type(scalar).__name__}"
            )
        others = scalar.sample((self.draws,)).to(current.device)
        ties = (others == current).sum(0)
        among_ties = (torch.rand_like(ties, dtype=torch.float64) * (ties + 1)).long()
        rank = (others < current).sum(0) + among_ties
        ordered = torch.cat([others, current.unsqueeze(0)]).sort(0).values
        return ordered.gather(0, (self.draws - rank).unsqueeze(0)).squeeze(0)


def _unwrapped(conditional: Distribution | Tensor) -> Distribution | Tensor:
    while isinstance(conditional, Independent):
        conditional = conditional.base_dist
    return conditional
