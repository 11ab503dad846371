"""Each page's Python blocks run in order, as one script. A SamplingWarning fails the test."""

import re
from pathlib import Path

import pytest
import torch

import torchmc
from tests.distributed.launch import torchrun

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if BLOCK.search(page.read_text("utf-8"))]
SLOW = {"architecture", "diagnostics", "evidence", "exact", "gibbs", "kernels", "migrating"}
SLOW |= {"choosing", "stacks", "storage", "tempering"}
ON_RANKS = ROOT / "docs/distributed.md"
PAGES.remove(ON_RANKS)


def run(page, names):
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), names)
    return names


@pytest.mark.slow
def test_the_readme_learns_a_ring_and_its_exact_run_is_healthy(capsys):
    names = run(ROOT / "README.md", {})
    inside, outside = names["draws"].predict(torch.tensor([[0.0, 0], [0, 2]])).mean.argmax(-1)
    assert (inside, outside) == (0, 1)
    assert "Healthy" in capsys.readouterr().out


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=[pytest.mark.slow] * (p.stem in SLOW)) for p in PAGES],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "torchmc" in run(page, {"__name__": "example"})


@pytest.mark.slow
def test_the_examples_for_several_ranks_run(tmp_path):
    strict = "import warnings, torchmc; warnings.simplefilter('error', torchmc.SamplingWarning)\n"
    script = strict + "".join(BLOCK.findall(ON_RANKS.read_text("utf-8")))
    (tmp_path / "script.py").write_text(script, "utf-8")
    torchrun(2, "script.py", cwd=tmp_path)
    assert torchmc.load(tmp_path / "chains").weights.shape == (2, 4)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/**/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
