"""The ops that paint compact masks."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppa
from ppa.ops.coco_masks import encode_masks

NO_DRAWS = np.empty(0)


def squares(labels):
    """Two squares of 4×4 that share one of 2×2."""
    outlines = [[[n, n, n + 4, n, n + 4, n + 4, n, n + 4]] for n in (0, 2)]
    return encode_masks(outlines, (7, 8), np.array(labels), np.array([True, True]))


@pytest.mark.parametrize(
    ("labels", "fill", "overlap"), [([3, 5], 255, 255), ([3, 300], -100, -100), ([3, 5], 0, 5)]
)
def test_a_class_mask_has_the_fill_where_objects_overlap(labels, fill, overlap):
    expected = np.zeros((7, 8), int)
    expected[:4, :4], expected[2:6, 2:6], expected[2:4, 2:4] = *labels, overlap
    assert np.array_equal(ppa.DecodeClassMask(fill=fill).apply(squares(labels), NO_DRAWS), expected)


def test_a_label_that_is_the_fill_is_refused():
    with pytest.raises(ppa.BadValueError, match="label 255, which is also the fill"):
        ppa.DecodeClassMask().apply(squares([1, 255]), NO_DRAWS)


def test_a_ready_array_becomes_instance_masks_that_follow_their_image():
    masks = np.zeros((2, 4, 6), np.uint8)
    masks[1, :, 0] = 255
    source = ppa.PythonSource(call=lambda: [{"a": np.zeros((4, 6, 3), np.uint8), "b": masks}])
    stages = [ppa.DecodeInstanceMasks(field="b", image="a"), ppa.RandomFlip(p=1, field="a")]
    sample = ppa.Dataset(ppa.Pipeline(source=source, stages=stages))[0]
    assert np.array_equal(sample["b"], masks[:, :, ::-1] // 255)


@pytest.mark.parametrize("value", [b"\x89PNG", b"[]", np.zeros((4, 4), int), np.zeros((1, 4, 4))])
def test_other_values_are_refused(value):
    with pytest.raises(ppa.BadValueError, match=r"not the masks|needs whole numbers"):
        ppa.DecodeInstanceMasks().apply(value, NO_DRAWS)


@given(st.text("0123456789:;<?@OPQo~é", max_size=14))
def test_any_run_lengths_give_the_pixels_of_pycocotools_or_are_refused(counts):
    tools = pytest.importorskip("pycocotools.mask")
    for text in (counts, f"{counts[:1]}3{counts[1:2]}", "132"):
        value = json.dumps({"size": [2, 3], "labels": [1], "kept": [True], "counts": [text]})
        try:
            (mask,) = ppa.DecodeInstanceMasks().apply(value.encode(), NO_DRAWS)
        except ppa.BadValueError:
            assert text != "132"
        else:
            assert np.array_equal(mask, tools.decode({"size": [2, 3], "counts": text}))
