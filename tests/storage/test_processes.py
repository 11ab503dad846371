"""Writers in processes of their own, which are killed, or weighed."""

import multiprocessing
import os
import random
import resource
import time

import pytest
import torch
from torch import nn

import torchmc
from tests.problems import assert_identical, build, coast
from tests.sampling.common import quietly, standard
from tests.storage.common import Loop, contents
from tests.storage.test_sample import hierarchy
from torchmc.sampling import keepers
from torchmc.storage import manifest, spool

pytestmark = pytest.mark.slow
KILLS = 50
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "torch._dynamo"])


def sampling(path=None):
    """Most of its time goes on commits, so that most kills fall within one."""
    torch.set_num_threads(1)
    keepers.INTERVAL = keepers._REST = 0
    return quietly(hierarchy(), warmup=100, draws=1200, chains=2, path=path)


def recording(path=None):
    torch.set_num_threads(1)
    spool.INTERVAL = 0
    loop = Loop(path, torchmc.PSGLD, warmup=200, lr=1e-5)
    if path and (saved := path.with_name("saved")).exists():
        loop.load(saved)
    for step in range(loop.sampler.steps_taken + 13, 6000, 13):
        loop.until(step)
        if path:
            loop.save(saved.with_name("staged"))
            os.replace(saved.with_name("staged"), saved)
    return loop.until(6000).draws


def finished(function, *arguments):
    with PROCESSES.Pool(1) as pool:
        return pool.apply(function, arguments)


def outcome(job, path=None):
    return torch.utils._pytree.tree_map(lambda t: t.numpy(), contents(job(path)))


def commits(path):
    return found.commits if (found := manifest.read(path)) else 0


def killed_at_random(job, path, chance):
    due, process = commits(path) + chance.randint(1, 8), PROCESSES.Process(target=job, args=[path])
    process.start()
    while process.is_alive() and commits(path) < due:
        time.sleep(0.001)
    time.sleep(chance.uniform(0, 0.01))
    process.kill()
    process.join()
    assert process.exitcode < 0


@pytest.mark.parametrize("job", [sampling, recording])
def test_a_run_survives_being_killed_again_and_again(job, tmp_path):
    tensors = lambda tree: torch.utils._pytree.tree_map(torch.from_numpy, tree)  # noqa: E731
    unbroken, path, chance = tensors(finished(outcome, job)), tmp_path / "run", random.Random(0)
    counts = []
    for _ in range(KILLS):
        killed_at_random(job, path, chance)
        draws = torchmc.load(path)
        counts.append(len(draws))
        for name in draws.names:
            assert torch.equal(draws[name], unbroken["values"][name][:, : len(draws)])
    assert counts == sorted(counts)
    assert counts[1] == 0 < counts[-2]  # Some kills fell in the warm-up, and some after it.
    assert_identical(tensors(finished(outcome, job, path)), unbroken)


def holding(path, begun):
    loop = Loop(path).until(20)
    begun.set()
    time.sleep(600)
    return loop


def test_a_second_process_may_read_but_not_write_until_the_first_has_died(tmp_path):
    process = PROCESSES.Process(target=holding, args=[tmp_path, begun := PROCESSES.Event()])
    process.start()
    try:
        assert begun.wait(120)
        with pytest.raises(torchmc.SamplingError, match="another run is writing"):
            Loop(tmp_path)
        while not len(torchmc.load(tmp_path)):
            time.sleep(0.05)
    finally:
        process.kill()
        process.join()
    assert_identical(contents(Loop(tmp_path).until(40).draws), contents(Loop().until(40).draws))


def peak_of_record(path, count):
    model = nn.Linear(500, 500)
    sampler = build(torchmc.SGLD, model)
    torchmc.record(model, sampler, burn_in=0, thin=1, path=path)
    coast(sampler, count)
    draws = torchmc.load(path, model)
    draws.predict(torch.ones(1, 500)), draws.mean("weight"), draws.summary()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def peak_of_sample(path, count):
    quietly(standard(2000), "random_walk", chains=125, draws=count, path=path).mean("x")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@pytest.mark.parametrize("peak", [peak_of_record, peak_of_sample])
def test_memory_stays_flat_as_draws_grow_tenfold(peak, tmp_path):
    """From 60 MB of draws to 600 MB."""
    few, many = (finished(peak, tmp_path / str(count), count) for count in (60, 600))
    assert many - few < 80e6
