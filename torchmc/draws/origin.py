"""What is known about draws besides their values, in a form that can be stored."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.distributions import Distribution

from torchmc.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood

_LIKELIHOODS = {kind.__name__: kind for kind in (Bernoulli, Categorical, Gaussian)}


class Origin(NamedTuple):
    """How some draws came about.

    Attributes:
        keys: those of the noise streams that made the draws.
        discrete: the names of values that are whole numbers, or functions of such.
        last_error: the latest that the density raised at a proposal.
        likelihood: from `described`.
        posterior: a digest of an optimizer's prior, num_data and temperature.
        marks: a few elements of each frozen weight that the draws leave to the model.
        route: how `sample` computed the density, and why in no faster way.
        approximate: whether their method has a bias that no number of draws removes.
        probe: a `Posterior`'s log prior and log-likelihood at a fixed position.
    """

    keys: Sequence[int] = ()
    discrete: Sequence[str] = ()
    last_error: str | None = None
    likelihood: Mapping[str, Any] | None = None
    posterior: str | None = None
    marks: Mapping[str, list[float]] = {}
    route: str | None = None
    approximate: bool = False
    probe: Sequence[float] = ()

    @property
    def samples_noise(self) -> bool:
        return self.likelihood == {"kind": "Gaussian"}

    def rebuilt_likelihood(self) -> Likelihood | None:
        options = dict(self.likelihood or {})
        return _LIKELIHOODS[options.pop("kind")](**options) if options else None


def described(likelihood: Likelihood) -> dict[str, Any] | None:
    """One of torchmc's own, less any prior on the noise. A user's function cannot be stored."""
    if type(likelihood) not in _LIKELIHOODS.values():
        return None
    options = {k: v for k, v in vars(likelihood).items() if not isinstance(v, Distribution)}
    return {"kind": type(likelihood).__name__, **options}
