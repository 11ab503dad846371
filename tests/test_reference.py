"""The manual's reference leaves out no public name."""

import inspect
import io
import typing
from pathlib import Path

import pytest

import torchmc
from torchmc.draws import predictive
from torchmc.models.visible import VisibleUnits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::myst_parser")]

DOCS = Path(__file__).parent.parent / "docs"
PREDICTIVES = [predictive.GaussianPredictive, predictive.BinaryPredictive, predictive.Uncertainty]
"""`Draws.predictive` leads to these, though its annotation does not say so."""
OPAQUE = [VisibleUnits]
"""Results that are only for passing on."""
PLUMBING = {"extra_repr", "faulted", "warn_if_unreliable", "weighted"}
"""Members that only torch or the library itself calls."""


@pytest.fixture(scope="module")
def documented(tmp_path_factory):
    from sphinx.application import Sphinx

    out = tmp_path_factory.mktemp("site")
    app = Sphinx(DOCS, DOCS, out, out / "doctrees", "dummy", status=io.StringIO())
    app.build()
    return set(app.env.domains.python_domain.objects)


def exported(module):
    """Every public function and class, by the name that users write."""
    own = [
        n for n, v in vars(module).items() if inspect.isclass(v) and inspect.getmodule(v) is module
    ]
    for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
        if inspect.ismodule(value := getattr(module, name)):
            yield from exported(value)
        else:
            yield f"{module.__name__}.{name}", value


def is_ours(value):
    return inspect.isclass(value) and value.__module__.startswith("torchmc.")


def members(cls):
    bases = filter(is_ours, cls.__mro__)
    names = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if name[0] != "_"} - PLUMBING


def results(functions, found):
    """The classes that these return, and those that their own methods return in turn."""
    for function in filter(inspect.isfunction, functions):
        cls = typing.get_type_hints(function).get("return")
        if is_ours(cls) and cls not in (*found, *OPAQUE):
            found.append(cls)
            results([getattr(cls, name, None) for name in members(cls)], found)
    return found


def test_every_exported_name_is_there(documented):
    names = dict(exported(torchmc))
    assert {"torchmc.sample", "torchmc.kernels.NUTS", "torchmc.likelihoods.Gaussian"} <= {*names}
    assert sorted(names.keys() - documented) == []


def test_every_member_of_a_result_or_a_model_is_there(documented):
    paths = {value: name for name, value in exported(torchmc)}
    classes = [*PREDICTIVES, torchmc.RBM, torchmc.MarkovChain, torchmc.ParticleSystem]
    methods = [getattr(cls, name, None) for cls in classes for name in members(cls)]
    classes = results([*paths, *methods], classes)
    assert {torchmc.Draws, torchmc.Evidence, torchmc.draws.summary.Summary} <= {*classes}

    def path(cls):
        return paths.get(cls, f"{cls.__module__}.{cls.__name__}")

    missing = [path(cls) for cls in classes if path(cls) not in documented] + [
        f"{path(cls)}.{name}"
        for cls in classes
        for name in members(cls)
        if not any(f"{path(base)}.{name}" in documented for base in cls.__mro__)
    ]
    assert missing == []
