import math
import warnings

import pytest
import torch
from torch.distributions import Normal

import torchmc
from experiments.evidence_models import Known, lattice, regression
from tests.evidence.common import assert_finds, estimate, gaussian, machine, two_modes
from tests.kernels.harness import Ridge
from torchmc import kernels
from torchmc.evidence.annealing import Annealing
from torchmc.evidence.schedule import Schedule, Stage

KERNELS = {
    "hmc": "hmc",
    "mala": "mala",
    "nuts": kernels.NUTS(max_depth=3),
    "walk": "random_walk",
    "slice": "slice",
    "ellipse": "elliptical_slice",
    "split": kernels.SplitHMC(batch_size=4, steps=2),
    "fixed": kernels.HMC(step_size=0.15, steps=3),
    "cycle": kernels.Cycle(kernels.MALA(), kernels.RandomWalk(), order="random"),
    "mixture": kernels.Mixture(kernels.MALA(), kernels.RandomWalk().on("weight", repeat=2)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_any_exact_kernel_anneals(name):
    options = {"kernel": KERNELS[name], "steps": 30, "particles": 700}
    assert_finds(regression(2, 8), "ais", within=0.25, **options)


def test_conditionals_of_the_target_serve_at_every_temperature():
    exact = (3 * math.log(math.tau) - Ridge.PRECISION.logdet().item()) / 2
    options = {"reference": Normal(0.0, 2.0), "steps": 20, "particles": 2000}
    gibbs = kernels.Gibbs(Ridge.conditionals())
    assert_finds(Known(Ridge("cpu").problem, exact), "ais", kernel=gibbs, **options)


@pytest.mark.slow
def test_general_kernels_anneal_fields():
    assert_finds(lattice(2, 3.0), kernel="slice", steps=10, particles=1000)
    assert_finds(machine(3, 2, "gaussian", 0.7), kernel="mala", steps=30, particles=1000)


@pytest.mark.parametrize("reference", ["laplace", Normal(0.0, 3.0)], ids=str)
def test_smc_from_any_reference(reference, device):
    known = gaussian(3, mean=2.0, device=device)
    result = assert_finds(known, "smc", reference=reference, tolerance=0.04)
    assert result.stderr <= 0.04
    mean, stderr = result.expectation(lambda x: x)
    assert ((mean - 2).abs() < 4 * stderr).all()
    assert stderr.max() < 0.1
    assert abs(result.resample(seed=0).std("x").mean() - 1) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("method", "steps"), [("smc", 12), ("ais", 60)])
def test_the_errors_are_honest(method, steps):
    target, exact = regression(4, 20)
    with warnings.catch_warnings(action="ignore", category=torchmc.SamplingWarning):
        results = [
            estimate(target, method, steps=steps, particles=2048, seed=s) for s in range(100)
        ]
    z = torch.tensor([(r.log_evidence - exact) / r.stderr for r in results])
    assert (z.abs() < 1.96).sum() >= 88
    assert z.std() > 0.7


@pytest.mark.slow
def test_plain_annealing_weighs_two_modes():
    assert_finds(two_modes(3, narrow=0.7), "smc", reference=Normal(0.0, 10.0))


def test_the_bounds_of_a_backward_run_close_in():
    target, exact = gaussian(5)
    options = {"reference": Normal(1.0, 2.0), "draws": torch.randn(800, 5), "particles": 800}
    (far_below, far_above), (below, above) = (
        estimate(target, "ais", steps=steps, **options).bounds for steps in (30, 150)
    )
    assert far_below < below < exact < above < far_above
    assert above - below < (far_above - far_below) / 3


def test_a_backward_run_exposes_a_mode_that_was_missed():
    spike = Normal(8.0, 1e-3)
    density = torchmc.Density(
        lambda x: Normal(0.0, 1.0).log_prob(x).sum().logaddexp(spike.log_prob(x).sum() + 5),
        torch.zeros(3),
    )
    options = {"reference": Normal(0.0, 4.0), "steps": 50, "particles": 500}
    with pytest.warns(torchmc.SamplingWarning, match="backward run"):
        result = estimate(density, "ais", draws={"x": spike.sample((3,))}, **options)
    assert result.bounds[0] < 5 < result.bounds[1]


def test_the_bounds_allow_for_a_truncated_target():
    half = torchmc.Density(lambda x: torch.where(x > 0, -(x**2) / 2, -math.inf), 1.0)
    options = {"reference": Normal(0.0, 2.0), "draws": torch.randn(4000).abs(), "particles": 4000}
    below, above = estimate(half, "ais", steps=30, **options).bounds
    assert below < math.log(math.pi / 2) / 2 < above < below + 0.5


def test_an_interrupt_keeps_the_finished_batches(monkeypatch):
    batch, left = Annealing._batch, [None, None]

    def interrupted(self):
        if not left:
            raise KeyboardInterrupt
        left.pop()
        return batch(self)

    monkeypatch.setattr(Annealing, "_batch", interrupted)
    with pytest.warns(torchmc.SamplingWarning, match="interrupted"):
        result = estimate(lattice(3, 3.0).target, tolerance=1e-6, steps=10)
    assert len(result.log_weights) == 2048


@pytest.mark.parametrize("steps", [1, 2, 7, 100])
def test_a_schedule_stretches_to_any_length(steps):
    schedule = Schedule([Stage(0.01, 3, "a"), Stage(0.3, 1, "b"), Stage(1.0, 2, "c")]).stretched(
        steps
    )
    betas = [step.beta for step in schedule]
    assert len(betas) == steps
    assert betas == sorted({*betas} - {0})
    assert betas[-1] == 1
    assert [step.beta for step in schedule.backwards()] == [*betas[-2::-1], 0]
