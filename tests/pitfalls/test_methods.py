"""What `sample` promises, held against each kind of method."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Exponential, Normal, Uniform
from torch.utils.data import DataLoader, TensorDataset

import torchmc
from tests.problems import X, Y, assert_identical
from tests.sampling.common import Line, assert_moments, quietly, run
from tests.storage.common import contents
from tests.storage.test_sample import crashing
from tests.targets.test_models import OTHERS, posterior_of
from torchmc import SamplingError, SamplingWarning, kernels

pytestmark = pytest.mark.slow
SGLD, MCLMC = kernels.SGLD(1e-3, batch_size=16), kernels.MCLMC(steps=2)
METHODS = {
    "mams": {"method": kernels.MAMS(steps=2)},
    "mclmc": {"method": MCLMC},
    "slice": {"method": "slice"},
    "elliptical": {"method": "elliptical_slice"},
    "cycle": {"method": kernels.Cycle(MCLMC.on("*weight"), kernels.RandomWalk().on("bias"))},
    "ladder": {"method": kernels.MAMS(steps=2), "rungs": 3},
    "tuned sghmc": {"method": kernels.SGHMC(batch_size=16)},
    "sgld cycle ladder": {
        "method": kernels.Cycle(SGLD.on("*weight"), kernels.Slice().on("bias")),
        "rungs": 2,
    },
}
UNTUNED = [
    {"method": kernels.MAMS(step_size=0.5, steps=2)},
    {"method": "slice"},
    {"method": kernels.Cycle(kernels.MCLMC(step_size=0.3, steps=2), kernels.Slice().on("bias"))},
]


def each(*names):
    return pytest.mark.parametrize("options", [METHODS[name] for name in names], ids=names)


def briefly(target, **options):
    return quietly(target, **{"chains": 2, "warmup": 4, "draws": 4, "compile": False} | options)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = self.tied = nn.Parameter(torch.randn(3, 4).T)
        self.bias = nn.Parameter(torch.tensor(0.1))
        self.empty_weight = nn.Parameter(torch.zeros(0, 3))
        self.unused_weight = nn.Parameter(torch.zeros(1))
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)
        self.rest = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Dropout())

    def forward(self, x):
        return self.rest(x @ self.weight + x @ self.tied) * self.frozen + self.bias * x[:, :3]


@each("mclmc", "slice", "ladder", "tuned sghmc")
def test_an_odd_model_is_sampled_in_float32_and_left_as_it_was(options):
    model = Odd().bfloat16()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    draws = briefly(posterior_of(model), **options)
    assert_identical([model.state_dict(), torch.get_rng_state()], [before, generator])
    assert model.training
    assert "tied" not in draws.names
    assert draws["frozen"].eq(1).all()
    assert draws["rest.0.running_mean"].eq(0).all()
    assert draws["unused_weight"].diff(dim=1).any()
    assert not draws["weight"].requires_grad
    assert not draws["weight"].equal(draws["weight"].bfloat16().float())
    assert draws.predict(X.bfloat16()).mean.isfinite().all()


@pytest.mark.parametrize("kind", ["gru", "sparse", "reentrant", "function", "branch"])
def test_whatever_trains_gets_a_minibatch_gradient_for_each_chain(kind):
    """Every row is the same, so any batch has the gradient of all the data."""
    data = X[:1].repeat(8, 1), Y[:1].repeat(8)
    options = {"likelihood": torchmc.likelihoods.Categorical(), "prior": Normal(0.0, 1.0)}
    target = torchmc.Posterior(OTHERS[kind](), data, **options)
    single, whole = (briefly(target, method=kernels.SGLD(0.01, batch_size=n)) for n in (1, 8))
    torch.testing.assert_close(*([d[name] for name in d.names] for d in (single, whole)))


@pytest.mark.parametrize(
    "kernel", [SGLD, kernels.SplitHMC(steps=1, batch_size=16)], ids=["sgld", "split"]
)
def test_data_in_any_form_gives_one_chain_on_minibatches(kernel):
    line = Line()
    arrays = line.x.double().numpy(), line.y[:, None].numpy()
    loader = DataLoader(TensorDataset(line.x, line.y), 16, shuffle=True, drop_last=True)
    clean, *others = (briefly(line.target(d), method=kernel) for d in (None, arrays, loader))
    for draws in others:
        assert draws["weight"].equal(clean["weight"])


@each("mams", "mclmc", "slice", "ladder")
def test_a_bounded_prior_gets_its_jacobian(options):
    line = Line(4)
    line.model.unused = nn.Parameter(torch.zeros(1))
    target = line.target(prior={"unused": Uniform(2.0, 5.0), "[wb]*": Normal(0.0, 1.0)})
    draws = quietly(target, chains=32, warmup=60, draws=60, **options)
    assert_moments(draws["unused"], 3.5, 0.75)


@pytest.mark.parametrize(
    ("options", "outside"),
    [
        *itertools.product(UNTUNED, [math.nan, math.inf, "error"]),
        *itertools.product([UNTUNED[0] | {"rungs": 3}], [math.nan, "error"]),
    ],
)
def test_no_chain_leaves_the_support_and_all_go_on(options, outside):
    def log_prob(values):
        x, rest = values["weight"], -values["bias"].square() / 2
        if outside == "error":
            return Exponential(1.0).log_prob(x) + rest
        return torch.where(x > 0, -x, outside) + rest

    target = torchmc.Density(log_prob, {"weight": 1.0, "bias": 0.0})
    draws = briefly(target, **options, chains=8, warmup=0, draws=40)
    assert draws["weight"].min() > 0
    assert draws["weight"].diff(dim=1).any(1).all()
    counts = [table for name, table in draws.stats.items() if name.endswith("divergent")]
    assert options["method"] == "slice" or counts[0].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": kernels.MAMS(step_size=1e3, steps=2)}, "as low as.*never moved"),
        ({"method": kernels.MAMS(step_size=1e-4, steps=2)}, "far too small"),
        ({"method": kernels.MCLMC(step_size=1e-4, steps=2)}, "R-hat"),
        ({"method": kernels.Slice(step_size=1e-4, max_steps=2)}, "R-hat"),
        ({"method": kernels.MALA(step_size=1e3), "rungs": 3}, "as low as"),
        (
            {"method": kernels.Cycle(MCLMC.on("weight"), kernels.MALA(step_size=1e3).on("bias"))},
            "Kernel 1: .*diverged",
        ),
    ],
)
def test_a_bad_step_is_reported(options, message):
    with pytest.warns(SamplingWarning, match=message):
        run(Line().target(), warmup=0, draws=50, compile=False, **options)


@each("mams", "mclmc", "slice", "elliptical", "ladder", "cycle", "sgld cycle ladder")
def test_dropout_that_ignores_eval_mode_is_refused(options):
    line = Line()
    line.model.register_forward_hook(lambda _, __, output: F.dropout(output))
    with pytest.raises(SamplingError, match="deterministic in eval mode"):
        briefly(line.target(), **options)


@each("mams", "mclmc", "slice", "ladder")
def test_a_density_too_coarse_for_the_test_is_refused(options):
    target = torchmc.Density(lambda x: -x.square().sum() - 3e6, torch.zeros(2))
    with pytest.raises(SamplingError, match="float64"):
        briefly(target, **options, draws=70)


@each("cycle", "ladder", "sgld cycle ladder")
def test_a_resumed_run_is_the_unbroken_one(options, tmp_path, monkeypatch):
    target, options = Line().target(), options | {"warmup": 12, "draws": 6}
    unbroken = briefly(target, **options)
    crashing(monkeypatch, at := [5, 15])
    for _ in list(at):
        with pytest.raises(KeyError):
            briefly(target, path=tmp_path, **options)
    assert_identical(contents(briefly(target, path=tmp_path, **options)), contents(unbroken))


@each("mclmc", "elliptical", "cycle", "tuned sghmc")
def test_the_seed_alone_fixes_the_noise_and_runs_that_share_it_are_not_merged(options):
    target = Line().target()
    first, other = (briefly(target, seed=seed, spread=0, **options) for seed in (0, 1))
    torch.rand(3)
    again = briefly(target, spread=0, **options)
    assert again["weight"].equal(first["weight"])
    assert len(torchmc.merge([first, other])["weight"].flatten(1).unique(dim=0)) == 4
    with pytest.raises(ValueError, match="noise"):
        torchmc.merge([first, again])
