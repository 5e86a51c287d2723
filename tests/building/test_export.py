import datetime
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import webdataset as wds
from PIL import Image
from typer.testing import CliRunner

import ppa
from conftest import ROOT, encoded, files_of, pipeline_on, pixels, real, write_photos
from ppa.cli.main import app
from videos import video_pipeline, write_videos

FORMATS = ["webdataset", "parquet"]


@pytest.fixture(autouse=True)
def _offline_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")


def from_tars(export, *handlers):
    samples = wds.WebDataset(export.files, shardshuffle=False).decode(*handlers)
    return {sample["json"]["key"]: sample for sample in samples}


def from_parquet(folder):
    return {row["key"]: row for row in pq.read_table(folder).to_pylist()}


def of_items(items):
    return ppa.Pipeline(source=ppa.PythonSource(call=lambda: items, field="value"), stages=[])


def stored_by_key(store):
    keys = store.keys.take(store.source_order).to_pylist()
    return {key: store[number] for number, key in enumerate(keys)}


@pytest.mark.parametrize(("codec", "ending"), [("none", "ppm"), ("zstd", "png")])
def test_webdataset_reads_a_stores_pixels_and_labels(pipeline, store, codec, ending):
    options = {"split": "resize", "codec": codec, "shard_size": "50kB"}
    export = ppa.build(pipeline, "out", format="webdataset", **options)
    samples, expected = from_tars(export, "rgb8"), stored_by_key(store)
    assert samples.keys() == expected.keys()
    assert list(samples) == store.keys.to_pylist() != sorted(samples)
    for key, sample in samples.items():
        assert np.array_equal(sample[ending], expected[key]["image"])
        assert export.classes[sample["cls"]] == key.partition("/")[0]
    sizes = [os.path.getsize(path) for path in export.files]
    assert len(sizes) > 3
    assert all(50_000 <= size < 72_000 for size in sizes[:-1])
    info = json.loads(Path("out/_info.json").read_text())
    assert (info["classes"], sum(info["shards"].values())) == (["cat", "dog", "émeu"], 24)
    assert [next(iter(it)) for it in info["remaining_stages"]] == [
        "normalize",
        "random_crop",
        "random_flip",
    ]


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_pyarrow_pandas_and_datasets_read_the_parquet(pipeline, store, codec):
    options = {"split": "resize", "codec": codec, "shard_size": "50kB"}
    export = ppa.build(pipeline, "out", format="parquet", **options)
    assert len(export.shards) > 2
    assert all(50_000 <= os.path.getsize(path) < 65_000 for path in export.files[:-1])
    assert (
        list(pd.read_parquet("out")["key"])
        == list(from_parquet("out"))
        == [*store.keys.to_pylist()]
    )
    dataset, expected = datasets.load_dataset("out", split="train"), stored_by_key(store)
    assert len(dataset) == 24
    for row in dataset:
        assert np.array_equal(row["image"], expected[row["key"]]["image"])
        assert dataset.features["label"].int2str(row["label"]) == row["key"].partition("/")[0]


def test_files_keep_their_bytes_under_one_ending_whatever_their_names():
    folder = write_photos(Path("photos"), 20)
    (folder / "cat" / "a.b c.JPEG").write_bytes(encoded(pixels(0, 50, 50), "PNG"))
    (folder / "dog" / os.fsdecode(b"\xff.jpg")).write_bytes(encoded(pixels(1, 50, 50)))
    export = ppa.build(pipeline_on(folder), "out", split="packed", format="webdataset")
    samples = from_tars(export)
    assert sorted(it["jpg"] for it in samples.values()) == sorted(
        path.read_bytes() for path in folder.glob("*/*")
    )
    assert {"cat/a.b c.JPEG", "dog/\\xff.jpg"} < samples.keys()
    dataset = datasets.load_dataset("webdataset", data_files="out/*.tar", split="train")
    assert all(isinstance(row["jpg"], Image.Image) for row in dataset)


def mixed_item(number):
    random = np.random.default_rng(number)
    return {
        "value": torch.from_numpy(random.normal(size=(2, number % 3, 3)).astype("f4")),
        "Depth Map": random.integers(0, 2**16, (3, 2), np.uint16),
        "half": torch.tensor([number / 7], dtype=torch.bfloat16),
        "wave": random.normal(size=2) * 1j,
        "palette": Image.fromarray(pixels(number, 4, 4)).quantize(4),
        "caption": f"é {number}",
        "key": [number, None],
        "label": number / 2,
        "day": datetime.date(2020, 1, 1 + number),
        "target": {"boxes": np.ones((number % 2, 4)), "id": 2**60 + number},
    }


def test_every_kind_of_value_comes_back_exactly():
    items = list(map(mixed_item, range(5)))
    tars = ppa.build(of_items(items), "tars", split="packed", format="webdataset", codec="gzip")
    ppa.build(of_items(items), "table", split="packed", format="parquet")
    samples = wds.WebDataset(tars.files, shardshuffle=False).decode()
    rows = datasets.load_dataset("table", split="train")
    assert len(rows) == 5
    for sample, row in zip(samples, rows, strict=True):
        item = items[int(row["key_"].split()[1])]
        arrays = {name: item[name] for name in ("Depth Map", "wave")} | {
            "value": item["value"].numpy(),
            "half": item["half"].float().numpy(),
            "target.boxes": item["target"]["boxes"],
        }
        for name, array in arrays.items():
            np.testing.assert_array_equal(sample[tars.fields[name]], array, strict=True)
            read = np.load(io.BytesIO(row[name])) if name == "wave" else row[name]
            assert np.asarray(read).tolist() == array.tolist()
        for image in (Image.open(io.BytesIO(sample["palette.png"])), row["palette"]):
            assert (image.mode, image.tobytes()) == ("P", item["palette"].tobytes())
        assert sample["txt"] == row["caption"] == item["caption"]
        plain = {"key": item["key"], "label": item["label"], "target.id": item["target"]["id"]}
        assert sample["json"] == plain | {"day": str(item["day"]), "key_": row["key_"]}
        assert {name: row[name] for name in (*plain, "day")} == plain | {"day": item["day"]}
    assert str(pq.read_table("table").schema.field("Depth Map").type).endswith("uint16>>")


def test_a_rare_type_gives_all_shards_a_schema_that_holds_it():
    usual = {"value": None, "number": 1, "mixed": 1, "lists": [], "empty": {}}
    rare = {"value": "x", "number": 0.5, "mixed": "x", "lists": [[1]], "empty": {"a": 1}}
    items = [usual] * 60
    ppa.build(of_items(items), "first", split="packed", format="parquet")
    key = list(from_parquet("first"))[-1]
    items[int(key.split()[1])] = rare
    export = ppa.build(of_items(items), "out", split="packed", format="parquet", shard_size=900)
    assert len({pq.read_schema(path).to_string() for path in export.files}) == 1 < len(export.files)
    rows = from_parquet("out")
    assert len(rows) == 60
    assert rows[key] == rare | {"mixed": '"x"', "empty": '{"a": 1}', "key": key}
    assert sorted(os.listdir("out")) == [".ppa-export", "_info.json", *export.shards]


def test_a_torch_dataset_is_exported_with_its_transforms_left(photos):
    from torchvision import datasets, transforms

    steps = [transforms.Resize(20), transforms.RandomCrop(16), transforms.ToTensor()]
    pipeline = ppa.from_torch(datasets.ImageFolder(photos, transforms.Compose(steps)))
    export = ppa.build(pipeline, "out", split="resize", format="webdataset")
    assert export.remaining_stages[0]["random_crop"]["size"] == [16, 16]
    assert {min(it["ppm"].size) for it in from_tars(export, "pil").values()} == {20}


@pytest.mark.parametrize(
    ("spec", "data", "split", "member"),
    [("video", "video", "packed", "mp4"), ("speech-flac", "speech", "packed", "flac")],
)
def test_real_files_keep_their_bytes(spec, data, split, member):
    pipeline = ppa.load(ROOT / "pipelines" / f"{spec}.yaml", real(data))
    export = ppa.build(pipeline, "out", split=split, format="webdataset")
    samples = from_tars(export)
    assert len(samples) > 1
    assert all(it[member] == (real(data) / key).read_bytes() for key, it in samples.items())


def test_a_videos_frames_are_one_array():
    pipeline = video_pipeline(write_videos(Path("videos"), 2), ["decode_video"])
    expected = stored_by_key(ppa.build(pipeline, "store", split="decode_video"))
    samples = from_tars(ppa.build(pipeline, "tars", split="decode_video", format="webdataset"))
    ppa.build(pipeline, "table", split="decode_video", format="parquet")
    rows = from_parquet("table")
    assert len(rows) == 2
    for key, row in rows.items():
        for frames in (np.load(io.BytesIO(row["video"])), samples[key]["npy"]):
            np.testing.assert_array_equal(frames, expected[key]["video"], strict=True)


def test_windows_of_tokens_are_exported_and_groups_of_documents_are_not():
    Path("tokens.jsonl").write_text('{"text": [1, 2, 3, 4, 5]}\n{"text": [70000, 6]}')
    pipeline = ppa.load(shutil.copy(ROOT / "tests/fixtures/0.2/windows.yaml", "."))
    store = ppa.build(pipeline, "store", split="pack_tokens")
    ppa.build(pipeline, "out", split="pack_tokens", format="parquet")
    windows = pq.read_table("out")["text"].to_pylist()
    assert windows == [store[number]["text"].tolist() for number in range(len(store))]
    assert len(windows) > 1
    with pytest.raises(ppa.InputError, match="Split at pack_tokens"):
        ppa.build(replace(pipeline, batch_stages=()), "groups", split="packed", format="parquet")


@pytest.mark.parametrize("name", FORMATS)
def test_the_files_are_the_same_with_any_number_of_workers(pipeline, name):
    for workers in (1, 3):
        options = {"split": "normalize", "shard_size": "200kB", "workers": workers}
        ppa.build(pipeline, f"w{workers}", format=name, **options)
    assert files_of("w1") == files_of("w3")


def test_nothing_but_an_older_export_is_replaced(pipeline, store, photos):
    options = {"split": "packed", "format": "webdataset"}
    Path("mine").mkdir()
    Path("mine/shard-00000-of-00001.tar").write_text("mine")
    for folder in ("mine", store.path):
        before = files_of(folder)
        with pytest.raises(ppa.InputError, match="not an export's"):
            ppa.build(pipeline, folder, overwrite=True, **options)
        assert files_of(folder) == before
    with pytest.raises(ppa.InputError, match="inside the source"):
        ppa.build(pipeline, photos / "out", **options)

    ppa.build(pipeline, "out", shard_size="20kB", **options)
    Path("out/README.md").write_text("mine")
    with pytest.raises(ppa.InputError, match="holds an export already"):
        ppa.build(pipeline, "out", **options)
    with pytest.raises(ppa.InputError, match="not a store's"):
        ppa.build(pipeline, "out", split="packed", overwrite=True)
    for opens in (ppa.Loader, ppa.Dataset):
        with pytest.raises(ppa.StoreError, match="is an export in the format webdataset"):
            opens(pipeline, "out")
    ppa.build(pipeline, "out", split="packed", format="parquet", overwrite=True)
    names = [".ppa-export", "README.md", "_info.json", "shard-00000-of-00001.parquet"]
    assert sorted(os.listdir("out")) == names


def test_a_bad_sample_leaves_the_older_export_whole_or_is_named():
    pipeline = pipeline_on(write_photos(Path("photos")))
    options = {"split": "resize", "format": "webdataset", "shard_size": "20kB", "overwrite": True}
    last = list(from_tars(ppa.build(pipeline, "out", **options)))[-1]
    Path("photos", last).write_bytes(b"no picture")
    before = files_of("out")
    with pytest.raises(ppa.SampleError, match=last):
        ppa.build(pipeline, "out", **options)
    assert files_of("out") == before
    export = ppa.build(pipeline, "out", on_error="skip", **options)
    assert (len(from_tars(export)), [it["key"] for it in export.rejects]) == (23, [last])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "none"}, "one split"),
        ({"split": "packed=0.5,resize=0.5"}, "one split"),
        ({"split": "random_crop"}, "would freeze"),
        ({"split": "packed", "ray": "local"}, "Leave `ray` out"),
        ({"split": "packed", "format": "parqet"}, 'Did you mean "parquet"'),
        ({}, "no `split` was given"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_a_folder_is_made(pipeline, options, message):
    with pytest.raises(ppa.InputError, match=message):
        ppa.build(pipeline, "out", **{"format": "parquet"} | options)
    assert not Path("out").exists()


def test_a_string_from_a_numpy_array_is_text():
    ppa.build(of_items([*np.array(["cat", "émeu"])]), "out", split="packed", format="parquet")
    assert sorted(pq.read_table("out")["value"].to_pylist()) == ["cat", "émeu"]


def test_advice_to_store_nothing_exports_the_sources_bytes(pipeline):
    export = ppa.build(pipeline, "out", strategy=ppa.Strategy.at("none"), format="webdataset")
    assert (export.split, export.fields["image"]) == ("packed", "jpg")


_KILLED = """
import os, signal, sys, ppa
from conftest import pipeline_on

def kill(event, arguments):
    if event == "os.rename" and sys.argv[2] in str(arguments[1]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
ppa.build(pipeline_on(sys.argv[1]), "out", split="packed", format="webdataset", shard_size="20kB")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("moment", "visible"), [(".ppa-2.partial", 0), ("shard-00002", 2)])
def test_clean_finds_all_that_a_killed_export_left(photos, moment, visible):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    done = subprocess.run([sys.executable, "-c", _KILLED, photos, moment], env=environment)
    assert done.returncode == -signal.SIGKILL
    assert len([it for it in os.listdir("out") if not it.startswith(".")]) == visible
    assert len(ppa.clean(remove=True)) >= 3
    assert os.listdir("out") == [".ppa-export"]


def test_an_export_at_a_url_is_the_same_files(pipeline, s3):
    options = {"split": "packed", "format": "parquet", "shard_size": "30kB"}
    ppa.build(pipeline, "out", **options)
    ppa.build(pipeline, f"{s3.url}/out", **options | {"shard_size": "20kB"})
    s3.client.put_object(Bucket=s3.bucket, Key="out/.ppa-7.partial", Body=b"left")
    assert [it.path for it in ppa.clean(s3.url)] == [f"{s3.url}/out/.ppa-7.partial"]
    ppa.build(pipeline, f"{s3.url}/out", overwrite=True, **options)
    assert s3.objects(f"{s3.url}/out") == files_of("out")


@pytest.mark.parametrize("name", FORMATS)
def test_the_command_says_what_is_left_and_how_to_read_it(photos, name):
    spec = ROOT / "pipelines" / "images.yaml"
    words = ["build", spec, "--data", photos, "--out", "out", "--split", "resize", "--format", name]
    printed = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout
    assert re.search(r"to do:\n  normalize.*\n  random_crop .*224.*\n", printed)
    call = printed.rpartition("Next: ")[2]
    assert sum(1 for _ in eval(call, {"webdataset": wds, "datasets": datasets})) == 24


def test_the_manuals_examples_run(photos):
    Path("pipelines").symlink_to(ROOT / "pipelines")
    Path("photos").symlink_to(photos)
    scope = {}
    for code in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/own-loader.md").read_text(), re.S
    ):
        exec(code, scope)
    assert (min(scope["image"].size), len(scope["dataset"])) == (256, 24)
