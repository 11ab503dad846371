from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import torchmc
from tests.problems import X, Y, build, each_sampler, network

pytestmark = pytest.mark.slow
LOADER = DataLoader(TensorDataset(X, Y), 16)


def fit(
    cls, folder, epochs, checkpoint=None, loader=LOADER, sampling=None, schedule=None, **options
):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(seed=int(checkpoint is not None))

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            sampler = build(cls, self.net, **sampling or {})
            self.draws = torchmc.record(self.net, sampler, burn_in=2, thin=3, path=folder / "draws")
            return {"optimizer": sampler} | (
                {"lr_scheduler": schedule(sampler)} if schedule else {}
            )

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, default_root_dir=folder, **quiet, **options
    )
    trainer.fit(module := Module(), loader, ckpt_path=checkpoint)
    return module.draws, trainer.checkpoint_callback.best_model_path


def plain(cls, epochs, loader=LOADER, **options):
    model = network()
    sampler = build(cls, model, **options)
    draws = torchmc.record(model, sampler, burn_in=2, thin=3)
    for x, y in [*loader] * epochs:

        def closure(x=x, y=y):
            sampler.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss

        sampler.step(closure)
    return draws["0.weight"]


@each_sampler
def test_a_resumed_fit_is_the_chain_of_the_plain_loop(cls, tmp_path):
    _, checkpoint = fit(cls, tmp_path, epochs=2)
    fit(cls, tmp_path, epochs=4, checkpoint=checkpoint)
    assert torch.equal(torchmc.load(tmp_path / "draws")["0.weight"], plain(cls, epochs=4))


@each_sampler
@pytest.mark.filterwarnings("ignore:a warm-up of 20 steps was too short")
@pytest.mark.parametrize("stop", [3, 6])
def test_lr_is_tuned_as_in_the_plain_loop_wherever_the_fit_is_resumed(cls, stop, tmp_path):
    tuned = {"lr": None, "warmup": 20}
    _, checkpoint = fit(cls, tmp_path, epochs=stop, sampling=tuned)
    draws, _ = fit(cls, tmp_path, epochs=9, checkpoint=checkpoint, sampling=tuned)
    assert len(draws) == 4
    assert torch.equal(draws["0.weight"], plain(cls, epochs=9, **tuned))


@pytest.mark.parametrize("cls", [torchmc.SGHMC, torchmc.HMC])
def test_its_scheduler_is_refused_with_a_tuned_lr(cls, tmp_path):
    schedule = partial(torch.optim.lr_scheduler.StepLR, step_size=1)
    with pytest.raises(ValueError, match="a scheduler cannot"):
        fit(cls, tmp_path, epochs=1, sampling={"lr": None}, schedule=schedule)


def test_accumulation_is_a_larger_batch(tmp_path):
    draws, _ = fit(torchmc.SGHMC, tmp_path, epochs=8, accumulate_grad_batches=4)
    torch.testing.assert_close(draws["0.weight"], plain(torchmc.SGHMC, 8, [(X, Y)]))


def test_hmc_on_minibatches_is_caught(tmp_path):
    with pytest.raises(torchmc.SamplingError, match="another minibatch"):
        fit(torchmc.HMC, tmp_path, epochs=2, sampling={"lr": 0.1})
    assert not len(torchmc.load(tmp_path / "draws"))


def test_hmc_under_accumulation_is_caught(tmp_path):
    with pytest.warns(torchmc.SamplingWarning, match="outside the closure"):
        fit(torchmc.HMC, tmp_path, epochs=2, sampling={"lr": 0.1}, accumulate_grad_batches=4)


def test_hmc_on_all_the_data_is_the_plain_loop(tmp_path):
    whole = DataLoader(TensorDataset(X, Y), 64)
    draws, _ = fit(torchmc.HMC, tmp_path, epochs=11, loader=whole, sampling={"lr": 0.1})
    assert torch.equal(draws["0.weight"], plain(torchmc.HMC, 11, whole, lr=0.1))


def test_its_clipping_is_reported(tmp_path):
    with pytest.warns(torchmc.SamplingWarning, match="pinned at 0.1"):
        fit(torchmc.SGLD, tmp_path, epochs=5, gradient_clip_val=0.1)
