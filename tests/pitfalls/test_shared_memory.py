import pytest
from torch import nn

from tests.targets.test_models import posterior_of


def test_a_posterior_refuses_two_parameters_on_one_memory():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match=r"'0\.weight' and .*'1\.weight' .*same memory"):
        posterior_of(model)
