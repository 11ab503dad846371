"""With default settings, on problems whose answer is known."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import Dirichlet, Gamma, LogNormal, Normal, Uniform, constraints

import torchmc
from experiments import evidence_models
from experiments.evidence_models import Known, lattice
from tests.evidence.common import assert_finds, estimate, gaussian, machine, two_modes
from torchmc.likelihoods import Gaussian

slow = pytest.mark.slow


@pytest.mark.usefixtures("shared_data")
@pytest.mark.parametrize("model", [1, 2])
@pytest.mark.parametrize("name", ["pima", "radiata_pine"])
def test_the_published_benchmarks(name, model):
    assert_finds(getattr(evidence_models, name)(model), within=0.05)


@slow
def test_a_regression_in_100_dimensions():
    assert_finds(evidence_models.regression(100, 300))


@slow
def test_a_network_counts_all_its_modes():
    assert assert_finds(evidence_models.two_unit_network()).method == "smc"


@slow
@pytest.mark.usefixtures("shared_data")
@pytest.mark.parametrize("persistent", [True, False])
def test_an_rbm_trained_on_mnist(persistent):
    assert_finds(evidence_models.mnist_rbm(persistent))


@slow
@pytest.mark.usefixtures("shared_data")
@pytest.mark.parametrize(
    "make",
    [
        lambda: evidence_models.pima(1),
        lambda: evidence_models.radiata_pine(1),
        lambda: lattice(4, 2.269),
    ],
    ids=["pima", "radiata", "ising"],
)
def test_the_interval_covers_the_truth(make):
    target, exact = make()
    intervals = (estimate(target, seed=seed).interval() for seed in range(100))
    assert sum(low < exact < high for low, high in intervals) >= 88


@pytest.mark.parametrize("temperature", [1.0, 2.269, 5.0])
def test_a_lattice(temperature, device):
    assert assert_finds(lattice(4, temperature, device=device)).method == "ais"


@pytest.mark.parametrize("kernel", [None, "gibbs", "swendsen_wang"])
def test_a_frustrated_lattice_in_a_field_with_held_spins(kernel):
    clamp = torch.tensor([[1, 0, 0], [0, 0, -1], [0, 0, 0]])
    known = lattice(3, 1.2, coupling=-1.0, field=torch.randn(3, 3), clamp=clamp)
    assert_finds(known, kernel=kernel)


@pytest.mark.parametrize("options", [{}, {"kind": "gaussian", "scale": 0.7, "std": 2.0}])
def test_an_rbm_gives_log_likelihoods(options, device):
    known = machine(**options, device=device)
    v = known.target.generate(7, 20)
    result = assert_finds(known, reference=v.cpu().numpy())
    expected = -known.target.free_energy(v).double() - result.log_evidence
    torch.testing.assert_close(result.log_likelihood(v), expected)


def test_an_rbm_with_held_units_sums_over_the_rest():
    rbm, held = machine().target, torch.tensor([True, True, False, False, False, False])
    free = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4)
    states = torch.cat([torch.tensor([1.0, 0.0]).expand(16, 2), free], dim=1)
    exact = rbm.free_energy(states).neg().logsumexp(0).item()
    assert_finds(Known(rbm.as_target(states[0], held), exact))


@pytest.mark.parametrize(
    ("dim", "narrow", "init"), [(2, 0.1, 5.0), (3, 0.1, 5.0), (10, 0.7, 5.0), (6, 0.05, -5.0)]
)
def test_unequal_modes_all_count(dim, narrow, init):
    assert assert_finds(two_modes(dim, narrow, init), reference=Normal(0.0, 10.0)).scope == ""


def test_without_a_reference_it_says_what_it_covers(device):
    result = assert_finds(gaussian(3, mean=300.0, device=device))
    assert "only the modes that were found" in str(result)


def test_constraints_and_hard_edges():
    def log_prob(v):
        shares = Dirichlet(torch.tensor([0.7, 2.0, 3.0])).log_prob(v["shares"])
        return shares + Gamma(2.0, 50.0).log_prob(v["rate"]) + 5

    init = {"shares": torch.ones(3) / 3, "rate": 1.0}
    bounds = {"shares": constraints.simplex, "rate": constraints.positive}
    known = Known(torchmc.Density(log_prob, init, bounds), 5.0)
    assert_finds(known)
    assert_finds(known, reference={"shares": Dirichlet(torch.ones(3)), "rate": Normal(0.0, 1.0)})
    box = torchmc.Density(lambda x: torch.where(x.abs().max() < 1, 0.0, -math.inf), torch.zeros(3))
    assert_finds(Known(box, math.log(8)))


def test_discrete_variables():
    density = torchmc.Density(
        lambda v: Normal(3.0 * v["k"], 1.0).log_prob(v["x"]) + v["k"] / 2,
        {"k": 0, "x": 0.0},
        {"k": constraints.integer_interval(0, 2)},
    )
    assert_finds(Known(density, math.log(1 + math.e**0.5 + math.e)), particles=1024)


@pytest.mark.parametrize("kind", ["noise", "hierarchy", "bounded"])
def test_priors_against_quadrature(kind):
    x, y = torch.randn(12, 1), torch.randn(12)
    y += 0.5 * x[:, 0]
    w = torch.linspace(-8, 8, 4001, dtype=torch.float64)[:, None, None]
    logs = torch.linspace(-4, 3, 351, dtype=torch.float64)
    std, cell = (logs.exp()[:, None], 0.004 * 0.02) if kind == "noise" else (1.0, 0.004)
    terms = Normal(w * x[:, 0], std).log_prob(y).sum(-1)
    prior, likelihood = Normal(0.0, 1.0), Gaussian(1.0)
    if kind == "noise":
        likelihood = Gaussian(LogNormal(0.0, 1.0))
        terms += prior.log_prob(w[..., 0]) + prior.log_prob(logs)
    elif kind == "hierarchy":
        prior = torchmc.HierarchicalNormal(Gamma(3.0, 3.0))
        terms += torch.tensor(stats.t(6).logpdf(w[..., 0]))
    else:
        prior = Uniform(0.002, 2.002)
        terms = terms[(w[..., 0] > 0.002) & (w[..., 0] < 2.002)] - math.log(2)
    layer = nn.Linear(1, 1, bias=False)
    posterior = torchmc.Posterior(layer, (x, y), likelihood=likelihood, prior=prior)
    known = Known(posterior, terms.flatten().logsumexp(0).item() + math.log(cell))
    assert_finds(known)
    assert_finds(known, "importance", reference="prior")


def test_a_density_in_numpy():
    density = torchmc.Density(lambda x: -np.sum(x.detach().numpy() ** 2) / 2, torch.zeros(1))
    assert_finds(Known(density, math.log(math.tau) / 2))


def test_a_seed_fixes_the_result_and_nothing_else_is_touched():
    posterior = evidence_models.regression(2, 10).target
    weight, state = posterior.model.weight.clone(), torch.get_rng_state()
    first, again, other = (estimate(posterior, seed=seed).log_evidence for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(weight, posterior.model.weight)
