"""WebDataset's pipelines and Hugging Face's streaming datasets, against their own batches."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader
from torchvision import transforms as T

import ppa
from conftest import ROOT, assert_identical, encoded, pixels, same
from tar_files import write_tar

COUNT = 20
SHARDS = "shards/train-{000..001}.tar"
FIXED = T.Compose([T.CenterCrop(16), T.ToTensor()])
RANDOM = T.Compose([T.Resize(20), T.RandomCrop(16), T.RandomHorizontalFlip(), T.ToTensor()])


def photo(number):
    return encoded(pixels(number, 24, 28 + number % 3), "PNG" if number == 18 else "JPEG")


@pytest.fixture
def shards():
    os.mkdir("shards")
    for shard in range(2):
        members = {}
        for n in range(10 * shard, 10 * shard + 10):
            members |= {f"{n}.{'png' if n == 18 else 'jpg'}": photo(n), f"{n}.cls": b"%d" % n}
        write_tar(f"shards/train-{shard:03d}.tar", members)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


@pytest.fixture
def photos_of(datasets):
    """Makes a streaming dataset of two Parquet files."""
    features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
    for part in range(2):
        numbers = range(10 * part, 10 * part + 10)
        columns = {"image": [{"bytes": photo(n)} for n in numbers], "label": numbers}
        datasets.Dataset.from_dict(columns, features).to_parquet(f"{part}.parquet")
    options = {"data_files": "*.parquet", "split": "train", "streaming": True}
    return lambda: datasets.load_dataset("parquet", **options)


def tars(**options):
    return wds.WebDataset(SHARDS, **{"shardshuffle": False} | options)


def loader_of(given, split="packed", **options):
    pipeline = ppa.from_torch(given, quiet=True, **options)
    ppa.build(pipeline, split, split=split, quiet=True)
    return ppa.Loader(pipeline, split)


def pairs(stream, transform=FIXED):
    return stream.decode("pil").to_tuple("jpg;png", "cls").map_tuple(transform)


def as_pair(sample):
    return FIXED(sample.get("jpg") or sample["png"]), sample["cls"]


def doubled(samples):
    return (it for sample in samples for it in (sample, dict(sample)))


PIPELINES = {
    "batched": lambda: wds.WebLoader(pairs(tars()).batched(8, partial=False), batch_size=None),
    "batched again": lambda: (
        wds.WebLoader(pairs(tars()).batched(5), batch_size=None)
        .unbatched()
        .batched(8)
        .map_tuple(torch.neg)
    ),
    "filtered": lambda: DataLoader(
        tars().decode("pil").select(lambda it: it["cls"] % 3).map(as_pair), batch_size=4
    ),
    "composed": lambda: DataLoader(
        tars().compose(doubled).rename(x="jpg;png").map_dict(x=len).repeat(2), batch_size=32
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_webdataset_gives_its_own_batches(name, shards):
    loader = loader_of(theirs := PIPELINES[name](), swap=False)
    assert "differed" not in loader.pipeline.origin.summary
    batches = list(iter(theirs))
    assert len(loader) == len(batches)
    assert_identical(list(loader), batches)


@pytest.mark.slow
def test_a_webdatasets_jpegs_are_packed_and_its_augmentation_stays_online(shards, monkeypatch):
    def made():
        stream = tars(shardshuffle=2, nodesplitter=wds.split_by_node).shuffle(9)
        return wds.WebLoader(pairs(stream, RANDOM).batched(COUNT), batch_size=None, num_workers=2)

    with monkeypatch.context() as patched:
        patched.setenv("RANK", "1")
        patched.setenv("WORLD_SIZE", "2")
        ppa.build(ppa.from_torch(made()), "packed", split="packed")
    packed, resized = ppa.Loader(ppa.from_torch(made()), "packed"), loader_of(made(), "resize")
    assert not packed.pipeline.runs_users_code()
    assert photo(3) in next(Path("packed").glob("shard*.arrow")).read_bytes()
    epochs = [batch for _ in range(2) for batch in packed]
    assert sorted(epochs[0][1].tolist()) == [*range(COUNT)] != epochs[0][1].tolist()
    assert not torch.equal(*(images[labels.argsort()] for images, labels in epochs))
    assert same(epochs, [batch for _ in range(2) for batch in resized])
    with pytest.raises(ppa.InputError, match="would freeze random_crop"):
        loader_of(made(), "random_crop")


@pytest.mark.slow
def test_a_streams_store_is_exported_and_loads_without_its_source(shards):
    stream = wds.WebLoader(pairs(tars(), RANDOM), batch_size=4).unbatched().batched(8)
    batches = list(loader := loader_of(stream))
    assert_identical(list(ppa.Loader(stream, "packed")), batches)
    export = ppa.build(loader.pipeline, "export", split="packed", format="parquet")
    images = pq.read_table(export.files[0])["image"].to_pylist()
    assert sorted(it["bytes"] for it in images) == sorted(map(photo, range(COUNT)))
    shutil.rmtree("shards")
    assert_identical(list(ppa.Loader(store="packed")), batches)


@pytest.mark.slow
def test_a_slice_is_stored_unless_it_is_of_each_workers_share(shards):
    def sliced(workers):
        stream = tars().decode().to_tuple("cls").slice(4)
        return DataLoader(stream, batch_size=COUNT, num_workers=workers)

    loader_of(sliced(0))
    assert_identical(list(ppa.Loader(ppa.from_torch(sliced(0)), "packed")), list(sliced(0)))
    with pytest.raises(ppa.InputError, match="a slice of each worker's"):
        ppa.from_torch(sliced(2))


def test_a_handler_leaves_out_a_bad_image_as_it_does_in_the_stream(shards):
    write_tar("shards/train-001.tar", {"a.jpg": b"no", "a.cls": b"1"})
    stream = tars().decode("pil", handler=wds.ignore_and_continue).to_tuple("jpg", "cls")
    ((_, labels),) = loader_of(stream.map_tuple(FIXED).batched(COUNT))
    assert labels.tolist() == [*range(10)]


@pytest.mark.slow
def test_a_generator_that_augments_is_refused(shards):
    def noisy(samples):
        return ((it["cls"] + random.random(),) for it in samples)

    with pytest.raises(ppa.InputError, match="the stream is random"):
        loader_of(tars().decode().compose(noisy))


@pytest.mark.slow
def test_what_is_known_to_be_endless_needs_a_count(shards, photos_of):
    endless = (
        tars(resampled=True),
        tars().repeat(),
        tars().with_epoch(5),
        photos_of().repeat(None),
    )
    for stream in endless:
        with pytest.raises(ppa.InputError, match="from_torch as count=N"):
            ppa.from_torch(stream)
    ((labels,),) = loader_of(endless[0].decode().to_tuple("cls"), count=COUNT + 2)
    assert sorted(labels.tolist()) == [0, 0, 1, 1, *range(2, COUNT)]


def to_pixels(example, transform=FIXED):
    return {"pixel_values": transform(example["image"].convert("RGB"))}


def augmented(example):
    example["image"] = RANDOM(example["image"])
    return example


STREAMING = {
    "mapped": lambda it: (
        it.filter(lambda n: n % 3, input_columns="label")
        .map(to_pixels, remove_columns="image")
        .rename_column("label", "labels")
    ),
    "formatted": lambda it: it.filter(lambda row: row["label"] % 3 == 0).with_format("torch"),
    "batched": lambda it: (
        it.select_columns("label")
        .map(lambda rows: {"label": rows["label"] * 2}, batched=True, batch_size=3)
        .map(lambda row: {"half": row["label"] / 2})
        .with_format("numpy")
    ),
    "a seeded part": lambda it: it.shuffle(seed=3, buffer_size=8).take(7).remove_columns("image"),
}


@pytest.mark.parametrize("name", STREAMING)
@pytest.mark.slow
def test_a_streaming_dataset_gives_its_own_batches(name, photos_of):
    theirs = DataLoader(STREAMING[name](photos_of()), batch_size=4)
    pipeline = loader_of(theirs, swap=False).pipeline
    assert "differed" not in pipeline.origin.summary
    assert_identical(list(ppa.Loader(pipeline, "packed", shuffle=False)), list(theirs))


@pytest.mark.slow
def test_a_ranks_shuffled_streaming_dataset_is_stored_whole_and_swapped(photos_of, datasets):
    from datasets.distributed import split_dataset_by_node

    def made(rank):
        stream = split_dataset_by_node(photos_of().shuffle(buffer_size=5), rank, 2)
        stream.set_epoch(rank)
        return DataLoader(stream.map(augmented).with_format("torch"), batch_size=COUNT)

    summary = loader_of(made(1)).pipeline.origin.summary
    assert re.search(r"RandomCrop.* \(swap=False keeps them\)", summary)
    assert photo(3) in next(Path("packed").glob("shard*.arrow")).read_bytes()
    loader = ppa.Loader(ppa.from_torch(made(0)), "packed")
    first, second = (batch for _ in range(2) for batch in loader)
    assert sorted(first["label"].tolist()) == [*range(COUNT)] != first["label"].tolist()
    assert not torch.equal(*(it["image"][it["label"].argsort()] for it in (first, second)))


@pytest.mark.slow
def test_a_dataset_made_iterable_keeps_its_length_and_refuses_a_random_batched_map(datasets):
    stream = datasets.Dataset.from_dict({"n": range(3000)}).to_iterable_dataset(3)
    assert ppa.check(ppa.from_torch(stream.shuffle())).source_samples == 3000
    noisy = stream.take(30).map(lambda rows: {"n": torch.rand(len(rows["n"]))}, batched=True)
    with pytest.raises(ppa.InputError, match="the stream is random"):
        loader_of(noisy)


@pytest.mark.slow
def test_a_shuffle_without_a_seed_leaves_the_store_valid_and_a_random_mix_is_refused(datasets):
    def rows(first):
        return datasets.Dataset.from_dict({"n": range(first, first + 40)}).to_iterable_dataset(4)

    def made():
        return rows(0).shuffle().map(lambda it: {"n": [-n for n in it["n"]]}, batched=True)

    loader_of(made())
    (batch,) = ppa.Loader(ppa.from_torch(made()), "packed")
    assert sorted(batch["n"].tolist()) == [*range(-39, 1)]
    mixed = datasets.interleave_datasets([rows(0), rows(100)], probabilities=[0.8, 0.2], seed=1)
    with pytest.raises(ppa.InputError, match="the stream is random"):
        ppa.build(ppa.from_torch(mixed), "mixed", split="packed")


@pytest.mark.slow
def test_the_manuals_examples_run(shards, datasets):
    Path("texts.jsonl").write_text("\n".join(json.dumps({"text": "a " * n}) for n in range(5)))
    scope, page = {}, (ROOT / "docs/reference/streams.md").read_text()
    for code in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S):
        exec(code, scope)
    assert scope["images"].shape == (8, 3, 32, 32)
    assert sorted(scope["batch"]["words"].tolist()) == [1, 2, 3, 4]
