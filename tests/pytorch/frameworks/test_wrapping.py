"""Wrapping a framework's function, whose version may be unknown."""

from types import SimpleNamespace

import pytest

from ppa.pytorch.frameworks.wrapping import wrap


def framework():
    return SimpleNamespace(__name__="trainer.loops", run=lambda model, steps=3: (model, steps))


def test_a_wrapper_gets_and_changes_arguments_by_name():
    wrap(module := framework(), "run", lambda call, steps: call(steps=2 * steps))
    assert (module.run("m"), module.run("m", 1), module.run(steps=2, model="m")) == (
        ("m", 6),
        ("m", 2),
        ("m", 4),
    )


@pytest.mark.parametrize("name", ["run", "fit"])
def test_a_function_that_has_changed_or_gone_is_left_with_a_warning(name):
    with pytest.warns(UserWarning, match=f"this version of trainer, whose {name} is missing"):
        wrap(module := framework(), name, lambda call, epochs: None)
    assert module.run("m") == ("m", 3)
