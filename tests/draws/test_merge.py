import pytest
import torch
from torch import nn
from torch.distributions import Normal

import torchmc
from tests.problems import X, build, network, train
from tests.sampling.common import Line, quietly, standard


def recorded(steps=6, model=None, path=None, **options):
    model = model or network()
    sampler = build(torchmc.SGLD, model, **options)
    draws = torchmc.record(model, sampler, burn_in=0, thin=1, path=path)
    train(model, sampler, steps)
    return draws


def test_chains_stand_side_by_side_and_weigh_the_same_whatever_their_lr(tmp_path):
    runs = [recorded(seed=1, lr=1e-4), recorded(chain=1, path=tmp_path), recorded(chain=2)]
    merged = torchmc.merge(runs)
    assert torch.equal(merged["0.bias"], torch.cat([run["0.bias"] for run in runs]))
    torch.testing.assert_close(merged.weights, torch.full((3, 6), 1 / 18))
    torch.testing.assert_close(merged.outputs(X), torch.cat([run.outputs(X) for run in runs]))
    assert "3 chains of 6 draws" in merged.summary(X).basis


def test_runs_of_sample_keep_their_statistics_and_are_trimmed_only_on_request():
    runs = [quietly(standard(), chains=2, draws=12), quietly(standard(), chains=1, seed=1)]
    with pytest.raises(ValueError, match="trim=True"):
        torchmc.merge(runs)
    merged = torchmc.merge(runs, trim=True)
    assert torch.equal(merged.stats["steps"][:2], runs[0].stats["steps"][:, :10])
    torch.testing.assert_close(merged.mean("x"), merged["x"].mean((0, 1)))


def test_a_minibatch_samplers_draws_are_approximate_on_disk_and_merged(tmp_path):
    recorded(path=tmp_path).flush()
    assert torchmc.merge([recorded(chain=1), torchmc.load(tmp_path)]).approximate
    assert torchmc.load(tmp_path).approximate
    assert not quietly(standard()).approximate


def test_chains_that_shared_their_noise_are_refused(tmp_path):
    first = recorded(path=tmp_path)
    merged = torchmc.merge([recorded(chain=1), first])
    for runs in ([first, recorded(model=network(1))], [merged, torchmc.load(tmp_path)]):
        with pytest.raises(ValueError, match="shared their noise"):
            torchmc.merge(runs)


def test_runs_of_sample_on_other_data_or_under_another_prior_are_refused(tmp_path):
    line = Line()
    first = quietly(line.target(), path=tmp_path)
    same = quietly(line.target((line.x.flip(0).double().numpy(), line.y.flip(0))), seed=1)
    assert torchmc.merge([torchmc.load(tmp_path), same]).weights.shape == (8, 10)
    for other in line.target((line.x, -line.y)), line.target(prior=Normal(0.01, 1.0)):
        with pytest.raises(ValueError, match="not of one posterior"):
            torchmc.merge([first, quietly(other, seed=1)])


def test_other_things_are_refused():
    with pytest.raises(ValueError, match="not all of one model"):
        torchmc.merge([recorded(), recorded(model=nn.Linear(4, 3), seed=1)])
    with pytest.raises(TypeError, match="list of Draws"):
        torchmc.merge(["folder"])


def test_chains_that_start_from_one_checkpoint_part_ways():
    def resumed(saved, **options):
        sampler = build(torchmc.SGLD, model := network(), **options)
        sampler.load_state_dict(saved)
        train(model, sampler, 1)
        return model[0].bias

    saved = build(torchmc.SGLD, network(), chain=3).state_dict()
    assert torch.equal(resumed(saved), resumed(saved, chain=3))
    assert not torch.allclose(resumed(saved), resumed(saved, chain=4))
