"""Versions of a library that lack what a hook goes around."""

import importlib
import sys

import pytest

from offload_core import LoadError
from offload_core._integrations._patching import hooks_into


@pytest.mark.parametrize("path", ["absent", "Model.absent", "Absent.load", "Absent.__init__"])
@pytest.mark.parametrize(
    ("if_unknown", "expected"), [(None, "hooked"), ({"Model.load": lambda _: "refused"}, "refused")]
)
def test_the_library_still_imports(tmp_path, monkeypatch, path, if_unknown, expected):
    (tmp_path / "library.py").write_text("class Model:\n    load = staticmethod(lambda: 'plain')")
    monkeypatch.syspath_prepend(tmp_path)
    with hooks_into(
        "library", dict.fromkeys((path, "Model.load"), lambda _: "hooked"), if_unknown=if_unknown
    ):
        assert importlib.import_module("library").Model.load() == expected
    assert sys.modules.pop("library").Model.load() == "plain"


@pytest.mark.parametrize("name", ["modeling_utils.get_hf_quantizer", "core_model_loading.WeightRenaming"])
def test_a_version_of_transformers_that_loads_otherwise_is_named(cpu_engine, pretrained, monkeypatch, name):
    monkeypatch.delattr(f"transformers.{name}")
    with pytest.raises(LoadError, match=r"transformers .* does not know"):
        cpu_engine().from_pretrained(pretrained)
