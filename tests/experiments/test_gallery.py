import pytest
import torch
from matplotlib.image import imread

from experiments import gallery, results
from experiments.__main__ import main
from experiments.gallery import stein
from tests.test_docs import ROOT


def test_the_listing_and_the_docs_have_every_experiment(capsys):
    main([])
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert [name for name, _ in lines] == gallery.NAMES + results.NAMES
    for page, group in ("gallery", gallery), ("results", results):
        text = (ROOT / f"docs/{page}.md").read_text("utf-8")
        assert all(f"\n## `{name}`\n" in text for name in group.NAMES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["tau"], "invalid choice"),
        (["pi", "--device", "gpu"], "cannot use"),
        (["pi", "--seed", "-1"], "whole number"),
        (["pi", "--out", __file__], "folder"),
    ],
)
def test_bad_options_are_named(capsys, options, message):
    with pytest.raises(SystemExit):
        main(options)
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", gallery.NAMES)
def test_a_quick_run_agrees_with_the_exact_values_and_draws(name, device, tmp_path, capsys):
    main([name, "--quick", "--out", str(tmp_path / "new"), "--device", str(device)])
    tables = capsys.readouterr().out.split("\n\n")
    rows = [
        line.strip("| ").split(" | ")
        for table in tables
        if table.startswith("| quantity | estimate |")
        for line in table.splitlines()[2:]
    ]
    assert rows
    for quantity, estimate, error, exact in rows:
        assert abs(float(estimate) - float(exact)) <= 4.5 * float(error), quantity
    figures = list((tmp_path / "new").iterdir())
    assert tmp_path / "new" / f"{name}.png" in figures
    for figure in figures:
        assert imread(figure).std() > 0.05
        assert (ROOT / "docs/gallery" / figure.name).exists()


@pytest.mark.slow
def test_the_stein_discrepancy_picks_a_good_step_where_the_ess_picks_a_bad_one():
    draws, discrepancy, ess = stein.measure(torch.randn(stein.ROWS, 2), chains=8, seed=0)
    widths = draws.std(2).mean((1, 2)) / stein.STD
    assert 0.8 < widths[discrepancy.argmin()] < 1.5
    assert widths[ess.argmax()] > 4
