"""What the ABC samplers return."""

from torch import Tensor

from torchmc.abc.simulation import Run
from torchmc.draws.draws import Draws
from torchmc.draws.origin import Origin
from torchmc.draws.stores import Stacked
from torchmc.targets.priors import support
from torchmc.targets.space import Values


class ABCDraws(Draws):
    """`Draws` of an ABC posterior, with a record of the run.

    Attributes:
        epsilon: the distance that they are all within.
        distances: that of each draw's own simulation, as [chains, draws].
        acceptance_rate: among the proposals; under SMC, those of the last generation.
        simulations: how many were made in all, of which `failures` gave NaN and were rejected.
    """

    def __init__(
        self,
        run: Run,
        values: Values,
        distances: Tensor,
        epsilon: float,
        acceptance_rate: float,
        weights: Tensor | None = None,
    ) -> None:
        """`values` have a row for each of the `distances`, which are one chain's if flat."""
        self.distances = distances.cpu().view(-1, distances.shape[-1])
        tables = {name: v.cpu().unflatten(0, self.distances.shape) for name, v in values.items()}
        discrete = [name for name, part in run.prior.parts.items() if support(part).is_discrete]
        origin = Origin(keys=[run.randomness.seed], discrete=discrete, approximate=epsilon > 0)
        super().__init__(Stacked(tables, {}, weights, origin=origin))
        self.epsilon, self.acceptance_rate = epsilon, acceptance_rate
        self.simulations, self.failures = run.simulations, run.failures

    def __repr__(self) -> str:
        record = f"ε = {self.epsilon:.3g}, {self.simulations} simulations, {self.failures} failed"
        return f"{super().__repr__().removesuffix(')')}; {record})"
