"""MALA, HMC and NUTS in the user's own loop, on the models and schedules that users bring."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Exponential, Uniform
from torch.optim.lr_scheduler import ConstantLR, LambdaLR

import torchmc
from tests.problems import X, Y, assert_identical, build, flat, network
from tests.sampling.common import Line
from tests.storage.common import contents
from tests.targets.test_models import OTHERS
from torchmc import SamplingError, SamplingWarning

SHORT = {torchmc.MALA: {}, torchmc.HMC: {"steps": 2}, torchmc.NUTS: {"max_depth": 2}}
pytestmark = pytest.mark.parametrize(
    "cls", [torchmc.MALA, *(pytest.param(cls, marks=pytest.mark.slow) for cls in [*SHORT][1:])]
)


def exact(cls, params, lr=0.05, **options):
    return build(cls, params, lr, **SHORT[cls], **options)


def closure_of(loss):
    def closure():
        (value := loss()).backward()
        return value

    return closure


def advance(model, sampler, steps, scheduler=None):
    x = X.to(next(model.parameters()).dtype)
    for _ in range(steps):
        sampler.step(closure_of(lambda: F.cross_entropy(model(x).float(), Y)))
        if scheduler:
            scheduler.step()


def test_a_scheduler_cannot_undo_the_tuning(cls):
    sampler = exact(cls, model := network(), None, warmup=3)
    with pytest.raises(ValueError, match="build the scheduler once"):
        advance(model, sampler, 1, LambdaLR(sampler, lambda _: 1.0))

    sampler = exact(cls, model, None, warmup=3)
    with pytest.raises(ValueError, match="build the scheduler once"):
        torchmc.PolynomialDecayLR(sampler, offset=10)
    while sampler.is_tuning:
        advance(model, sampler, 1)
    tuned = sampler.param_groups[0]["lr"]
    advance(model, sampler, 2, LambdaLR(sampler, lambda _: 0.5))
    assert (sampler.steps_taken, sampler.param_groups[0]["lr"]) == (5, tuned / 2)


def test_the_advice_under_a_scheduler_is_a_starting_lr(cls):
    sampler = exact(cls, model := network(), 4000.0)
    with pytest.warns(SamplingWarning) as caught:
        advance(model, sampler, 50, ConstantLR(sampler, 0.1, total_iters=100))
    assert "stuck. Try lr=1e+03" in str(caught[0].message)


def test_steps_at_an_lr_of_zero_are_neither_judged_nor_recorded(cls):
    sampler = exact(cls, model := network())
    draws = torchmc.record(model, sampler, burn_in=0, thin=1)
    advance(model, sampler, 50, LambdaLR(sampler, lambda step: step < 2))
    assert len(draws) == 2


@pytest.mark.parametrize(
    "wall",
    [lambda w: 0 * w.sqrt(), lambda w: 0 * Exponential(1.0).log_prob(w)],
    ids=["nan", "error"],
)
def test_a_proposal_beyond_the_support_is_rejected_and_counted(cls, wall):
    model = nn.ParameterDict({"w": torch.ones(1)})
    sampler = exact(cls, model, 3.0, num_data=10)
    draws = torchmc.record(model, sampler, burn_in=0, thin=1)
    for _ in range(30):
        sampler.step(closure_of(lambda: wall(model["w"]).sum()))
    assert draws["w"].min() > 0
    assert draws["w"].std() > 0.1
    assert draws.stats["divergent"].any()


def test_a_start_with_no_finite_loss_raises(cls):
    model = network()
    model[0].bias.data[0] = torch.nan
    with pytest.raises(SamplingError, match="at the start"):
        advance(model, exact(cls, model), 1)


def run_rounded(cls, rows, autocast):
    line = Line(rows)
    model = line.model if autocast else line.model.bfloat16()

    def loss():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return line.loss(model(line.x.bfloat16()).float(), line.y)

    sampler = exact(cls, model, None, num_data=rows, warmup=60)
    for _ in range(110):
        sampler.step(closure_of(loss))


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_reported_once_it_is_coarser_than_the_posterior(cls, autocast):
    """At the start, a hundred nats are less than one rounding, as if the gradient were scaled."""
    with pytest.warns(SamplingWarning) as caught:
        run_rounded(cls, 20_000, autocast)
    assert "computes in torch.bfloat16" in str(caught[0].message)
    with warnings.catch_warnings(record=True, action="always") as caught:
        run_rounded(cls, 30, autocast)
    assert not any("bfloat16" in str(warning.message) for warning in caught)


def test_the_float32_position_of_half_precision_weights_is_resumed(cls):
    model = network().bfloat16()
    advance(model, sampler := exact(cls, model, warmup=6), 3)
    successor = exact(cls, twin := copy.deepcopy(model), warmup=6)
    successor.load_state_dict(sampler.state_dict())
    advance(model, sampler, 5)
    advance(twin, successor, 5)
    assert_identical([*successor.draw().values()], [*sampler.draw().values()])


def test_a_draw_predicts_with_the_statistics_that_it_had(cls):
    model, outputs = network(batch_norm=True), []
    sampler = exact(cls, model.parameters())
    draws = torchmc.record(model, sampler, burn_in=0, thin=1)
    for _ in range(4):
        advance(model.train(), sampler, 1)
        outputs.append(model.eval()(X))
    torch.testing.assert_close(draws.outputs(X)[0], torch.stack(outputs))
    assert 0 < model[1].num_batches_tracked <= 4


def test_a_parameter_frozen_during_the_run_stays(cls):
    advance(model := network(), sampler := exact(cls, model), 2)
    frozen, free = model[0].weight.requires_grad_(False).clone(), model[2].weight.clone()
    advance(model, sampler, 3)
    assert model[0].weight.equal(frozen)
    assert not model[2].weight.equal(free)


def test_freezing_is_refused_once_a_metric_depends_on_it(cls):
    advance(model := network(), sampler := exact(cls, model, warmup=2), 2)
    model[0].weight.requires_grad_(False)
    with pytest.raises(SamplingError, match="new sampler"):
        advance(model, sampler, 1)


def test_two_parameters_on_one_memory_are_refused(cls):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match=r"'0\.weight' and .*'1\.weight' .*same memory"):
        advance(model, exact(cls, model), 1)


def test_layouts_and_extra_names_leave_the_chain_as_it_is(cls):
    def chain(odd):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Flatten())
        model.scalar = nn.Parameter(torch.zeros(() if odd else 1))
        if odd:
            model.to(memory_format=torch.channels_last)
            model.empty, model[2].tied = nn.Parameter(torch.zeros(0, 2)), model[1].weight
        draws = torchmc.record(model, sampler := exact(cls, model), burn_in=0, thin=1)
        advance(model, sampler, 3)
        return draws["1.weight"], draws["scalar"].flatten()

    torch.testing.assert_close(chain(odd=True), chain(odd=False))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gru", "sparse", "reentrant", "function", "branch"])
def test_whatever_trains_gets_its_true_gradient(cls, kind):
    """At this step, a proposal that ignored the gradient would be accepted far less surely."""
    model = OTHERS[kind]()
    draws = torchmc.record(model, sampler := exact(cls, model, 1e-4), burn_in=0, thin=1)
    advance(model, sampler, 10)
    assert draws.stats["acceptance"].min() > 0.999


def test_weights_stay_within_a_bounded_prior_that_they_start_outside(cls):
    sampler = exact(cls, model := network(), 3.0, prior=Uniform(-0.1, 0.1))
    advance(model, sampler, 10)
    assert 0.05 < flat(model).abs().max() < 0.1


def test_the_noise_depends_on_the_seed_and_the_chain_alone(cls):
    def chain(disturbed=False, **options):
        model = network()
        draws = torchmc.record(model, sampler := exact(cls, model, **options), burn_in=0, thin=1)
        for _ in range(3):
            torch.rand(int(disturbed))
            before = torch.get_rng_state()
            advance(model, sampler, 1)
            assert torch.get_rng_state().equal(before)
        return draws

    first, again, other = chain(), chain(disturbed=True), chain(chain=1)
    assert again["0.weight"].equal(first["0.weight"])
    assert not other["0.weight"].equal(first["0.weight"])
    assert torchmc.merge([first, other])["0.weight"].shape[0] == 2
    with pytest.raises(ValueError, match="noise"):
        torchmc.merge([first, again])


@pytest.mark.slow
def test_a_stored_run_resumes_from_a_checkpoint_in_its_warm_up(cls, tmp_path):
    def begun(path):
        sampler = exact(cls, model := network(), None, warmup=6)
        return model, sampler, torchmc.record(model, sampler, burn_in=1, thin=2, path=path)

    model, sampler, unbroken = begun(None)
    advance(model, sampler, 15)
    model, sampler, _ = begun(tmp_path)
    advance(model, sampler, 4)
    saved = copy.deepcopy([model.state_dict(), sampler.state_dict()])
    advance(model, sampler, 7)
    model, sampler, resumed = begun(tmp_path)
    model.load_state_dict(saved[0])
    sampler.load_state_dict(saved[1])
    advance(model, sampler, 11)
    assert_identical(contents(resumed), contents(unbroken))
