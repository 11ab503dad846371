import pytest
import torch
from torch.distributions import (
    Bernoulli,
    Categorical,
    Exponential,
    MultivariateNormal,
    Normal,
)

from tests.kernels.harness import Mixed, NamedBanana, Regression, Ridge, check
from torchmc import kernels
from torchmc.kernels import Cycle, Gibbs, InvertibleMap, Mixture, maps
from torchmc.kernels import slice as slicing


@pytest.mark.parametrize("form", ["diagonal", "dense", "low rank"])
@pytest.mark.parametrize(("width", "max_steps"), [(3.0, 64), (0.6, 3)])
def test_slice(width, max_steps, form, device):
    check(kernels.Slice(max_steps=max_steps), width, form=form, device=device)


@pytest.mark.parametrize(
    "prior", [Normal(0.3, 1.5), MultivariateNormal(torch.ones(3), torch.eye(3) + 0.5)], ids=repr
)
def test_elliptical_slice_with_any_gaussian(prior, device):
    check(kernels.EllipticalSlice(prior), 1.0, device=device)


def test_elliptical_slice_with_the_posteriors_prior(device):
    check(kernels.EllipticalSlice(), 1.0, Regression, device=device)


@pytest.mark.parametrize("order", ["systematic", "random"])
@pytest.mark.parametrize("cls", [Gibbs, kernels.AdlerOverrelaxation, kernels.OrderedOverrelaxation])
def test_gibbs_and_overrelaxation(cls, order, device):
    check(cls(Ridge.conditionals(), order=order), 1.0, Ridge, device=device, steps=15)


def scale(x, v):
    return x * v.exp(), -v


def swap(x, v):
    return v, x


def stretch(x, v):
    return x + v.sinh(), 2 * v


def unstretch(x, v):
    return x - (v / 2).sinh(), v / 2


def hop(x, v):
    return x + (2 * v - 1) * 0.9, 1 - v


def partial_involution(x, v):
    return x + v, (-v).where(v.abs() < 1.5, v)


STEP = Normal(torch.zeros(3), 0.7)
MAPS = {
    "scaling": Cycle(InvertibleMap(scale, STEP), InvertibleMap(swap, Normal(torch.zeros(3), 1.3))),
    "given jacobian": Cycle(
        InvertibleMap(scale, STEP, log_jacobian=lambda x, v: v.sum(-1)),
        InvertibleMap(swap, lambda x: Normal(-0.5 * x, 1.2), log_jacobian=lambda x, v: 0.0),
    ),
    "inverse": InvertibleMap(stretch, STEP, inverse=unstretch),
    "two auxiliaries": InvertibleMap(
        stretch, STEP, inverse=unstretch, inverse_auxiliary=Normal(torch.full((3,), 0.3), 1.2)
    ),
    "one way each": Cycle(
        InvertibleMap(
            lambda x, v: (x + v, v),
            Exponential(torch.full((1,), 2.0)),
            inverse=lambda x, v: (x - v, v),
        ),
        InvertibleMap(hop, Bernoulli(torch.full((3,), 0.4))),
    ),
    "not always invertible": InvertibleMap(partial_involution, STEP),
}


@pytest.mark.parametrize("name", MAPS)
def test_maps(name, device):
    check(MAPS[name], 1.0, device=device, steps=30)


SECOND = Gibbs({"second": NamedBanana.second})
COMPOSED = {
    "hmc within gibbs": Cycle(kernels.HMC().on("first", "third"), SECOND),
    "random order": Cycle(
        kernels.RandomWalk().on("first", repeat=3), SECOND, kernels.NUTS().on("t*"), order="random"
    ),
    "overlapping": Cycle(kernels.MALA(), SECOND, kernels.Slice().on("first", "second")),
    "mixture": Mixture(kernels.HMC(), SECOND, kernels.Slice().on("third"), weights=[3, 1, 1]),
    "nested": Cycle(
        Mixture(kernels.MALA().on("first"), Cycle(SECOND, kernels.HMC())).on("first", "second"),
        kernels.EllipticalSlice(Normal(0.0, 1.0)).on("third"),
    ),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_composition(name, device):
    check(COMPOSED[name], 0.7, NamedBanana, device=device, steps=16)


def k_given(p):
    """Over 0 to 3, of which 0 is impossible."""
    on = p["on"].long()
    first, second = Mixed.FIRST.to(on.device), Mixed.SECOND.to(on.device)
    fit = -((p["x"] - 0.7 * torch.arange(3, device=on.device) + on) ** 2) / 2
    logits = first.log() + second[:, 0].lerp(second[:, 1], on.float()).log() + fit
    return Categorical(logits=torch.nn.functional.pad(logits, (1, 0), value=-torch.inf))


def any_k(k):
    return Categorical(k.new_tensor([0.1, 0.5, 0.2, 0.1, 0.1]).expand(*k.shape, 5))


REAL = kernels.HMC().on("x")
DISCRETE = {
    "enumeration": Cycle(Gibbs(), REAL),
    "random enumeration": Cycle(Gibbs(order="random"), REAL),
    "conditional": Cycle(Gibbs({"k": k_given}), Gibbs().on("on"), REAL),
    "ordered with ties": Cycle(
        kernels.OrderedOverrelaxation({"k": k_given}, draws=5), Gibbs().on("on"), REAL
    ),
    "slice": kernels.Slice(),
    "walk": kernels.RandomWalk(),
    "all on one variable": Cycle(Gibbs(), kernels.Slice(), kernels.RandomWalk()),
    "proposal and map": Cycle(
        kernels.MetropolisHastings(any_k).on("k"),
        InvertibleMap(lambda x, v: (1 - x, v), Bernoulli(0.5)).on("on"),
        REAL,
    ),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_variables(name, device):
    check(DISCRETE[name], 1.0, Mixed, "dense", device=device, steps=20)


def test_the_harness_catches_a_dropped_jacobian(monkeypatch):
    monkeypatch.setattr(maps.Jacobian, "_volume", lambda _, rows: 0 * rows[0][:, 0])
    with pytest.raises(AssertionError, match="not invariant"):
        check(MAPS["inverse"], 1.0)


def test_the_harness_catches_a_stale_member(monkeypatch):
    monkeypatch.setattr(kernels.HMC, "refresh", lambda _, __, state: state)
    with pytest.raises(AssertionError, match="not invariant"):
        check(COMPOSED["hmc within gibbs"], 0.7, NamedBanana)


def test_the_harness_catches_a_slice_that_steps_out_one_way(monkeypatch):
    both = slicing._Curve.stepped_out
    monkeypatch.setattr(
        slicing._Curve, "stepped_out", lambda s, end, by, n: both(s, end, by, n * (by > 0))
    )
    with pytest.raises(AssertionError, match="not invariant"):
        check(kernels.Slice(), 0.5)


def test_the_harness_catches_a_wrong_draw():
    narrow = Gibbs({"second": lambda p: Normal(0.4 * p["first"] ** 2, 0.6).sample()})
    with pytest.raises(AssertionError, match="not invariant"):
        check(Cycle(kernels.HMC().on("first", "third"), narrow), 0.7, NamedBanana)
