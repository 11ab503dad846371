import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchmc import MarkovChain

T = [[2 / 3, 1 / 6, 1 / 6], [1 / 2, 0, 1 / 2], [1 / 2, 1 / 2, 0]]
INVARIANT = torch.tensor([3, 1, 1], dtype=torch.float64) / 5


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_the_three_state_chain(form):
    chain = MarkovChain(form(T))
    torch.testing.assert_close(chain.invariant(), INVARIANT)
    torch.testing.assert_close(chain.distribution(10**18, start=2), INVARIANT)
    assert chain.is_ergodic()
    assert chain.has_detailed_balance()
    assert not chain.has_detailed_balance([1 / 3] * 3)


def test_a_simulation_follows_the_matrix(device):
    chain = MarkovChain(torch.tensor(T, device=device))
    states = chain.simulate(200_000, seed=0)[0]
    assert states.device.type == device.type
    counts = torch.bincount(3 * states[:-1] + states[1:], minlength=9).view(3, 3).cpu()
    assert (counts / counts.sum(1, True) - torch.tensor(T)).abs().max() < 4.5 * 0.5 / 40_000**0.5
    assert counts.diagonal()[1:].sum() == 0
    assert chain.simulate(50, seed=1).equal(chain.simulate(50, seed=1))


@pytest.mark.parametrize("start", [1, [0.1, 0.2, 0.7]])
def test_many_chains_have_the_distribution_of_each_step(start):
    chain = MarkovChain(T)
    for step, states in enumerate(chain.simulate(3, start, chains=50_000).T, 1):
        found = torch.bincount(states, minlength=3) / 50_000
        assert (found - chain.distribution(step, start)).abs().max() < 0.01


def test_chains_that_are_not_ergodic_or_not_reversible():
    ring = np.roll(np.eye(6), 1, axis=1)
    assert [MarkovChain(m).period() for m in (ring, (ring + ring.T) / 2)] == [6, 2]
    assert not MarkovChain(ring).is_ergodic()
    lazy = MarkovChain((ring + np.eye(6)) / 2)
    assert lazy.is_ergodic()
    assert not lazy.has_detailed_balance()
    absorbing = MarkovChain([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])
    assert not absorbing.is_ergodic()
    assert absorbing.invariant().tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="not unique"):
        MarkovChain(np.eye(2)).invariant()


def test_a_chain_that_all_but_falls_apart():
    found = MarkovChain([[1.0, 1e-20], [3e-20, 1.0]]).invariant()
    assert found.tolist() == pytest.approx([0.75, 0.25])


@given(st.integers(0, 2**31), st.integers(1, 9))
def test_random_chains_agree_with_the_definitions(seed, size):
    rng = np.random.default_rng(seed)
    table = rng.random((size, size)) * (rng.random((size, size)) < 0.25)
    table[np.arange(size), rng.permutation(size)] += 0.5
    table /= table.sum(1, keepdims=True)
    chain = MarkovChain(table)
    assert chain.is_ergodic() == (np.linalg.matrix_power(table, size**2) > 0).all()
    if chain.is_irreducible():
        mass = chain.invariant().numpy()
        np.testing.assert_allclose(mass @ table, mass)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MarkovChain(np.array(T).T), "transpose"),
        (lambda: MarkovChain([[0.5, 0.4], [0.3, 0.3]]), "sums go from 0.6 to 0.9"),
        (lambda: MarkovChain([[1.5, -0.5], [0, 1]]), "least is -0.5"),
        (lambda: MarkovChain([[np.nan, 1], [0, 1]]), "nan"),
        (lambda: MarkovChain([[0.5, 0.5]]), "square"),
        (lambda: MarkovChain(T).simulate(5, start=3), "from 0 to 2"),
        (lambda: MarkovChain(T).simulate(10**13), "fewer"),
        (lambda: MarkovChain(np.eye(2)).period(), "irreducible"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
