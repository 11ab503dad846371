import pytest
import torch
from torch.distributions import Gamma, Normal

import torchmc
from tests.evidence.common import machine, two_modes
from tests.kernels.harness import CHAINS, Banana, Mixed, Ridge, statistics
from tests.models.exact import all_states, assert_drawn_from
from tests.sampling.common import Line, assert_moments, quietly, run, standard
from torchmc import diagnostics, kernels
from torchmc.dynamics import metropolis
from torchmc.kernels import tempering

slow = pytest.mark.slow


@pytest.mark.parametrize("method", [pytest.param(None, marks=slow), "random_walk"])
def test_it_weighs_modes_between_which_nuts_is_stuck(method):
    target = two_modes(2, narrow=0.6, init=-5.0).target
    assert (quietly(target, draws=100, warmup=100)["x"] < 0).all()
    draws = run(target, method, rungs=16, chains=8, draws=1500, warmup=500)
    left = (draws["x"][..., 0] < 0).double()
    assert abs(left.mean() - 0.3) < 4 * diagnostics.mcse(left) < 0.08
    assert_moments(draws["x"].where(draws["x"] > 0, (draws["x"] + 5) / 0.6 + 5), 5.0, 1.0)
    assert "round trips" in str(draws.summary())


def ends(target, method, warmup=30, **options):
    """Of many chains, which are independent."""
    options = {"rungs": 4, "chains": CHAINS // 2, "draws": 1, "thin": 15, **options}
    draws = quietly(target, method, warmup=warmup, **options)
    return {name: draws[name][:, 0] for name in draws.names}


def assert_exact(case, method, **options):
    position = case.problem.space.unconstrain_all(ends(case.problem, method, **options))
    for scores in statistics(case.normals(position).double()):
        assert scores.mean(0).abs().max() < 4.5 / len(position) ** 0.5, "not exact"


@pytest.mark.parametrize(
    ("case", "method"),
    [
        (Banana, kernels.HMC(step_size=0.4, steps=2)),
        (Ridge, kernels.Gibbs(Ridge.conditionals())),
        (Mixed, kernels.Cycle(kernels.Gibbs(), kernels.MALA(step_size=1.0).on("x"))),
    ],
)
def test_the_coldest_rung_is_exact(case, method, device):
    reference = None if case is Mixed else Normal(1.0, 2.0)
    assert_exact(case(device), method, reference=reference)


def test_a_swap_that_is_accepted_too_readily_would_be_caught(monkeypatch):
    class Lenient:
        def accepts(log_ratio, randomness):
            return metropolis.accepts(log_ratio / 2, randomness)

    monkeypatch.setattr(tempering, "metropolis", Lenient)
    with pytest.raises(AssertionError, match="not exact"):
        assert_exact(Banana("cpu"), kernels.MALA(step_size=0.4), reference=Normal(1.0, 2.0))


@pytest.mark.parametrize("method", ["gibbs", "swendsen_wang"])
def test_a_cold_lattice(method, device):
    ising = torchmc.Ising((2, 3), 1.1, coupling=-0.8, field=0.3 * torch.randn(2, 3), device=device)
    energies = ising.energy(all_states(6, (-1.0, 1.0)).view(-1, 2, 3)).cpu()
    assert_drawn_from(ends(ising, method, warmup=60)["spins"], -energies / 1.1)


def test_an_rbm_whose_modes_gibbs_cannot_cross():
    rbm = machine(6, 3, scale=0.3).target
    with torch.no_grad():
        rbm.weight += 3
        rbm.visible_bias -= 4.5
        rbm.hidden_bias -= 9
    log_weights = -rbm.free_energy(all_states(6)).detach().double()
    assert_drawn_from(ends(rbm, None, warmup=60)["visible"], log_weights)
    stuck, on = ends(rbm, None, warmup=60, rungs=None)["visible"], all_states(6).mean(1)
    assert abs(stuck.mean() - log_weights.softmax(0) @ on) > 0.1


def test_a_gaussian_rbm():
    rbm = machine(2, 3, "gaussian", 1.2, std=2.0).target
    hidden = all_states(3).float()
    means = (rbm.visible_bias + hidden @ rbm.weight).detach()
    shares = (hidden @ rbm.hidden_bias.detach() + means.square().sum(1) / 2).softmax(0)
    found = ends(rbm, None)["visible"] / 2
    assert ((found.mean(0) - shares @ means).abs() < 4.5 * found.std(0) / len(found) ** 0.5).all()


@pytest.mark.parametrize(
    "method", ["mala", kernels.SGLD(0.003, batch_size=25, recenter=20)], ids=str
)
@slow
def test_a_posterior_is_tempered_from_its_prior(method):
    line = Line()
    line.check(quietly(line.target(), method, rungs=6, chains=16, draws=400, warmup=200))


@slow
def test_hierarchical_precisions_agree_with_a_plain_run():
    target = Line(10).target(prior=torchmc.HierarchicalNormal(Gamma(3.0, 3.0)))
    runs = [quietly(target, rungs=rungs, draws=500, warmup=200) for rungs in (None, 5)]
    plain, tempered = (draws["weight_precision"].log() for draws in runs)
    error = diagnostics.mcse(plain).hypot(diagnostics.mcse(tempered))
    assert abs(plain.mean() - tempered.mean()) < 4 * error < 0.15


@slow
def test_tuning_the_ladder_brings_more_round_trips():
    narrow = torchmc.Density(lambda x: -(x / 1e-4).square().sum() / 2, torch.zeros(1))
    options = {"rungs": 14, "reference": Normal(0.0, 1.0), "draws": 300}
    tuned = quietly(narrow, "mala", warmup=150, **options).stats
    untuned = quietly(narrow, "mala", warmup=0, **options).stats
    assert tuned["round_trips"].sum() > 20 + 3 * untuned["round_trips"].sum()


def test_too_few_rungs_are_reported():
    with pytest.warns(torchmc.SamplingWarning, match=r"round trips.*at least rungs=\d+"):
        run(standard(30), "mala", rungs=3, draws=50, warmup=50)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rungs": 1}, "at least 2"), ({"reference": Normal(0.0, 1.0)}, "give rungs")],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        run(standard(), **options)
