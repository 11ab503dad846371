import warnings

import pytest
import torch

from experiments import posteriordb
from tests.sampling.common import run
from torchmc import diagnostics, kernels

QUICK = ["kilpisjarvi", "eight_schools_noncentered"]
HARD = {"gp_pois_regr": {"method": kernels.NUTS(target_acceptance=0.98), "draws": 3000}}


@pytest.mark.usefixtures("shared_data")
@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in posteriordb.MODELS],
)
def test_the_defaults_match_the_reference_or_name_the_setting(name):
    model, reference = posteriordb.model(name), posteriordb.read(name)["reference"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        draws = run(posteriordb.density(model))
    if name in HARD and caught:
        assert any(word in str(caught[0].message) for word in ("target_acceptance", "Raise draws"))
        draws = run(posteriordb.density(model), **HARD[name])
    found = posteriordb.reported(model, draws, list(reference))
    mean, std, count = torch.tensor(
        [[r["mean"], r["sd"], r["n_draws"]] for r in reference.values()]
    ).T
    error = (diagnostics.mcse(found) ** 2 + std**2 / count).sqrt()
    assert ((found.mean((0, 1)) - mean).abs() < 4 * error).all()
    assert ((found.std((0, 1)) / std - 1).abs() < 0.1).all()
    assert diagnostics.rhat(found).max() < 1.01
