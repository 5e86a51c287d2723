"""Opening a store compares it with its pipeline and, where that is at hand, with its source."""

import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppa
from conftest import ROOT, STAGES, encoded, only_batch, pipeline_on, pixels, same, write_photos
from ppa.building import input_table, source_check

pytestmark = pytest.mark.filterwarnings("error:.* its source:UserWarning")
SETTINGS = {"divisor": 1}
SMALL = ["decode_image", {"resize": {"size": [8, 8]}}]


def built(pipeline, split="resize", out="store", **options):
    ppa.build(pipeline, out, split=split, quiet=True, **options)
    return pipeline


def copy_without_times(folder, to):
    return shutil.copytree(folder, to, copy_function=shutil.copyfile)


def table_on(path, **options):
    return ppa.Pipeline(source=ppa.Table(path=path, labels="y", **options), stages=SMALL)


def write_table(path, files):
    Path(path).write_text("image,y\n" + "".join(f"{it},{it.parent.name}\n" for it in files))


@pytest.fixture
def large(monkeypatch):
    """Every source counts as too large to list."""
    monkeypatch.setattr(input_table, "LARGE_SOURCE_SAMPLES", 5)


@pytest.fixture(params=["small", "large"])
def any_size(request):
    if request.param == "large":
        request.getfixturevalue("large")


@pytest.mark.parametrize("opener", [ppa.Loader, ppa.Dataset])
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("count", [12, 24, 30])
def test_the_store_of_another_source_is_refused(any_size, opener, verify, count):
    built(pipeline_on(write_photos(Path("first"))))
    for path in write_photos(Path("second"), count).glob("*/*"):
        path.write_bytes(encoded(pixels(100 + int(path.stem), 48, 48)))
    with pytest.raises(ppa.StoreError, match=r"the store of .*first, not of .*second"):
        opener(pipeline_on("second"), "store", verify=verify)


def test_two_tables_in_one_folder_are_two_sources(any_size):
    files = sorted(write_photos(Path("photos")).glob("*/*"))
    write_table("a.csv", files[::2])
    write_table("b.csv", files[1::2])
    built(table_on("a.csv"))
    with pytest.raises(ppa.StoreError, match=r"the store of .*a\.csv, not of .*b\.csv"):
        ppa.Loader(table_on("b.csv"), "store")


def test_held_out_data_never_gets_the_training_store_even_if_it_is_absent():
    built(pipeline_on(write_photos(Path("train"), 6)))
    assert len(ppa.Dataset(pipeline_on("elsewhere"), "store")) == 6
    with pytest.raises(ppa.StoreError, match="holds train data, and the pipeline names val data"):
        ppa.Loader(pipeline_on("val"), "store")


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree, copy_without_times])
def test_a_source_may_be_moved_or_copied(any_size, how):
    expected = only_batch(built(pipeline_on(write_photos(Path("photos")))))
    how("photos", "elsewhere")
    assert same(only_batch(pipeline_on("elsewhere"), "store"), expected)


@pytest.mark.parametrize("at_hand", [True, False])
@pytest.mark.parametrize("classes", [["dog", "cat", "émeu"], None])
def test_other_classes_are_refused_until_the_store_is_updated(at_hand, classes):
    write_table("t.csv", sorted(write_photos(Path("photos"), 6).glob("*/*")))
    built(table_on("t.csv", classes=["émeu", "dog", "cat"]))
    pipeline = table_on("t.csv", classes=classes)
    if not at_hand:
        os.rename("t.csv", "away")
    with pytest.raises(ppa.StoreError, match="classes"):
        ppa.Loader(pipeline, "store")
    if at_hand:
        assert ppa.build(pipeline, "store", split="resize").outcome.built == 0
        assert same(only_batch(pipeline, "store"), only_batch(pipeline))


EDITS = {
    "replace": lambda path, other: path.write_bytes(encoded(pixels(999, 48, 48))),
    "remove": lambda path, other: path.unlink(),
    "add": lambda path, other: shutil.copy(path, path.with_stem("new")),
    "relabel": lambda path, other: path.rename(other.with_name(path.name)),
    "swap": lambda path, other: [
        os.rename(*pair) for pair in ((path, "t"), (other, path), ("t", other))
    ],
}


@pytest.mark.parametrize("edit", EDITS)
@settings(max_examples=4)
@given(number=st.integers(0, 15), split=st.sampled_from(["packed", "packed=0.5,resize=0.5"]))
def test_any_edit_of_the_source_is_refused_until_the_store_is_updated(
    any_size, edit, number, split
):
    for folder in ("photos", "store"):
        shutil.rmtree(folder, ignore_errors=True)
    pipeline = built(pipeline_on(write_photos(Path("photos"))), split)
    files = sorted(Path("photos").glob("*/*"))
    EDITS[edit](files[number], files[-1])
    with pytest.raises(ppa.StoreError, match=r"is stale.*verify=False"):
        ppa.Loader(pipeline, "store")
    assert len(ppa.Dataset(pipeline, "store", verify=False)) == 24
    assert same(only_batch(built(pipeline, split), "store"), only_batch(pipeline))


def test_a_rejected_file_that_was_mended_is_missed():
    (bad := write_photos(Path("photos"), 6) / "dog/001.jpg").write_bytes(b"no")
    pipeline = built(pipeline_on("photos"), on_error="skip")
    os.utime(bad, (1e9, 1e9))
    assert len(ppa.Dataset(pipeline, "store")) == 5
    bad.write_bytes(encoded(pixels(1, 48, 48)))
    with pytest.raises(ppa.StoreError, match=r"dog/001\.jpg now comes out otherwise"):
        ppa.Dataset(pipeline, "store")


def test_samples_in_doubt_that_there_is_no_time_for_give_a_warning(monkeypatch):
    built(pipeline_on(write_photos(Path("photos"))))
    monkeypatch.setattr(source_check, "_ROUTINE_S", 0)
    monkeypatch.setattr(source_check, "_DOUBT_S", 0)
    with pytest.warns(UserWarning, match="24 samples may have changed, and not every sample"):
        ppa.Loader(pipeline_on(copy_without_times("photos", "copy")), "store")


def by_environment(image):
    return image // int(os.getenv("BY", "1"))


def test_recomputing_finds_what_no_record_shows(any_size, photos, monkeypatch):
    pipeline = built(pipeline_on(photos, [*SMALL, by_environment]), "by_environment")
    ppa.Loader(pipeline, "store")
    monkeypatch.setenv("BY", "2")
    with pytest.raises(ppa.StoreError, match="now comes out otherwise"):
        ppa.Loader(pipeline, "store")
    assert ppa.build(pipeline, "store", split="by_environment").outcome.built == 24
    assert same(only_batch(pipeline, "store"), only_batch(pipeline))


def needs_a_licence(image):
    return image // int(os.environ["LICENCE"])


def test_a_stage_that_cannot_run_on_this_machine_leaves_its_store_usable(photos, monkeypatch):
    monkeypatch.setenv("LICENCE", "1")
    pipeline = built(pipeline_on(photos, [*SMALL, needs_a_licence]), "needs_a_licence")
    monkeypatch.delenv("LICENCE")
    with pytest.warns(UserWarning, match="needs_a_licence fails here: KeyError"):
        assert len(ppa.Dataset(pipeline, "store")) == 24


def test_a_large_source_is_not_listed_while_its_landmarks_stand(large, monkeypatch):
    pipeline = built(pipeline_on(write_photos(Path("photos"))))
    listed, list_all = [], source_check.list_samples
    monkeypatch.setattr(source_check, "list_samples", lambda p: listed.append(p) or list_all(p))

    def listings():
        listed.clear()
        ppa.Loader(pipeline, "store")
        return len(listed)

    assert listings() == 0
    Path("photos/cat/notes.txt").touch()
    assert listings() == 1
    assert ppa.build(pipeline, "store", split="resize").outcome.built == 0
    assert listings() == 0


def scaled(image):
    return image.astype(np.float32) * np.float32(os.getenv("SCALE", "1"))


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_floats_may_differ_by_rounding_but_by_no_more(photos, monkeypatch, codec):
    pipeline = built(pipeline_on(photos, [*SMALL, scaled]), "scaled", codec=codec)
    monkeypatch.setenv("SCALE", "1.0000003")
    assert not same(only_batch(pipeline, "store"), only_batch(pipeline))
    monkeypatch.setenv("SCALE", "1.0001")
    with pytest.raises(ppa.StoreError, match="now comes out otherwise"):
        ppa.Loader(pipeline, "store")


def test_randomness_that_was_frozen_on_purpose_is_no_difference(photos):
    def noisy(image):
        return image + np.random.default_rng().random()

    pipeline = pipeline_on(photos, [*STAGES, noisy])
    assert len(ppa.Dataset(built(pipeline, "noisy", allow_frozen=True), "store")) == 24


def test_a_variable_that_changes_after_the_build_is_noticed_by_the_same_pipeline(photos):
    divided = ppa.Python(lambda image: image // SETTINGS["divisor"], name="divided")
    pipeline = built(pipeline_on(photos, [*SMALL, divided]), "divided")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SETTINGS, "divisor", 2)
        with pytest.raises(ppa.StoreError, match="changed in: SETTINGS"):
            ppa.Loader(pipeline, "store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SETTINGS, "calls", 1)  # which no value depends on
        assert same(only_batch(pipeline, "store"), only_batch(pipeline))


class Counting:
    def __init__(self):
        self.reads, self.labels = 0, [0] * 40

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return np.array([index]), self.labels[index]


def test_a_datasets_changed_attribute_passes_only_if_every_sample_is_the_same(monkeypatch):
    built(ppa.from_torch(dataset := Counting()), "packed")
    dataset[0]
    pipeline = ppa.from_torch(dataset)
    assert len(ppa.Dataset(pipeline, "store")) == 40
    assert ppa.verify("store", pipeline).ok
    dataset.labels[33] = 1
    with pytest.raises(ppa.StoreError, match=r"item 33 now comes out otherwise.*its parameters"):
        ppa.Loader(pipeline, "store", verify=False)
    with pytest.raises(ppa.StoreError, match=r"stale.*overwrite=True"):
        built(pipeline, "packed")
    monkeypatch.setattr(source_check, "_ROUTINE_S", 0)
    monkeypatch.setattr(source_check, "_DOUBT_S", 0)
    with pytest.raises(ppa.StoreError, match="is stale: the source has changed"):
        ppa.Loader(pipeline, "store")


def lines_of(path):
    return [np.array([int(line)]) for line in Path(path).read_text().split()]


@pytest.mark.parametrize("now", [[*range(11), 99], range(13)])
def test_a_python_source_is_made_again_and_compared(any_size, now):
    def pipeline():
        return ppa.Pipeline(source=ppa.PythonSource(call=lines_of, path="lines"), stages=[])

    Path("lines").write_text(" ".join(map(str, range(12))))
    used = built(pipeline(), "packed")
    Path("lines").write_text(" ".join(map(str, now)))
    with pytest.raises(ppa.StoreError, match="is stale"):
        ppa.Loader(pipeline(), "store")
    assert not ppa.verify("store", used).ok
    Path("lines").unlink()
    assert len(ppa.Dataset(pipeline(), "store")) == 12


def test_a_spawned_worker_knows_a_python_source_again(large):
    class Items:
        def __len__(self):
            return 2000

        def __getitem__(self, index):
            return np.array([index])

    pipeline = built(ppa.Pipeline(source=ppa.PythonSource(call=Items), stages=[]), "packed")
    assert len(ppa.Loader(pipeline, "store", batch_size=100, start_method="spawn")) == 20


def test_no_item_is_read_in_the_process_that_opens_the_store():
    class Items(list):
        def __getitem__(self, index):
            with open("readers", "a") as log:
                print(os.getpid(), file=log)
            return np.array([index])

    pipeline = ppa.Pipeline(source=ppa.PythonSource(call=lambda: Items(range(9))), stages=[])
    built(pipeline, "packed")
    os.unlink("readers")
    ppa.Loader(pipeline, "store")
    (reader,) = set(Path("readers").read_text().split())
    assert int(reader) != os.getpid()


def test_a_store_of_format_1_opens_beside_a_source_that_differs_but_not_for_another():
    old = shutil.copytree(ROOT / "tests/fixtures/0.1", Path("old"))
    write_photos(old / "photos", 5)
    pipeline = ppa.load(old / "spec.yaml")
    with pytest.raises(ppa.StoreError, match="is the store of"):
        ppa.Loader(pipeline, old / "store")
    manifest = json.loads((path := old / "store/manifest.json").read_text())
    manifest["pipeline"]["source"]["path"] = pipeline.source.path
    path.write_text(json.dumps(manifest))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert len(ppa.Dataset(pipeline, old / "store")) == manifest["samples"]
    assert "differs from its source" in str(said[0].message)
