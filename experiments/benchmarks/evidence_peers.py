"""BlackJAX's adaptive tempered SMC and dynesty, on a logistic regression with a Gaussian prior."""

from collections.abc import Callable
from typing import Any

import numpy as np

Run = Callable[[int], float]
"""From a seed to a log evidence."""


def blackjax_smc(signed: Any, std: float, particles: int = 3200, moves: int = 2) -> Run:
    """`signed` is the design matrix times ±1 for the outcome.

    The moves are independent proposals from a Gaussian fit to the particles, which reach a given
    error in a quarter of the time of HMC. The whole run is compiled as one loop.
    """
    import blackjax
    import jax
    import jax.numpy as jnp
    from blackjax.smc import resampling

    signed = jnp.asarray(signed)

    def log_prior(theta: Any) -> Any:
        return jax.scipy.stats.norm.logpdf(theta, 0, std).sum()

    def log_likelihood(theta: Any) -> Any:
        return jax.nn.log_sigmoid(signed @ theta).sum()

    def move(key: Any, state: Any, log_density: Any, mean: Any, root: Any, inverse: Any) -> Any:
        def draw(key: Any) -> Any:
            return mean + root @ jax.random.normal(key, mean.shape)

        def log_proposal(_: Any, new: Any) -> Any:
            return -jnp.square(inverse @ (new.position - mean)).sum() / 2

        return blackjax.irmh.build_kernel()(key, state, log_density, draw, log_proposal)

    kernel = blackjax.adaptive_tempered_smc.build_kernel(
        log_prior, log_likelihood, move, blackjax.irmh.init, resampling.systematic, target_ess=0.8
    )

    def stage(carry: Any) -> Any:
        key, state, total = carry
        key, own = jax.random.split(key)
        mean = state.weights @ state.particles
        centered = state.particles - mean
        root = jnp.linalg.cholesky((centered.T * state.weights) @ centered)
        fit = {"mean": mean, "root": root, "inverse": jnp.linalg.inv(root)}
        state, info = kernel(own, state, moves, blackjax.smc.extend_params(fit))
        return key, state, total + info.log_likelihood_increment

    @jax.jit
    def run(seed: Any) -> Any:
        key, own = jax.random.split(jax.random.key(seed))
        start = std * jax.random.normal(own, (particles, signed.shape[1]))
        carry = key, blackjax.adaptive_tempered_smc.init(start), 0.0
        return jax.lax.while_loop(lambda c: c[1].tempering_param < 1, stage, carry)[2]

    return lambda seed: float(run(seed))


def dynesty_static(signed: Any, std: float, live: int = 7900) -> Run:
    """Its error is √(information / live), and Pima's information is 19.7 nats."""
    import dynesty
    from scipy.special import log_expit, ndtri

    def run(seed: int) -> float:
        sampler = dynesty.NestedSampler(
            lambda theta: log_expit(signed @ theta).sum(),
            lambda unit: std * ndtri(unit),
            signed.shape[1],
            nlive=live,
            bound="single",
            sample="unif",
            bootstrap=0,
            first_update={"min_eff": 50},
            rstate=np.random.default_rng(seed),
        )
        sampler.run_nested(dlogz=1.0, print_progress=False)
        return float(sampler.results.logz[-1])

    return run
