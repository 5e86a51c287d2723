"""What an op can't work on ends in an error that names the cause, and never in wrong values."""

import io
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ppa
from conftest import only_batch
from ppa.errors import BadValueError
from ppa.pipeline.fields import coerce
from ppa.sources.demo import pages


def run(stage, value):
    method = stage.expand if isinstance(stage, ppa.FlatMap) else stage.apply
    made = method(coerce(value, stage.accepts), np.full(stage.draws, 0.25))
    return list(made) if stage.stage_kind == "expand" else made


STAGES = [
    ppa.DecodeImage(),
    ppa.Resize(size=4),
    ppa.Resize(size=(3, 5), interpolation="bicubic"),
    ppa.CenterCrop(size=3),
    ppa.RandomCrop(size=3, padding=1),
    ppa.RandomResizedCrop(size=3),
    ppa.RandomFlip(),
    ppa.Grayscale(),
    ppa.ColorJitter(brightness=0.5, contrast=0.5, saturation=0.5, hue=0.2),
    ppa.Normalize(mean=[0.5, 0.5, 0.5]),
    ppa.DecodeAudio(),
    ppa.LogMel(),
    ppa.TimeMask(width=9),
    ppa.FrequencyMask(width=9),
    ppa.DecodeText(),
    ppa.HtmlText(),
    ppa.Embed(width=2, vocabulary=5),
    ppa.DecodeHdf5(datasets=["a"]),
    ppa.Windows(length=2),
    ppa.MainsFeatures(period=2),
]
VALUES = st.one_of(
    arrays.arrays(
        st.sampled_from(["u1", "i8", "u8", "f2", "f4", "f8", ">f4", "?", "c8", "U1"]),
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
    ),
    st.binary(max_size=12),
    st.text(st.characters(exclude_categories=()), max_size=5),
    st.sampled_from([None, 7, 2**70, [], [[1], [1, 2]], {"a": 1}, [2**70], [None]]),
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.key)
@given(value=VALUES)
def test_any_value_gives_a_result_or_a_reason(stage, value):
    try:
        outcome = run(stage, value)
    except BadValueError as error:
        outcome = str(error)
        assert outcome
    assert isinstance(outcome, np.ndarray | str | list)


@pytest.mark.parametrize(
    ("stage", "value", "reason"),
    [
        (ppa.Embed(width=2, vocabulary=5), [2**32 + 1], "4294967297"),
        (ppa.Windows(length=1), [[2**53 + 1]], "can't hold exactly"),
        (ppa.Windows(length=9), np.ones((1, 8)), "don't fill one window"),
        (ppa.Windows(length=50_000, hop=1), np.ones((1, 100_000)), "a longer hop"),
        (ppa.MainsFeatures(), np.ones((2, 8)), "don't fill one period"),
        (ppa.RandomFlip(), np.ones((8, 8, 3), np.float32), "channels first"),
        (ppa.Resize(size=16_000), np.ones((1, 9, 3), np.uint8), "would grow"),
        (ppa.HtmlText(), '<meta charset="utf-8">é'.encode() + b"\xe2", "not utf-8"),
    ],
    ids=lambda value: getattr(value, "key", ""),
)
def test_a_value_that_would_change_vanish_or_balloon_is_refused(stage, value, reason):
    with pytest.raises(BadValueError, match=reason):
        run(stage, value)


@pytest.mark.parametrize("op", [ppa.CenterCrop, ppa.RandomCrop, ppa.RandomResizedCrop])
def test_a_crop_past_the_limit_is_refused_with_the_spec(op):
    with pytest.raises(ppa.SpecError, match="150,000,000 pixels"):
        op(size=16_384)


def test_a_crop_does_not_make_all_of_its_padding():
    crop = run(ppa.RandomCrop(size=2, padding=16_384), np.ones((4, 4, 3), np.uint8))
    assert crop.tolist() == np.zeros((2, 2, 3)).tolist()


def test_text_is_read_in_the_encoding_that_is_named_or_marked():
    assert run(ppa.HtmlText(encoding="koi8-r"), "<p>Привет".encode("koi8-r")) == "Привет"
    assert run(ppa.DecodeText(), "Привет".encode("utf-32")) == "Привет"


def test_half_a_surrogate_pair_is_a_bad_sample():
    Path("tokenizer.json").write_bytes(pages.tokenizer())
    with pytest.raises(BadValueError, match="not valid Unicode"):
        run(ppa.Tokenize(tokenizer="tokenizer.json"), "a\ud83d")


@pytest.mark.parametrize(("name", "reason"), [("far", "other files"), ("complex", "real numbers")])
def test_hdf5_values_that_would_be_misread_are_refused(name, reason):
    layout = h5py.VirtualLayout((4,), float)
    layout[:] = h5py.VirtualSource("other.h5", "values", (4,))
    with h5py.File(data := io.BytesIO(), "w") as file:
        file["complex"] = np.ones(4, complex)
        file.create_virtual_dataset("far", layout)
    with pytest.raises(BadValueError, match=reason):
        run(ppa.DecodeHdf5(datasets=[name]), data.getvalue())


@pytest.mark.parametrize("save", [np.savez, lambda file, table: np.save(file, table.astype(str))])
def test_a_table_that_is_no_array_of_numbers_is_named(save):
    with open("table.npy", "wb") as file:
        save(file, np.ones((3, 2)))
    with pytest.raises(ppa.InputError, match=r"table\.npy is not a \.npy file of real numbers"):
        run(ppa.Embed(width=2, table="table.npy"), [0])


def test_a_random_table_is_built_but_feeds_training_only_on_request():
    Path("tokenizer.json").write_bytes(pages.tokenizer())
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("b a !")

    def pipeline(**options):
        stages = ["decode_text", ppa.Tokenize(tokenizer="tokenizer.json")]
        source = {"path": "texts", "field": "text"}
        return ppa.Pipeline(source=source, stages=[*stages, ppa.Embed(width=2, **options)])

    store = ppa.build(pipeline(), "store", split="embed")
    for consumer in ppa.Loader, ppa.Dataset:
        for stored in None, store:
            with pytest.raises(ppa.InputError, match="embed has no table"):
                consumer(pipeline(), stored)
    assert only_batch(pipeline(random_table=True), store)["text"].shape == (1, 3, 2)
