"""A normalised distribution of a problem's positions, from which tempering starts."""

from abc import ABC, abstractmethod

from torch import Tensor

from torchmc.dynamics.point import Point
from torchmc.dynamics.randomness import Randomness


class Reference(ABC):
    """Its density is that of positions, and so includes the constraints' Jacobian."""

    scope = ""

    @abstractmethod
    def draw(self, count: int, randomness: Randomness) -> Tensor:
        """A draw outside the constraints is not finite."""

    @abstractmethod
    def evaluate(self, position: Tensor, gradient: bool) -> Point: ...
