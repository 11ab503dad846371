import pytest
import torch
from torch import nn

import torchmc
from torchmc.draws.stores import Recording


def draws_of(model, weights=(1.0, 2.0, 3.0, 4.0), spread=1.0):
    """Random draws with the given weights, and a function that runs each of them the plain way."""
    store, snapshots = Recording(), []
    for weight in weights:
        snapshots.append({n: spread * torch.randn_like(p) for n, p in model.named_parameters()})
        store.append(snapshots[-1], weight)

    def outputs(x):
        return torch.stack([torch.func.functional_call(model, s, x) for s in snapshots])

    return torchmc.Draws(store, model), outputs


@pytest.fixture
def shares():
    return torch.tensor([0.1, 0.2, 0.3, 0.4])


@pytest.fixture
def regressor():
    return draws_of(nn.Linear(3, 1))


@pytest.fixture
def classifier():
    return draws_of(nn.Linear(3, 4))
