"""Spec files as people paste and save them."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppa

SPEC = """\
name: birds  # a comment
source:
  type: files
  path: photos
stages:
  - decode_image
  - resize: {size: [32, 48]}
"""
SPACES = "\u00a0\u2002\u2009\u202f\u3000"


def load(text):
    Path("spec.yaml").write_text(text, encoding="utf-8")
    return ppa.load("spec.yaml")


@given(st.data())
def test_any_kind_of_space_separates_and_indents(data):
    pasted = re.sub(" ", lambda _: data.draw(st.sampled_from(" " + SPACES)), SPEC)
    assert load(pasted) == load(SPEC)


@pytest.mark.parametrize("mark", "\u00a0\u200b\u200e\ufeff\t")
def test_a_hidden_mark_or_a_tab_beside_a_value_is_not_part_of_it(mark):
    assert load(SPEC.replace("\n", f"{mark}\n").replace(": ", f": {mark}")) == load(SPEC)
    assert load(SPEC.replace("\n", f"\n{mark}\n{mark}# note\n")) == load(SPEC)


def test_an_invisible_mark_does_not_indent():
    assert load(SPEC.replace("\n  type", "\n\u200b  type")) == load(SPEC)


@pytest.mark.parametrize("mark", [*SPACES, "\u200b"])
@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_a_path_keeps_its_own_spaces(mark, quote):
    pasted = SPEC.replace(" ", "\u00a0").replace("photos", f"{quote}my{mark}photos{quote}")
    assert Path(load(pasted).source.path).name == f"my{mark}photos"


def test_a_hidden_mark_inside_a_word_is_named_with_its_line():
    with pytest.raises(ppa.SpecError, match=r"spec.yaml:7: .*soft hyphen \(U\+00AD\)"):
        load(SPEC.replace("resize", "re\u00adsize"))


def test_aliases_and_merges_repeat_options():
    stages = """\
  - resize: &small {size: 32, interpolation: bicubic}
  - resize: {<<: *small, name: again, size: 16}
"""
    again = load(SPEC[: SPEC.index("  - resize")] + stages).stages[-1]
    assert again == ppa.Resize(size=16, interpolation="bicubic", name="again")


def test_aliases_of_one_long_text_count_against_the_size_limit():
    with pytest.raises(ppa.SpecError, match=r":2: .*aliases expand .* 256 KiB"):
        load(f"a: &a {'x' * 100_000}\nb: [*a, *a]")
