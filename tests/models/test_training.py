import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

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
    labelled = TensorDataset(data, torch.arange(100))
    assert weight(labelled).equal(weight(TensorDataset(data)))
    assert weight(DataLoader(labelled, 30)).equal(weight(DataLoader(data, 30)))
    assert not weight(data, seed=1).equal(weight(data))
    assert weight(data, weight_decay=1.0).norm() < 0.9 * weight(data).norm()


def test_grey_values_are_probabilities():
    grey = torch.tensor([0.1, 0.5, 0.8]).expand(500, 3)
    drawn = fit(RBM(3, 2), grey, epochs=50).generate(20_000, 20)
    torch.testing.assert_close(drawn.mean(0), grey[0], atol=0.02, rtol=0)


def test_gaussian_units_learn_two_clusters(device):
    data = 50 + 10 * (torch.randn(2000, 3) + torch.randn(2000, 1).sign())
    rbm = fit(RBM(3, 4, "gaussian", std=10, device=device), data)
    parts = torch.distributions.Normal(torch.tensor([[40.0], [60.0]]), 10).log_prob(data[:, None])
    assert score(rbm, data) > parts.sum(-1).exp().mean(-1).log().mean() - 0.1


def test_unscaled_data_is_reported_and_a_divergence_changes_nothing():
    rbm = RBM(3, 4, "gaussian")
    before = copy.deepcopy(rbm.state_dict())
    with pytest.raises(torchmc.SamplingError, match="lower lr"):
        fit(rbm, 3 * torch.randn(640, 3), lr=50, epochs=10)
    torch.testing.assert_close(rbm.state_dict(), before)
    with pytest.warns(torchmc.SamplingWarning, match="Standardise"):
        fit(rbm, 255 * torch.rand(100, 3), epochs=1)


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
        (torch.ones(3, 4), {"lr": 0}, "lr"),
        (DataLoader(torch.ones(3, 4)), {"batch_size": 2}, "its own batch_size"),
    ],
)
def test_bad_arguments_are_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(RBM(4, 2), data, **options)
