import pytest

from experiments import metric_choice


@pytest.mark.slow
@pytest.mark.usefixtures("shared_data")
@pytest.mark.parametrize("problem", [("posteriordb", "gp_regr"), ("networks", "credit, 24-5-1")])
def test_every_choice_is_measured(problem, capsys):
    suite, name = problem
    metric_choice.main([suite, "--draws", "60", "--only", name])
    cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert len(cells) == 5
    assert all(float(cell) > 0 for cell in cells[1:])
