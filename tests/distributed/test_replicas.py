"""DistributedDataParallel. The jobs run on two ranks; the tests judge what they return."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Gamma, Normal
from torch.nn.parallel import DistributedDataParallel as DDP

import torchmc
from tests.distributed.launch import assert_all_raised, launch
from tests.problems import SAMPLERS, X, Y, build, flat, network, train

pytestmark = pytest.mark.slow
EXACT = [torchmc.MALA, torchmc.HMC, torchmc.NUTS]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return launch(__name__, 2, tmp_path_factory.mktemp("ranks"))


def loss_of(model, rank=0, size=1):
    x = X.to(next(model.parameters()).dtype)
    loss = F.cross_entropy(model(x[rank::size]), Y[rank::size])
    loss.backward()
    return loss


def chain(cls, rank=0, size=1, path=None, steps=40, **options):
    model = network(seed=rank).double()
    model = DDP(model) if size > 1 else model
    if cls in EXACT:
        options |= {"lr": 0.2}
    elif cls is torchmc.SGHMC:
        options |= {"prior": torchmc.HierarchicalNormal(Gamma(2.0, 2.0))}
    sampler = build(cls, model, seed=7 + rank, **options)
    draws = torchmc.record(model, sampler, burn_in=0, thin=5, path=path)
    for _ in range(steps):
        sampler.zero_grad()
        sampler.step(lambda: loss_of(model, rank, size))
    return flat(model), draws["0.weight"] if len(draws) else None


def job_replicas(rank, size, folder):
    options = {"max_depth": 3}
    return {
        cls: chain(cls, rank, size, folder / cls.__name__, **options if cls is torchmc.NUTS else {})
        for cls in SAMPLERS + EXACT
    }


@pytest.mark.parametrize("cls", SAMPLERS + EXACT)
def test_replicas_with_their_own_seeds_are_the_chain_of_one_process(ran, cls):
    (first, recorded), (second, nothing) = (result[cls] for result in ran["replicas"])
    assert torch.equal(first, second)
    assert nothing is None
    alone = chain(cls, **{"max_depth": 3} if cls is torchmc.NUTS else {})
    torch.testing.assert_close((first, recorded), alone)
    assert not torch.equal(recorded[:, 0], recorded[:, -1])


def job_tuning(rank, size, folder):
    model = DDP(network(seed=rank))
    sampler = torchmc.MALA(model, num_data=64, prior=Normal(0.0, 1.0), warmup=40)
    accepted = []
    for _ in range(60):
        sampler.step(lambda: loss_of(model, rank, size))
        accepted.append(sampler.stats["acceptance"])
    return accepted, flat(model).tolist()


def test_replicas_tune_and_decide_together(ran):
    first, second = ran["tuning"]
    assert first == second
    assert min(first[0]) < 0.5 < max(first[0])


def tuned_lr(rank=0, size=1):
    model = network(seed=rank).double()
    model = DDP(model) if size > 1 else model
    sampler = build(torchmc.SGHMC, model, None, seed=7 + rank, warmup=500)
    for _ in range(500):
        sampler.zero_grad()
        sampler.step(lambda: loss_of(model, rank, size))
    return sampler.param_groups[0]["lr"], flat(model).tolist()


def job_tuned_lr(rank, size, folder):
    return tuned_lr(rank, size)


def test_replicas_tune_one_lr(ran):
    first, second = ran["tuned_lr"]
    assert first == second
    # The search is chaotic, so rounding makes another chain of it, with the same aim.
    assert 0.5 < first[0] / tuned_lr()[0] < 2


def spoilt(rank, spoil, steps):
    model = DDP(network())
    sampler = build(torchmc.SGHMC, model)
    train(model, sampler, steps)
    before = flat(model)
    sampler.zero_grad()
    (model(X).sum() * (torch.nan if spoil == "loss" and rank else 1)).backward()
    if spoil == "gradient" and rank:
        model.module[2].bias.grad[0] = torch.nan
    with pytest.raises(torchmc.SamplingError, match=rf"'2\.bias'.*step {steps + 1}"):
        sampler.step()
    return torch.equal(flat(model), before)


def job_nan(rank, size, folder):
    return [spoilt(rank, "gradient", 2), spoilt(rank, "loss", 70)]


def test_a_nan_on_one_rank_stops_all_and_changes_nothing(ran):
    assert ran["nan"] == [[True, True]] * 2


def job_nan_at_proposal(rank, size, folder):
    model = DDP(network())
    sampler = build(torchmc.HMC, model, 0.1)

    def closure():
        loss = loss_of(model, rank, size)
        return loss * torch.nan if rank and sampler.steps_taken == 3 else loss

    for _ in range(3):
        sampler.step(closure)
    before = flat(model)
    sampler.step(closure)
    return sampler.stats["acceptance"], torch.equal(before, flat(model))


def test_a_nan_at_a_proposal_on_one_rank_rejects_it_on_all(ran):
    assert ran["nan_at_proposal"] == [(0.0, True)] * 2


def unwrapped(cls, rank, size):
    model = network()
    sampler = build(cls, model)
    for _ in range(4):
        sampler.step(lambda: loss_of(model, rank, size))


def job_unwrapped(rank, size, folder):
    unwrapped(torchmc.SGLD, rank, size)


def job_unwrapped_exact(rank, size, folder):
    unwrapped(torchmc.MALA, rank, size)


def job_local_count(rank, size, folder):
    model = DDP(network())
    train(model, build(torchmc.SGLD, model, num_data=32 + rank), 1)


def test_replicas_that_are_not_one_chain_are_refused(ran):
    assert_all_raised(ran["unwrapped"], torchmc.SamplingError, "its own chain=")
    assert_all_raised(ran["unwrapped_exact"], torchmc.SamplingError, "gradients differ")
    assert_all_raised(ran["local_count"], torchmc.SamplingError, "whole data set")


def job_wrapped_chains(rank, size, folder):
    model = DDP(network())
    train(model, build(torchmc.SGLD, model.module.parameters(), chain=rank), 1)


def test_chains_that_would_average_their_gradients_are_refused(ran):
    assert_all_raised(ran["wrapped_chains"], ValueError, "averaged over 2 ranks")


def anchored(rank, size):
    model = network(seed=rank)
    sampler = build(torchmc.SGLD, model, 0.05, anchored=True)
    train(DDP(model) if size > 1 else model, sampler, 10)
    return flat(model)


def job_anchored(rank, size, folder):
    return anchored(rank, size)


def test_anchors_taken_before_the_wrapping_are_the_first_ranks(ran):
    torch.testing.assert_close(ran["anchored"], [anchored(0, 1)] * 2)


def job_chains(rank, size, folder):
    model = network()
    sampler = build(torchmc.SGLD, model, chain=rank)
    draws = torchmc.record(model, sampler, burn_in=0, thin=1, path=folder)
    train(model, sampler, 5)
    return draws["0.weight"], folder


def test_chain_tells_ranks_apart_and_load_puts_them_together(ran):
    (first, folder), (second, _) = ran["chains"]
    assert not torch.allclose(first, second)
    assert torch.equal(torchmc.load(folder)["0.weight"], torch.cat([first, second]))


def job_by_itself(rank, size, folder):
    return rank and chain(torchmc.SGLD, distributed=False)[0]


def test_one_rank_can_work_by_itself(ran):
    torch.testing.assert_close(ran["by_itself"][1], chain(torchmc.SGLD)[0])
