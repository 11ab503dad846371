"""Ten posteriors from posteriordb (Magnusson et al.), each with Stan's reference draws.

A model takes the data, an array module and a module of distributions, so that one definition serves
torch and JAX.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Transform, constraints

import torchmc
from experiments.datasets import locate


class Model(NamedTuple):
    """`parameters` gives each one's shape and the name of its constraint."""

    log_prob: Callable[[dict[str, Any]], Any]
    parameters: dict[str, tuple[tuple[int, ...], str]]
    derived: Callable[[dict[str, Any]], dict[str, Any]] = dict


class Ordered(Transform):
    """The first value, then the logarithms of the gaps."""

    domain = codomain = constraints.real_vector
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return torch.cat([x[:1], x[1:].exp()]).cumsum(0)

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.cat([y[:1], y.diff().log()])

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x[1:].sum()


REAL, POSITIVE = ((), "real"), ((), "positive")


def _regression(x: Any, y: Any, dist: Any, prior: Callable[..., Any]) -> Model:
    def log_prob(p: dict[str, Any]) -> Any:
        fit = dist.Normal(x @ p["beta"], p["sigma"]).log_prob(y).sum()
        return fit + prior(p["beta"], p["sigma"])

    return Model(log_prob, {"beta": ((x.shape[1],), "real"), "sigma": POSITIVE})


def ark(d: Any, xp: Any, dist: Any) -> Model:
    y, order = d["y"], d["K"]
    lags = xp.stack([y[order - k : -k] for k in range(1, order + 1)], 1)

    def log_prob(p: dict[str, Any]) -> Any:
        prior = dist.Normal(0.0, 10.0).log_prob(p["alpha"])
        prior = prior + dist.Normal(0.0, 10.0).log_prob(p["beta"]).sum()
        prior = prior + dist.Cauchy(0.0, 2.5).log_prob(p["sigma"])
        mean = p["alpha"] + lags @ p["beta"]
        return prior + dist.Normal(mean, p["sigma"]).log_prob(y[order:]).sum()

    return Model(log_prob, {"alpha": REAL, "beta": ((order,), "real"), "sigma": POSITIVE})


def earnings(d: Any, xp: Any, dist: Any) -> Model:
    height, male = d["height"], d["male"]
    x = xp.stack([xp.ones_like(male), height, male, height * male], 1)
    return _regression(x, xp.log(d["earn"]), dist, lambda beta, sigma: 0.0)


def eight_schools(d: Any, xp: Any, dist: Any) -> Model:
    def log_prob(p: dict[str, Any]) -> Any:
        prior = dist.Normal(0.0, 1.0).log_prob(p["z"]).sum()
        prior = (
            prior
            + dist.Normal(0.0, 5.0).log_prob(p["mu"])
            + dist.Cauchy(0.0, 5.0).log_prob(p["tau"])
        )
        return prior + dist.Normal(derived(p)["theta"], d["sigma"]).log_prob(d["y"]).sum()

    def derived(p: dict[str, Any]) -> dict[str, Any]:
        return p | {"theta": p["mu"] + p["tau"] * p["z"]}

    return Model(log_prob, {"z": ((8,), "real"), "mu": REAL, "tau": POSITIVE}, derived)


def garch(d: Any, xp: Any, dist: Any) -> Model:
    """alpha1, beta1 and what they leave of 1 form a simplex. The recursion is one product."""
    y = d["y"]
    times = xp.cumsum(xp.ones_like(y), 0)
    lags = xp.tril(times[:, None] - times)

    def log_prob(p: dict[str, Any]) -> Any:
        shocks = p["alpha0"] + p["shares"][0] * (y[:-1] - p["mu"]) ** 2
        shocks = xp.concatenate([xp.ones_like(y[:1]) * d["sigma1"] ** 2, shocks])
        variance = xp.tril(xp.exp(lags * xp.log(p["shares"][1]))) @ shocks
        return dist.Normal(p["mu"], xp.sqrt(variance)).log_prob(y).sum()

    parameters = {"mu": REAL, "alpha0": POSITIVE, "shares": ((3,), "simplex")}
    return Model(
        log_prob, parameters, lambda p: p | {"alpha1": p["shares"][0], "beta1": p["shares"][1]}
    )


def _kernel(d: Any, xp: Any, p: dict[str, Any], jitter: Any) -> Any:
    distances = (d["x"][:, None] - d["x"]) ** 2
    identity = xp.diag(xp.ones_like(d["x"]))
    return p["alpha"] ** 2 * xp.exp(distances * (-0.5 / p["rho"] ** 2)) + jitter * identity


def _kernel_prior(dist: Any, p: dict[str, Any]) -> Any:
    return dist.Gamma(25.0, 4.0).log_prob(p["rho"]) + dist.Normal(0.0, 2.0).log_prob(p["alpha"])


def gp_poisson(d: Any, xp: Any, dist: Any) -> Model:
    def log_prob(p: dict[str, Any]) -> Any:
        f = derived(p)["f"]
        prior = _kernel_prior(dist, p) + dist.Normal(0.0, 1.0).log_prob(p["z"]).sum()
        return prior + (d["k"] * f - xp.exp(f)).sum()

    def derived(p: dict[str, Any]) -> dict[str, Any]:
        return p | {"f": xp.linalg.cholesky(_kernel(d, xp, p, 1e-10)) @ p["z"]}

    return Model(log_prob, {"rho": POSITIVE, "alpha": POSITIVE, "z": ((11,), "real")}, derived)


def gp_regression(d: Any, xp: Any, dist: Any) -> Model:
    def log_prob(p: dict[str, Any]) -> Any:
        prior = _kernel_prior(dist, p) + dist.Normal(0.0, 1.0).log_prob(p["sigma"])
        normal = dist.MultivariateNormal(xp.zeros_like(d["y"]), _kernel(d, xp, p, p["sigma"]))
        return prior + normal.log_prob(d["y"])

    return Model(log_prob, dict.fromkeys(["rho", "alpha", "sigma"], POSITIVE))


def kidscore(d: Any, xp: Any, dist: Any) -> Model:
    x = xp.stack([xp.ones_like(d["mom_iq"]), d["mom_iq"]], 1)
    return _regression(x, d["kid_score"], dist, lambda _, s: dist.Cauchy(0.0, 2.5).log_prob(s))


def kilpisjarvi(d: Any, xp: Any, dist: Any) -> Model:
    def log_prob(p: dict[str, Any]) -> Any:
        prior = dist.Normal(d["pmualpha"], d["psalpha"]).log_prob(p["alpha"])
        prior = prior + dist.Normal(d["pmubeta"], d["psbeta"]).log_prob(p["beta"])
        mean = p["alpha"] + p["beta"] * d["x"]
        return prior + dist.Normal(mean, p["sigma"]).log_prob(d["y"]).sum()

    return Model(log_prob, {"alpha": REAL, "beta": REAL, "sigma": POSITIVE})


def mixture(d: Any, xp: Any, dist: Any) -> Model:
    def log_prob(p: dict[str, Any]) -> Any:
        prior = dist.Normal(0.0, 2.0).log_prob(xp.stack([p["mu"], p["sigma"]])).sum()
        prior = prior + dist.Beta(5.0, 5.0).log_prob(p["theta"])
        terms = dist.Normal(p["mu"][:, None], p["sigma"][:, None]).log_prob(d["y"])
        first, second = terms[0] + xp.log(p["theta"]), terms[1] + xp.log1p(-p["theta"])
        return prior + xp.logaddexp(first, second).sum()

    means, scales = ((2,), "ordered_vector"), ((2,), "positive")
    return Model(log_prob, {"mu": means, "sigma": scales, "theta": ((), "unit_interval")})


def sblrc(d: Any, xp: Any, dist: Any) -> Model:
    def prior(beta: Any, sigma: Any) -> Any:
        return dist.Normal(0.0, 10.0).log_prob(beta).sum() + dist.Normal(0.0, 10.0).log_prob(sigma)

    return _regression(d["X"], d["y"], dist, prior)


MODELS = {
    "arK": ark,
    "earnings_logearn_interaction": earnings,
    "eight_schools_noncentered": eight_schools,
    "garch11": garch,
    "gp_pois_regr": gp_poisson,
    "gp_regr": gp_regression,
    "kidscore_momiq": kidscore,
    "kilpisjarvi": kilpisjarvi,
    "low_dim_gauss_mix": mixture,
    "sblrc_blr": sblrc,
}


def read(name: str) -> dict[str, Any]:
    return json.loads(locate(f"posteriordb/{name}.json").read_text("utf-8"))


def model(name: str, xp: Any = torch, dist: Any = torch.distributions) -> Model:
    data = {
        key: xp.asarray(value, dtype=xp.float64) if isinstance(value, list) else value
        for key, value in read(name)["data"].items()
    }
    return MODELS[name](data, xp, dist)


def transforms(model: Model) -> dict[str, Transform]:
    return {
        name: Ordered()
        if kind == "ordered_vector"
        else torch.distributions.biject_to(getattr(constraints, kind))
        for name, (_, kind) in model.parameters.items()
    }


def density(model: Model) -> torchmc.Density:
    """In float64, from the origin of the unconstrained space, as Stan starts."""
    maps = transforms(model)
    init = {
        name: maps[name](torch.zeros(maps[name].inverse_shape(shape), dtype=torch.float64))
        for name, (shape, _) in model.parameters.items()
    }
    return torchmc.Density(model.log_prob, init, maps)


def reported(model: Model, draws: Any, names: list[str]) -> Tensor:
    """[chains, draws, names] of the quantities in a reference, whose indices start at 1."""
    values = torch.vmap(torch.vmap(model.derived))({name: draws[name] for name in model.parameters})
    columns = []
    for name in names:
        base, _, index = name.rstrip("]").partition("[")
        columns.append(values[base][..., int(index) - 1] if index else values[base])
    return torch.stack(columns, dim=-1)
