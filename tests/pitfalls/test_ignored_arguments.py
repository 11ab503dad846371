import pytest

from tests.sampling.common import Line, quietly, standard
from torchmc import kernels


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.NUTS(target_acceptance=0.99),
        kernels.MAMS(metric="dense"),
        kernels.RandomWalk(estimator="variance").on("*"),
    ],
)
def test_settings_of_a_warm_up_are_refused_without_one(kernel):
    with pytest.raises(ValueError, match="warmup=0 nothing is tuned"):
        quietly(Line().target(), kernel, warmup=0)


def test_control_variates_are_refused_with_all_the_rows_in_a_batch():
    with pytest.raises(ValueError, match="all 50 rows"):
        quietly(Line().target(), kernels.SGLD(1e-4, batch_size=50, recenter=5))


def test_a_metric_is_refused_if_the_warm_up_has_no_room_to_estimate_it():
    with pytest.raises(ValueError, match="too short to estimate a metric"):
        quietly(standard(), kernels.HMC(steps=3, metric="dense"), warmup=5)
