import warnings

import pytest
import torch

from experiments import posteriordb
from tests.sampling.common import run
from torchmc import SamplingWarning, diagnostics, kernels

QUICK = ["kilpisjarvi", "eight_schools_noncentered"]
FUNNELS = ["eight_schools_noncentered", "gp_pois_regr"]


@pytest.mark.usefixtures("shared_data")
@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in posteriordb.MODELS],
)
def test_the_defaults_match_the_reference_or_name_the_setting(name):
    model, reference = posteriordb.model(name), posteriordb.read(name)["reference"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        draws = run(posteriordb.density(model))
    message = " ".join(str(w.message) for w in caught if w.category is SamplingWarning)
    if message:
        assert name in FUNNELS
        assert "target_acceptance=0.98" in message or "Raise draws" in message
        method = kernels.NUTS(target_acceptance=0.98) if "acceptance" in message else None
        with warnings.catch_warnings(action="ignore", category=SamplingWarning):
            draws = run(
                posteriordb.density(model), method, draws=1000 * (1 + 2 * ("draws or" in message))
            )
    found = posteriordb.reported(model, draws, list(reference))
    mean, std, count = torch.tensor(
        [[r["mean"], r["sd"], r["n_draws"]] for r in reference.values()]
    ).T
    error = (diagnostics.mcse(found) ** 2 + std**2 / count).sqrt()
    assert ((found.mean((0, 1)) - mean).abs() < 4 * error).all()
    assert ((found.std((0, 1)) / std - 1).abs() < 0.1).all()
    assert diagnostics.rhat(found).max() < 1.01
