"""Wrapping a framework's function, whose version may be unknown."""

import importlib
import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

import ppa
from ppa.pytorch import frameworks
from ppa.pytorch.frameworks import wrapping
from ppa.pytorch.frameworks.wrapping import UNKNOWN, wrap


@pytest.fixture(autouse=True)
def _no_unknown_framework_is_left():
    yield
    UNKNOWN.clear()


@pytest.fixture
def loader():
    return ppa.Loader(ppa.from_torch(DataLoader(list(range(4))), quiet=True), workers=0)


def framework():
    return SimpleNamespace(__name__="trainer.loops", run=lambda model, steps=3: (model, steps))


def test_a_wrapper_gets_and_changes_arguments_by_name(loader):
    wrap(module := framework(), "run", lambda call, steps: call(steps=2 * steps))
    assert (module.run("m"), module.run("m", 1), module.run(steps=2, model="m")) == (
        ("m", 6),
        ("m", 2),
        ("m", 4),
    )


@pytest.mark.parametrize("name", ["run", "fit"])
def test_a_function_that_has_changed_or_gone_is_left_and_only_a_loader_warns(name, loader):
    with warnings.catch_warnings(action="error"):
        wrap(module := framework(), name, lambda call, epochs: None)
    assert module.run("m") == ("m", 3)
    with pytest.warns(UserWarning, match=f"this version of trainer: {name} is gone"):
        assert len(list(loader)) == 4


def test_no_wrapper_runs_in_a_program_without_a_loader(monkeypatch):
    monkeypatch.setattr(wrapping, "IN_USE", threading.Event())
    wrap(module := framework(), "run", lambda call, steps: 1 / 0)
    assert module.run("m") == ("m", 3)


@pytest.mark.parametrize("ours", ["accelerate", "lightning", "trainer"])
def test_a_framework_without_the_classes_that_ppa_wraps_is_imported(ours, tmp_path, monkeypatch):
    (tmp_path / f"older_{ours}.py").write_text("VERSION = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(frameworks, "_PATCHES", {f"older_{ours}": ours})
    frameworks.patch_when_imported()
    with warnings.catch_warnings(action="error"):
        assert importlib.import_module(f"older_{ours}").VERSION == 1
    del sys.modules[f"older_{ours}"]
    assert list(UNKNOWN) == [f"older_{ours}"]


def test_tune_keeps_a_dataloader_that_an_unknown_framework_may_have_to_shard(capsys):
    wrapping.note_unknown("pytorch_lightning.trainer", "fit is gone")
    assert ppa.tune(original := DataLoader(list(range(4)))) is original
    assert "this version of pytorch_lightning: fit is gone." in capsys.readouterr().out
