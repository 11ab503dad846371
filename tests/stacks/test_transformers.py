"""Accelerate, and the Trainer on a pretrained model with LoRA."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

import torchmc
from tests.problems import X, Y, build, flat, network, train
from tests.sampling.common import quietly
from tests.storage.common import contents, files_of

pytestmark = pytest.mark.slow
NAME = "distilbert/distilbert-base-uncased"
TEXTS = ["a fine film", "dull and far too long", "I loved it", "what a waste"] * 2


def test_accelerate_with_accumulation_and_its_own_checkpoint(tmp_path):
    from accelerate import Accelerator

    def run(epochs, resume):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
        model = network(seed=resume)
        parts = model, build(torchmc.SGHMC, model), DataLoader(TensorDataset(X, Y), 16)
        model, sampler, loader = accelerator.prepare(*parts)
        draws = torchmc.record(model, sampler, burn_in=0, thin=1, path=tmp_path / "draws")
        if resume:
            accelerator.load_state(tmp_path / "saved")
        for _ in range(epochs):
            for x, y in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(F.cross_entropy(model(x), y))
                    sampler.step()
                    sampler.zero_grad()
        accelerator.save_state(tmp_path / "saved")
        return draws

    run(3, resume=False)
    sampler = build(torchmc.SGHMC, model := network())
    expected = torchmc.record(model, sampler, burn_in=0, thin=1)
    train(model, sampler, 7)
    torch.testing.assert_close(contents(run(4, resume=True)), contents(expected))


@pytest.fixture(scope="module")
def rows():
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(NAME)(TEXTS, padding=True, return_tensors="pt")
    return [{k: v[n] for k, v in tokens.items()} | {"labels": n % 2} for n in range(len(TEXTS))]


def adapted():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    base = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
    config = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin"], lora_dropout=0.1)
    return get_peft_model(base, config)


def sampler_for(model):
    return torchmc.SGLD(model, 1e-4, num_data=8000, prior=Normal(0.0, 0.1), anchored=True, seed=0)


def trainer_for(model, rows, folder, steps, optimizer=None, **options):
    from transformers import Trainer, TrainingArguments

    fixed = {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 4}
    args = TrainingArguments(folder, max_steps=steps, **fixed, **options)
    return Trainer(model, args, train_dataset=rows, optimizers=(optimizer, None))


def test_the_trainer_runs_the_chain_of_the_plain_loop_and_stores_only_what_moves(rows, tmp_path):
    for steps, resume in ((2, None), (4, True)):
        sampler = sampler_for(model := adapted())
        options = {"gradient_accumulation_steps": 2, "save_steps": 2}
        trainer = trainer_for(model, rows, tmp_path / "out", steps, **options)
        torchmc.prepare_trainer(trainer, sampler)
        draws = torchmc.record(model, sampler, burn_in=0, thin=1, path=tmp_path / "draws")
        trainer.train(resume)

    sampler = sampler_for(model := adapted().eval())
    expected, (batch,) = torchmc.record(model, sampler, burn_in=0, thin=1), DataLoader(rows, 8)
    for _ in range(4):
        sampler.zero_grad()
        model(**batch).loss.backward()
        sampler.step()
    torch.testing.assert_close(contents(draws), contents(expected), rtol=0, atol=1e-7)

    sampled = {name for name, param in model.named_parameters() if param.requires_grad}
    assert set(draws.names) - dict(model.named_buffers()).keys() == sampled
    assert all("lora_" in name or "classifier" in name for name in sampled)
    size = 4 * sum(param.nbytes for param in sampler.sampled)
    assert sum(map(len, files_of(tmp_path / "draws").values())) < 1.02 * size

    loaded = torchmc.load(tmp_path / "draws", adapted())
    logits = loaded.predict(DataLoader(rows, 3)).mean
    torch.testing.assert_close(logits, expected.predict(batch, lambda out: out.logits).mean)
    predictive = loaded.predictive(batch, torchmc.likelihoods.Categorical())
    torch.testing.assert_close(predictive.probs, loaded.outputs(batch).softmax(-1).mean((0, 1)))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_language_model_keeps_its_mean_over_tokens(checkpointing, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    def tiny():
        torch.manual_seed(0)
        sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8}
        config = LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
        return LlamaForCausalLM(config)

    tokens = torch.randint(20, (8, 30))
    labels = tokens.where(torch.arange(30) < 3 * torch.arange(2, 10)[:, None], -100)
    rows = [{"input_ids": own, "labels": label} for own, label in zip(tokens, labels, strict=True)]
    options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": checkpointing}
    trainer = trainer_for(model := tiny(), rows, tmp_path, 1, save_strategy="no", **options)
    torchmc.prepare_trainer(trainer, build(torchmc.SGLD, model, 0.1))
    trainer.train()
    sampler = build(torchmc.SGLD, plain := tiny().eval(), 0.1)
    plain(tokens, labels=labels).loss.backward()
    sampler.step()
    torch.testing.assert_close(flat(model), flat(plain), rtol=0, atol=1e-6)


def test_a_trainer_left_as_it_comes_does_not_change_the_posterior_silently(rows, tmp_path):
    sampler = sampler_for(model := adapted())
    draws = torchmc.record(model, sampler, burn_in=0, thin=1)
    with pytest.warns(torchmc.SamplingWarning, match="pinned at 1.*prepare_trainer"):
        trainer_for(model, rows, tmp_path, 20, sampler, save_strategy="no").train()
    torch.testing.assert_close(draws.weights[0], torch.arange(20.0, 0, -1) / 210)


def test_another_objective_or_an_exact_sampler_is_refused(rows, tmp_path):
    trainer = trainer_for(model := adapted(), rows, tmp_path, 1, weight_decay=0.01)
    with pytest.raises(ValueError, match="leave weight_decay out"):
        torchmc.prepare_trainer(trainer, sampler_for(model))
    with pytest.raises(TypeError, match="minibatches"):
        torchmc.prepare_trainer(trainer, build(torchmc.HMC, model))
    for schedule in ({"warmup_steps": 5}, {"lr_scheduler_type": "cosine"}):
        trainer = trainer_for(model, rows, tmp_path, 1, **schedule)
        with pytest.raises(ValueError, match="give the sampler lr"):
            torchmc.prepare_trainer(trainer, build(torchmc.SGHMC, model, None))


@pytest.mark.filterwarnings("ignore:a warm-up of 8 steps was too short")
def test_a_trainer_tunes_lr_as_the_plain_loop_does_across_a_checkpoint(tmp_path):
    class Classifier(torch.nn.Sequential):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(super().forward(x), labels)}

    rows = [{"x": X[0], "labels": Y[0]}] * 4
    for steps, resume in ((4, None), (12, True)):
        sampler = build(torchmc.SGHMC, model := Classifier(*network()), None, warmup=8)
        trainer = trainer_for(model, rows, tmp_path, steps, save_steps=4, logging_steps=12)
        torchmc.prepare_trainer(trainer, sampler)
        trainer.train(resume)

    sampler = build(torchmc.SGHMC, plain := Classifier(*network()), None, warmup=8)
    for _ in range(12):
        sampler.zero_grad()
        plain(X[[0] * 4], Y[[0] * 4])["loss"].backward()
        sampler.step()
    assert torch.equal(flat(model), flat(plain))
    assert trainer.state.log_history[-2]["learning_rate"] == sampler.param_groups[0]["lr"]


def test_a_posterior_takes_dict_rows_and_output_objects(rows):
    options = {"likelihood": torchmc.likelihoods.Categorical(), "prior": Normal(0.0, 0.1)}
    options["parameters"] = "*model.classifier.modules_to_save*"
    posterior = torchmc.Posterior(adapted(), DataLoader(rows, 8), **options)
    draws, (batch,) = quietly(posterior, "mala", chains=1, warmup=4, draws=4), DataLoader(rows, 8)
    assert draws.predictive(batch).probs.shape == (8, 2)
    assert len(draws.names) < 5
