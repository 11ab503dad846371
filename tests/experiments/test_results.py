import gzip

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from scipy import stats

from experiments import datasets
from experiments.__main__ import main
from experiments.benchmarks.tasks import uci_task
from experiments.results import fidelity, sbc, uci
from torchmc.kernels import MCLMC

CPU = torch.device("cpu")


def printed(name, folder, capsys):
    """The cells of every row of a quick run."""
    main([name, "--quick", "--out", str(folder)])
    assert all(imread(figure).std() > 0.05 for figure in folder.glob("*.png"))
    lines = capsys.readouterr().out.splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]


def test_missing_data_is_named_with_its_source(monkeypatch, tmp_path, capsys):
    monkeypatch.delenv("TORCHMC_DATA", raising=False)
    with pytest.raises(SystemExit):
        main(["uci", "--out", str(tmp_path)])
    assert "UCI Machine Learning Repository" in capsys.readouterr().err


def test_nearness_is_the_shared_top_class_and_half_the_distance():
    first, second = torch.tensor([[0.9, 0.1], [0.6, 0.4]]), torch.tensor([[0.8, 0.2], [0.3, 0.7]])
    assert fidelity.nearness(first, second) == pytest.approx((0.5, 0.2))


@pytest.mark.usefixtures("shared_data")
def test_validation_takes_its_rows_from_the_training_rows():
    whole, held = uci_task("yacht", 0), uci_task("yacht", 0, validation=True)
    rows = np.concatenate([held.y_test, held.y])
    assert np.corrcoef(rows, whole.y)[0, 1] == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.usefixtures("shared_data")
def test_a_short_run_on_energy_beats_dropout_in_the_targets_own_units():
    task = uci_task("energy", 0)
    score = uci.score(task, uci.Recipe(MCLMC(steps=32), 4), 1000, 0, CPU)
    # A Gaussian of the right width would score -log(rmse) - 1.42.
    assert -1.21 < score.log_likelihood < -np.log(score.rmse) - 1.42 + 0.5
    assert score.covered > 0.75


@pytest.mark.slow
@pytest.mark.usefixtures("shared_data")
def test_uci_reports_every_set(tmp_path, capsys):
    rows = printed("uci", tmp_path, capsys)[-4:]
    assert [row[0] for row in rows] == uci.UCI_SETS
    assert all(np.isfinite(float(row[2])) for row in rows)


@pytest.mark.slow
@pytest.mark.usefixtures("shared_data")
def test_mnist_learns_digits_and_tells_them_from_noise(tmp_path, capsys, monkeypatch):
    noise = np.random.default_rng(0).integers(64, size=100 * 784, dtype=np.uint8)
    monkeypatch.setattr(datasets, "FASHION", tmp_path / "foreign.gz")
    datasets.FASHION.write_bytes(gzip.compress(bytes(16) + noise.tobytes()))
    together = [row for row in printed("mnist", tmp_path, capsys) if row[0].startswith("All")]
    assert len(together) == 6
    assert all(float(row[-4]) < 50 and float(row[-1]) > 0.7 for row in together)


@pytest.mark.slow
@pytest.mark.usefixtures("shared_data")
def test_fidelity_compares_every_method(tmp_path, capsys):
    rows = [row for row in printed("fidelity", tmp_path, capsys) if row[1] == "40"]
    assert len(rows) == 10
    assert max(float(row[3]) for row in rows) > 0.8


@pytest.mark.slow
def test_the_ranks_of_sample_are_uniform_and_those_of_the_control_are_not():
    assert stats.chisquare(sbc.histograms(50, 0, CPU), axis=1).pvalue.min() > 1e-3
    assert stats.chisquare(sbc.histograms(20, 0, CPU, copies=2), axis=1).pvalue.min() < 1e-6
