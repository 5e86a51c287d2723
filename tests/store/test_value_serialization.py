import collections
import datetime
import decimal
import enum
import uuid
import zoneinfo

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import tv_tensors

from conftest import pixels
from ppa.engine.buffers import BufferPool
from ppa.engine.collate import collate
from ppa.errors import BadValueError, InputError
from ppa.store.values import deserialize_value, serialize_value

LEAVES = st.one_of(
    st.none(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.dates(),
    st.times(),
    st.datetimes(),
    st.timedeltas(),
    st.decimals(),
    st.sampled_from(
        [
            np.arange(6, dtype=np.int16).reshape(2, 3),
            np.float32(0.1),
            np.datetime64("2020-02-29"),
            torch.ones(2, dtype=torch.bfloat16),
            torch.Size([2, 3]),
            bytearray(b"ab"),
            uuid.UUID(int=5),
            decimal.Decimal("1.50"),
            datetime.datetime(2020, 6, 1, 12, tzinfo=zoneinfo.ZoneInfo("UTC")),
            tv_tensors.Mask(torch.eye(2)),
            tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(5, 7)),
        ]
    ),
)


def containers(inner):
    keyed = st.dictionaries(st.integers() | st.text(), inner)
    return st.lists(inner) | st.tuples(inner, inner) | keyed | keyed.map(collections.OrderedDict)


@given(st.recursive(LEAVES, containers, max_leaves=8))
def test_a_stored_value_comes_back_as_it_was(value):
    assert repr(deserialize_value(*serialize_value((value,)))) == repr((value,))


class Colour(enum.StrEnum):
    RED = "red"


class Image(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "value", [Colour.RED, [Colour.RED], Image([1.0]), np.ma.array([1], mask=[True]), ({1},)]
)
def test_a_value_that_would_come_back_as_another_is_refused(value):
    with pytest.raises(BadValueError, match="can't be stored"):
        serialize_value(value)


@pytest.mark.parametrize("values", [[2**53 + 1, 0.5], [2**63 + 1, -1], [[2**53 + 1, 0.5], [1, 2]]])
def test_a_batch_never_rounds_an_integer(values):
    assert collate([{"id": value} for value in values], {}, BufferPool().lend) == {"id": values}


def test_padding_never_replaces_a_field_with_its_lengths():
    with pytest.raises(InputError, match="x_length"):
        collate([{"x": [1] * n, "x_length": 100} for n in (1, 2)], {}, BufferPool().lend)


PICTURE = PIL.Image.fromarray(pixels(0, 5, 7))


@pytest.mark.parametrize(
    "value",
    [
        *(PICTURE.convert(mode) for mode in ("RGB", "L", "P", "1", "RGBA", "CMYK", "F", "I")),
        torch.arange(6.0).reshape(2, 3).T,
        torch.ones(3, dtype=torch.bfloat16),
        torch.tensor(3),
        tv_tensors.Mask(torch.ones(2, 2, dtype=torch.uint8)),
        np.float32(1.5),
        3,
        2.5,
        float("inf"),
        True,
        None,
        {"a": [1, "b"]},
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_what_it_was(value):
    got = deserialize_value(*serialize_value(value))
    assert isinstance(got, type(value))
    if isinstance(value, PIL.Image.Image):
        assert (got.mode, got.tobytes()) == (value.mode, value.tobytes())
        assert np.array_equal(got.convert("RGB"), value.convert("RGB"))
    else:
        assert repr(got) == repr(value)


@pytest.mark.parametrize("value", [object(), (1, object()), np.array([None])])
def test_a_value_that_would_come_back_changed_is_refused(value):
    with pytest.raises(BadValueError, match="can't be stored"):
        serialize_value(value)
