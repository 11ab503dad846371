import math

import numpy as np
import psutil
import pytest
import torch

from tests.models.exact import all_states, assert_drawn_from
from tests.sampling.common import assert_moments, quietly, run
from torchmc import RBM

STD = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64)


def small(n_visible=6, n_hidden=4, *args, **options):
    rbm = RBM(n_visible, n_hidden, *args, **options)
    for param in rbm.parameters():
        torch.nn.init.normal_(param, std=0.8)
    return rbm.requires_grad_(False)


def joint(rbm):
    """−E of [visible states, hidden states]."""
    v, h = all_states(rbm.n_visible), all_states(rbm.n_hidden)
    weight, a, b = (p.double().cpu() for p in (rbm.weight, rbm.visible_bias, rbm.hidden_bias))
    return v @ weight.T @ h.T + (v @ a)[:, None] + h @ b


@pytest.mark.parametrize("sizes", [(6, 4), (3, 7), (1, 1), (2, 17)])
def test_energies_match_enumeration(sizes, device):
    rbm = small(*sizes, device=device, dtype=torch.float64)
    v, h, table = all_states(sizes[0]), all_states(sizes[1]), joint(rbm)
    marginal = table.logsumexp(1)
    torch.testing.assert_close(rbm.energy(v[:, None], h).cpu(), -table)
    torch.testing.assert_close(rbm.free_energy(v).cpu(), -marginal)
    torch.testing.assert_close(rbm.log_partition().cpu(), marginal.logsumexp(0))
    torch.testing.assert_close(rbm(v).cpu(), table.softmax(1) @ h)
    flipped = marginal[torch.arange(len(v))[:, None] ^ 2 ** torch.arange(sizes[0])]
    expected = (marginal[:, None] - marginal[:, None].logaddexp(flipped)).sum(1)
    torch.testing.assert_close(rbm.pseudo_likelihood(v).cpu(), expected)


def test_a_log_partition_in_many_chunks():
    rbm = small(300, 14)
    rbm.weight.zero_()
    expected = sum(torch.nn.functional.softplus(b.double()).sum() for b in [*rbm.parameters()][1:])
    torch.testing.assert_close(rbm.log_partition(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_gibbs_and_generation_match_enumeration(dtype, device):
    rbm = small(device=device, dtype=dtype)
    marginal = joint(rbm).logsumexp(1)
    assert_drawn_from(rbm.gibbs(torch.zeros(30_000, 6), 40, seed=0), marginal)
    assert_drawn_from(rbm.generate(30_000, 40, seed=1), marginal)
    means = rbm.generate(30_000, 40, mean=True).double().cpu()
    assert (means.mean(0) - marginal.softmax(0) @ all_states(6)).abs().max() < 0.01
    assert ((means > 0) & (means < 1)).float().mean() > 0.9


def test_a_model_wide_enough_for_the_tables_matches_enumeration():
    rbm = small(600, 8)
    rbm.weight *= 0.06
    h = all_states(8)
    inputs = h @ rbm.weight.double() + rbm.visible_bias
    chance = (torch.nn.functional.softplus(inputs).sum(1) + h @ rbm.hidden_bias.double()).softmax(0)
    mean = chance @ inputs.sigmoid()
    errors = (rbm.generate(8000, 40).mean(0) - mean) / (mean * (1 - mean) / 8000).sqrt()
    assert errors.abs().max() < 4.5


def test_clamped_units_match_enumeration(device):
    rbm, v = small(device=device), torch.tensor([1.0, 0, 0, 1, 0, 0])
    clamp = torch.tensor([True, True, False, False, False, False])
    allowed = (all_states(6)[:, :2] == v[:2]).all(1)
    expected = joint(rbm).logsumexp(1).where(allowed, -math.inf)
    assert_drawn_from(rbm.gibbs(v.expand(20_000, 6), 40, clamp=clamp), expected)
    draws = quietly(rbm.as_target(v, clamp), chains=10_000, warmup=40, draws=1)
    assert_drawn_from(draws["visible"], expected)


@pytest.mark.parametrize("method", [None, "gibbs", "slice"])
def test_sample_gives_healthy_draws(method, device):
    rbm = small(4, 3, device=device)
    mean = joint(rbm).logsumexp(1).softmax(0) @ all_states(4)
    draws = run(rbm, method, warmup=200, chains=8, draws=500)
    assert_moments(draws["visible"], mean, mean * (1 - mean))
    torch.testing.assert_close(draws["free_energy"], rbm.free_energy(draws["visible"]).cpu())


def mixture(rbm):
    """A Gaussian RBM's components: their log masses and their means."""
    h = all_states(rbm.n_hidden)
    weight, a, _b = (p.double().cpu() for p in (rbm.weight, rbm.visible_bias, rbm.hidden_bias))
    means = STD * (a + h @ weight)
    peaks = -rbm.energy(means, h).cpu()
    return peaks + (STD * math.tau**0.5).log().sum(), means


@pytest.mark.parametrize("method", ["gibbs", "nuts"])
def test_gaussian_units_give_their_mixture(method, device):
    rbm = small(3, 2, "gaussian", std=STD, device=device, dtype=torch.float64)
    masses, means = mixture(rbm)
    torch.testing.assert_close(rbm.log_partition().cpu(), masses.logsumexp(0))
    v = torch.randn(5, 3).double()
    terms = torch.distributions.Normal(means, STD).log_prob(v[:, None]).sum(-1) + masses
    torch.testing.assert_close(-rbm.free_energy(v).cpu(), terms.logsumexp(1))
    mean = masses.softmax(0) @ means
    variance = masses.softmax(0) @ (means - mean) ** 2 + STD**2
    assert_moments(run(rbm, method, warmup=200)["visible"], mean, variance)
    assert_moments(rbm.generate(8000, 50).cpu().view(4, -1, 3), mean, variance)


def test_clamped_gaussian_units(device):
    rbm = small(3, 2, "gaussian", std=STD, device=device, dtype=torch.float64)
    (masses, means), v = mixture(rbm), torch.tensor([0.3, 0.0, -1.7]).double()
    clamp = torch.tensor([True, False, True])
    chance = (masses - ((v - means) / STD)[:, clamp].square().sum(1) / 2).softmax(0)
    mean = chance @ means[:, 1]
    found = rbm.gibbs(v.expand(4, 2000, 3), 30, clamp=clamp).cpu()
    for draws in (found, run(rbm.as_target(v, clamp))["visible"]):
        assert (draws[..., clamp] == v[clamp]).all()
        assert_moments(draws[..., 1], mean, chance @ (means[:, 1] - mean) ** 2 + 1)


def test_any_form_of_the_input_gives_the_same_result():
    rbm, v = small(), torch.rand(5, 6).round()
    before, expected = v.clone(), rbm.gibbs(v, 2, seed=0)
    assert v.equal(before)
    forms = [v.bool(), v.numpy().astype(np.uint8), v.double(), v.T.contiguous().T, v.tolist()]
    for form in [*forms, v.view(5, 2, 3), v.view(5, 1, 3, 2), v.clone().requires_grad_()]:
        found = rbm.gibbs(form, 2, seed=0)
        assert found.shape == np.shape(form)
        assert found.view(5, 6).equal(expected)
        assert rbm.free_energy(form).equal(rbm.free_energy(v))
    assert rbm.free_energy(v[0]).shape == ()
    assert rbm.gibbs(v[:0]).shape == (0, 6)


def test_a_hole_may_be_nan_and_a_mask_flat_or_an_image():
    rbm, v, known = small(), torch.rand(5, 6).round(), torch.arange(6) < 3
    expected = rbm.gibbs(v.where(known, 0.5), clamp=known, seed=0)
    holed = v.where(known, math.nan)
    assert rbm.gibbs(holed, clamp=known.view(2, 3).numpy(), seed=0).equal(expected)
    assert rbm.gibbs(holed.view(5, 2, 3), clamp=known, seed=0).view(5, 6).equal(expected)


@pytest.mark.parametrize("kind", ["bernoulli", "gaussian"])
def test_jumps_alone_reach_the_hidden_units_distribution(kind, device):
    rbm, h = small(3, 4, kind, device=device), all_states(4)
    if kind == "gaussian":
        rbm.weight *= 0.5
        inputs = h @ rbm.weight.double().cpu() + rbm.visible_bias.cpu()
        expected = inputs.square().sum(1) / 2 + h @ rbm.hidden_bias.double().cpu()
    else:
        expected = joint(rbm).logsumexp(0)
    layers, hidden = rbm._layers(0), torch.zeros(20_000, 4, device=device)
    for _ in range(100):
        hidden = layers.jump(hidden, torch.eye(3, device=device))
    assert_drawn_from(hidden, expected)


def test_a_seed_or_the_global_generator_fixes_the_draws():
    rbm = small()
    state = torch.get_rng_state()
    assert rbm.generate(50, 2, seed=7).equal(rbm.generate(50, 2, seed=7))
    assert torch.get_rng_state().equal(state)
    first, second = rbm.generate(50, 2), rbm.generate(50, 2)
    torch.set_rng_state(state)
    assert rbm.generate(50, 2).equal(first)
    assert not first.equal(second)


def test_memory_does_not_grow_with_the_sweeps():
    rbm, process = RBM(200, 100), psutil.Process()
    v = rbm.generate(256, 10)
    before = process.memory_info().rss
    assert not rbm.gibbs(v, 1500).requires_grad
    assert process.memory_info().rss - before < 30e6  # The states would take 460 MB.


PIXELS = np.arange(256, dtype=np.uint8).reshape(64, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBM(0, 3), "n_visible"),
        (lambda: RBM(4, 3, "binary"), "bernoulli"),
        (lambda: RBM(4, 3, std=2.0), "gaussian"),
        (lambda: RBM(4, 3, "gaussian", std=0), "above 0"),
        (lambda: RBM(4, 3).fit(PIXELS), "Divide pixels by 255"),
        (lambda: RBM(4, 3).gibbs(PIXELS), "Divide pixels by 255"),
        (lambda: RBM(4, 3).loss(PIXELS), "Divide pixels by 255"),
        (lambda: RBM(4, 3)(-np.ones(4)), "from 0 to 1"),
        (lambda: RBM(4, 3)(np.ones(5)), r"\[\.\.\., 4\]"),
        (lambda: RBM(64, 3)(np.ones((2, 32))), r"\[\.\.\., 64\]"),
        (lambda: run(RBM(4, 3), compile=True), "compile"),
        (lambda: run(RBM(2, 3, "gaussian").as_target([1, 2], [1, 0]), "nuts"), "gibbs"),
        (lambda: RBM(4, 3).free_energy(np.full(4, np.nan)), "NaN"),
        (lambda: RBM(4, 3).energy(np.ones(4), np.ones(4)), "h must"),
        (lambda: RBM(4, 3).gibbs(np.ones(4), clamp=[0, 1, 2, 3]), "mask"),
        (lambda: RBM(4, 3).gibbs(np.ones(4), clamp=[True] * 3), "clamp must broadcast"),
        (lambda: RBM(4, 3).pseudo_likelihood(PIXELS / 255), "round"),
        (lambda: RBM(4, 3).as_target(np.ones(4)), "both"),
        (lambda: RBM(4, 3).as_target(np.ones((2, 4)), True), "one example"),
        (lambda: RBM(784, 500).log_partition(), "at most 25"),
        (lambda: RBM(4, 30, "gaussian").log_partition(), "at most 25"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
