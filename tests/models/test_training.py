import copy
import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchmc
from tests.models.exact import all_states
from tests.models.test_rbm import joint, small
from torchmc import RBM

PATTERNS = torch.tensor(
    [[1.0, 1, 1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1, 0, 0], [1, 0, 0, 0, 0, 1, 1, 1]]
)


def noisy_patterns(rows=1000):
    """And their mean log-likelihood under the distribution that they came from."""
    data = (PATTERNS[torch.randint(3, (rows,))] != (torch.rand(rows, 8) < 0.05)).float()
    chances = torch.where(data[:, None] == PATTERNS, 0.95, 0.05)
    return data, chances.prod(-1).mean(-1).log().mean()


@torch.no_grad()
def score(rbm, data):
    return (-rbm.free_energy(data) - rbm.log_partition()).mean().item()


def fit(rbm, data, **options):
    return rbm.fit(data, **{"seed": 0, "progress": False, **options})


@pytest.mark.parametrize("options", [{}, {"persistent": False, "steps": 5}], ids=["pcd", "cd"])
def test_the_defaults_learn_a_mixture(options, device):
    data, truth = noisy_patterns()
    assert score(fit(RBM(8, 6, device=device), data, **options), data) > truth - 0.15


@pytest.mark.parametrize("persistent", [True, False])
def test_the_loss_trains_with_any_optimizer(persistent, device):
    (data, truth), rbm = noisy_patterns(), RBM(8, 6, device=device)
    optimizer = torch.optim.Adam(rbm.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=100)
    for _ in range(100):
        for batch in data.split(150):
            optimizer.zero_grad()
            rbm.loss(batch, 5, persistent=persistent).backward()
            optimizer.step()
        schedule.step()
    assert score(rbm, data) > truth - 0.15
    assert list(rbm.state_dict()) == ["weight", "visible_bias", "hidden_bias"]


def exact_gradient(rbm, data):
    marginal = joint(rbm).logsumexp(1)
    codes = data.long() @ 2 ** torch.arange(data.shape[1]).flip(0)
    return torch.autograd.grad(marginal.logsumexp(0) - marginal[codes].mean(), [*rbm.parameters()])


def test_long_chains_give_the_exact_gradient_in_the_loss_and_in_fit():
    rbm, data = small().requires_grad_(), all_states(6)[torch.randint(20, (50_000,))].float()
    expected = exact_gradient(rbm, data)
    rbm.loss(data, 30).backward()
    moved = fit(copy.deepcopy(rbm), data, epochs=1, batch_size=len(data), lr=1.0, steps=30)
    for param, slope in zip(rbm.parameters(), expected, strict=True):
        torch.testing.assert_close(param.grad, slope, atol=0.01, rtol=0)
    (weight, visible, hidden), center = expected, data.mean(0)
    hidden_center = (rbm(data).mean(0) + hidden / 2).detach()
    weight = weight - hidden.outer(center) - hidden_center.outer(visible)
    centred = weight, visible - hidden_center @ weight, hidden - weight @ center
    for param, after, slope in zip(rbm.parameters(), moved.parameters(), centred, strict=True):
        torch.testing.assert_close(param - after, slope, atol=0.01, rtol=0)


def test_inverting_the_pixels_changes_little():
    data = torch.tensor(load_digits().data > 12).float()
    first, second = (score(fit(RBM(64, 10), x), x) for x in (data, 1 - data))
    assert abs(first - second) < 0.2


def test_persistent_chains_leave_the_data_and_others_start_from_it():
    rbm = RBM(6, 4).requires_grad_(False)
    rbm.weight.fill_(20), rbm.visible_bias.fill_(-40), rbm.hidden_bias.fill_(-60)
    rbm.requires_grad_().loss(torch.ones(10, 6))
    for persistent, slope in [(True, 1.0), (False, 0.0)]:
        rbm.zero_grad()
        rbm.loss(torch.zeros(3, 6), persistent=persistent).backward()
        torch.testing.assert_close(rbm.visible_bias.grad, torch.full((6,), slope))


@pytest.mark.parametrize("persistent", [True, False])
def test_a_short_last_batch_counts_row_for_row(persistent):
    rbm = RBM(5, 2).requires_grad_(False)
    rbm.visible_bias.fill_(-30), rbm.weight.zero_()
    loader = DataLoader(torch.eye(5), batch_size=4)
    fit(rbm.requires_grad_(), loader, epochs=1, lr=1.0, persistent=persistent)
    # The rate has halved by the second batch.
    torch.testing.assert_close(rbm.visible_bias + 30, torch.tensor([2, 2, 2, 2, 1]) / 8)
    rbm.visible_bias.data.fill_(-30)
    assert (fit(rbm, torch.eye(5), epochs=1, batch_size=4).visible_bias > -30).all()


def test_any_form_of_the_data_gives_the_same_model():
    data, start = noisy_patterns(100)[0], RBM(8, 3)

    def weight(given, **options):
        return fit(copy.deepcopy(start), given, epochs=2, **options).weight

    for form in (data.bool().numpy(), data.double().view(100, 1, 2, 4), data.long().tolist()):
        assert weight(form).equal(weight(data))
    assert weight((data.to_sparse(), torch.arange(100))).equal(weight(data))
    labelled = TensorDataset(data, torch.arange(100))
    assert weight(labelled).equal(weight(TensorDataset(data)))
    assert weight(DataLoader(labelled, 30)).equal(weight(DataLoader(data, 30)))
    assert not weight(data, seed=1).equal(weight(data))
    assert weight(data, weight_decay=1.0).norm() < 0.9 * weight(data).norm()


def test_grey_values_are_probabilities():
    grey = torch.tensor([0.1, 0.5, 0.8]).expand(500, 3)
    drawn = fit(RBM(3, 2), grey, epochs=50).generate(20_000, 20)
    torch.testing.assert_close(drawn.mean(0), grey[0], atol=0.02, rtol=0)


@pytest.mark.parametrize("std", [10, None])
def test_gaussian_units_learn_two_clusters(std, device):
    data = 500 + 10 * (torch.randn(2000, 3) + torch.randn(2000, 1).sign())
    rbm = fit(RBM(3, 4, "gaussian", std=std, device=device), data)
    parts = torch.distributions.Normal(torch.tensor([[490.0], [510.0]]), 10).log_prob(data[:, None])
    truth = parts.sum(-1).exp().mean(-1).log().mean()
    assert score(rbm, data) > truth - 0.1
    torch.testing.assert_close(rbm.std.cpu(), torch.full((3,), 10.0), rtol=0.1, atol=0)


def test_a_learnt_std_follows_tight_clusters_and_then_stays():
    data = 0.3 * torch.randn(640, 3) + 2 * torch.randn(640, 1).sign()
    rbm = fit(RBM(3, 4, "gaussian"), data)
    learnt = rbm.std.clone()
    assert (learnt < 0.4 * data.std(0)).all()
    torch.testing.assert_close(rbm.generate(2000, 100).std(0), data.std(0), rtol=0.1, atol=0)
    assert torch.equal(fit(rbm, data, epochs=1).std, learnt)


def test_wide_correlated_gaussian_data_does_not_diverge():
    data = torch.randn(640, 3) @ torch.randn(3, 1000) + 0.5 * torch.randn(640, 1000)
    rbm = fit(RBM(1000, 256, "gaussian"), data, epochs=50)
    assert (rbm.gibbs(data, mean=True) - data).square().mean() < 0.25 * data.square().mean()


def test_unscaled_data_is_reported_and_a_divergence_changes_nothing():
    rbm = RBM(3, 4, "gaussian")
    before = copy.deepcopy(rbm.state_dict())
    with pytest.raises(torchmc.SamplingError, match="lower lr"):
        fit(rbm, 3 * torch.randn(640, 3), lr=50, epochs=10**6)
    torch.testing.assert_close(rbm.state_dict(), before)
    with pytest.warns(torchmc.SamplingWarning, match="another std="):
        fit(RBM(3, 4, "gaussian", std=1), torch.randn(100, 3) * torch.tensor([1, 1, 4]), epochs=1)


def test_modes_that_gibbs_cannot_cross_get_their_shares():
    shares, patterns = torch.tensor([0.6, 0.3, 0.1]), torch.rand(3, 100).round()
    data = (patterns[shares.multinomial(3000, True)] != (torch.rand(3000, 100) < 0.05)).float()
    rbm = fit(RBM(100, 12), data)
    truth = 100 * (0.05 * math.log(0.05) + 0.95 * math.log(0.95)) + shares @ shares.log()
    assert score(rbm, data) > truth - 1
    found = torch.cdist(rbm.generate(2000), patterns).argmin(1).bincount() / 2000
    torch.testing.assert_close(found, shares, atol=0.1, rtol=0)
    with pytest.warns(torchmc.SamplingWarning, match="R-hat"):
        torchmc.sample(rbm, chains=8, warmup=50, draws=100, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_mass_is_left_in_modes_far_from_the_data(seed):
    patterns = torch.rand(5, 400).round()
    data = (patterns.repeat(600, 1) != (torch.rand(3000, 400) < 0.05)).float()
    truth = torch.where(data == patterns.repeat(600, 1), 0.95, 0.05).log().sum(1).mean()
    assert score(fit(RBM(400, 14), data, seed=seed), data) > truth - math.log(5) - 1.5


def test_a_validation_loss_leaves_the_chains_alone():
    first = RBM(8, 3)
    first.loss(PATTERNS)
    second = copy.deepcopy(first)
    with torch.no_grad():
        second.loss(noisy_patterns()[0])
    second.eval().loss(noisy_patterns()[0])
    assert first.loss(PATTERNS, seed=0) == second.train().loss(PATTERNS, seed=0)


def test_autocast_and_a_memory_map_change_nothing(tmp_path):
    data, start = noisy_patterns(100)[0], RBM(8, 3)
    np.save(tmp_path / "data.npy", data)
    expected = fit(copy.deepcopy(start), data, epochs=9)
    with torch.autocast("cpu", torch.bfloat16):
        found = fit(start, np.load(tmp_path / "data.npy", mmap_mode="r"), epochs=9)
        scores = found.pseudo_likelihood(data), found.generate(5, 20, seed=0)
    assert scores[0].equal(expected.pseudo_likelihood(data))
    assert scores[1].equal(expected.generate(5, 20, seed=0))


class Once(IterableDataset):
    rows = iter(torch.ones(5, 4))

    def __iter__(self):
        return self.rows


def test_an_interrupt_keeps_the_training_and_the_bar_shows(capsys):
    class Interrupted(TensorDataset):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            if self.reads > 500:
                raise KeyboardInterrupt
            return super().__getitem__(index)

    rbm = RBM(8, 3)
    with pytest.raises(KeyboardInterrupt):
        rbm.fit(Interrupted(noisy_patterns(100)[0]))
    assert rbm.hidden_bias.all()
    assert "Fitting" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (torch.ones(0, 4), {}, "no rows"),
        (torch.ones(4), {}, "rows"),
        (Once(), {}, "only once"),
        (DataLoader(torch.ones(3, 4), 2, drop_last=True), {}, "drop_last=False"),
        (DataLoader([{"image": torch.ones(4)}]), {}, "image"),
        (torch.ones(3, 4), {"lr": 0}, "lr"),
        (DataLoader(torch.ones(3, 4)), {"batch_size": 2}, "its own batch_size"),
    ],
)
def test_bad_arguments_are_refused(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(RBM(4, 2), data, **options)


def test_a_std_that_can_no_longer_be_learnt_is_checked():
    rbm = torchmc.RBM(2, 2, visible="gaussian")
    rbm.hidden_bias.data.fill_(-1)
    with pytest.warns(torchmc.SamplingWarning, match="times the units' std"):
        rbm.fit(50 * torch.randn(100, 2), epochs=1, lr=1e-6, progress=False)
