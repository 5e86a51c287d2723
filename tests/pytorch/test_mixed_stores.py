"""Several stores, mixed by weight in one loader."""

import itertools
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ppa
from conftest import ROOT, STAGES, epoch_of, only_batch, pipeline_on, same, write_photos
from ppa.store import store as stores
from sequences import members, speech_on, write_clips


def windows(name, numbers, ending="jsonl", **options):
    """A table whose rows are four tokens, each the row's number."""
    rows = [{"tokens": [number] * 4, "note": "a"} for number in numbers]
    if ending == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), f"{name}.parquet")
    else:
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = ppa.Table(path=f"{name}.{ending}", field="tokens", **options)
    pipeline = ppa.Pipeline(source=source, stages=[])
    ppa.build(pipeline, name, split="packed")
    return pipeline


@pytest.fixture
def text():
    """The pipeline of the stores `web`, with the numbers below 180, and `code`, with 20 more."""
    windows("code", range(180, 200), "parquet")
    return windows("web", range(180))


@pytest.fixture
def images(tmp_path):
    """The pipeline of the stores `many` and `few`, whose files have the same names."""
    ppa.build(pipeline_on(write_photos(tmp_path / "b", 6)), "few", split="packed=0.5,resize=0.5")
    pipeline = pipeline_on(write_photos(tmp_path / "a", 18))
    ppa.build(pipeline, "many", split="decode_image")
    return pipeline


def numbers(loader):
    return epoch_of(loader, "tokens")[:, 0]


@pytest.mark.parametrize("shuffle", [True, False, "block"])
def test_every_batch_of_every_rank_has_the_proportions(text, shuffle):
    options = {"batch_size": 20, "shuffle": shuffle, "world_size": 2, "with_index": True}
    seen = Counter()
    for rank in range(2):
        loader = ppa.Loader(text, {"web": 3, "code": 3}, rank=rank, **options)
        batches = list(loader)
        assert len(batches) == len(loader) == 5
        assert all(9 <= (it["tokens"][:, 0] < 180).sum() <= 11 for it in batches)
        assert all((it["index"] == it["tokens"][:, 0]).all() for it in batches)
        seen.update(numbers(batches).tolist())
    assert Counter(seen.values()) == {1: 100, 5: 20}


def test_a_store_is_used_up_before_any_of_its_samples_comes_again(text):
    loader = ppa.Loader(text, {"web": 0.3, "code": 0.7})
    epochs = [numbers(loader) for _ in range(6)]
    first, second = np.concatenate([it[it < 180] for it in epochs]).reshape(2, 180)
    assert sorted(first) == sorted(second) == list(range(180))
    assert first.tolist() != second.tolist()
    loader.set_epoch(4)
    assert np.array_equal(numbers(loader), epochs[4])
    assert not np.array_equal(
        numbers(ppa.Loader(text, {"web": 0.3, "code": 0.7}, seed=1)), epochs[0]
    )


def test_a_list_joins_stores_and_indices_and_zero_weights_leave_samples_out(text):
    assert sorted(numbers(ppa.Loader(text, ["web", "code"]))) == list(range(200))
    assert sorted(numbers(ppa.Loader(text, {"web": 0, "code": 1}))) == list(range(180, 200))
    chosen = ppa.Loader(text, {"web": 1, "code": 1}, indices=[3, 4, 5, 190])
    assert Counter(numbers(chosen).tolist())[190] == 2


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"workers": 3, "cache": "memory"},
        {"workers": 2, "executor": "processes", "cache": "cold"},
        pytest.param(
            {"workers": 1, "executor": "processes", "start_method": "spawn"}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_mixture_resumes_exactly_without_its_sources(images, tmp_path, options):
    mixture = {"many": 1, "few": 2}
    loader = ppa.Loader(images, mixture, batch_size=5)
    expected = list(loader) + list(loader)
    loader.set_epoch(0)
    list(itertools.islice(loader, 2))
    state = json.loads(json.dumps(loader.state_dict()))
    for source in "ab":
        shutil.rmtree(tmp_path / source)
    with ppa.Loader(images, mixture, batch_size=5, **options) as resumed:
        resumed.load_state_dict(state)
        assert same(list(resumed) + list(resumed), expected[2:])
    with pytest.raises(ppa.InputError, match="another order"):
        ppa.Loader(images, {"many": 2, "few": 1}, batch_size=5).load_state_dict(state)


def draw(_, rng):
    return rng.random()


def test_repeats_and_namesakes_in_another_store_get_fresh_draws(images):
    pipeline = ppa.Pipeline(source=images.source, stages=[*STAGES, ppa.Python(draw, kind="random")])
    loader = ppa.Loader(pipeline, {"many": 1, "few": 5}, workers=0)
    assert len({*epoch_of(loader), *epoch_of(loader)}) == 48


def test_samples_and_labels_are_their_own_stores(images, tmp_path):
    stages = [*STAGES[:3], {"center_crop": {"size": 32}}]
    alone = [only_batch(pipeline_on(tmp_path / source, stages)) for source in "ab"]
    loader = ppa.Loader(pipeline_on(tmp_path / "a", stages), {"many": 1, "few": 1}, with_index=True)
    (batch,) = loader
    for field in ("image", "label"):
        assert same(
            batch[field].numpy(), np.concatenate([it[field] for it in alone])[batch["index"]]
        )
    assert loader.classes == ["cat", "dog", "émeu"]


def test_a_bad_sample_is_named_by_its_own_source(images, tmp_path):
    (bad := write_photos(tmp_path / "c", 6) / "dog/001.jpg").write_bytes(b"no image")
    ppa.build(pipeline_on(tmp_path / "c"), "damaged", split="packed")
    loader = ppa.Loader(images, {"many": 0, "damaged": 1}, on_error="skip", with_index=True)
    assert epoch_of(loader, "index").min() >= 18
    assert list(loader.rejects) == [str(bad)]


def test_a_mixture_is_batched_by_length(tmp_path):
    for seed, name in enumerate("ab"):
        pipeline = speech_on(write_clips(tmp_path / name, 18 - 12 * seed, seed), max_total=150)
        ppa.build(pipeline, f"{name}-store", split=("log_mel", "packed")[seed])
    loader = ppa.Loader(pipeline, {"a-store": 1, "b-store": 1}, with_index=True)
    for _ in range(3):
        batches = list(loader)
        assert len(batches) == len(loader)
        assert all(len(it["audio"]) * it["audio"].shape[1] <= 150 for it in batches)
        assert 10 <= sum(index >= 18 for index in itertools.chain(*members(batches))) <= 12


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_stores_at_urls_mix_as_local_ones_do(s3, images, shuffle, monkeypatch):
    monkeypatch.setattr(stores, "BLOCK_BYTES", 16_000)
    remote = {s3.upload(Path(name), name): 1 for name in ("many", "few")}
    options = {"batch_size": 5, "shuffle": shuffle, "cache_dir": "cache"}
    expected = list(ppa.Loader(images, {"many": 1, "few": 1}, **options))
    assert same(list(ppa.Loader(images, remote, **options)), expected)


def test_a_store_leads_to_no_server_that_was_not_named(s3, images, photos):
    remote = pipeline_on(s3.upload(photos, "photos"))
    ppa.build(remote, "unstored", split="none")
    s3.behave()
    with pytest.raises(ppa.StoreError, match="neither the pipeline nor"):
        ppa.Loader(images, ["many", "unstored"])
    assert "GET" not in s3.behave()
    assert len(epoch_of(ppa.Loader(remote, ["many", "unstored"]))) == 42


def test_stores_that_disagree_are_refused(text, images, tmp_path):
    windows("noted", range(5), extras=["note"])
    windows("words", range(5), column="note")
    ppa.build(pipeline_on(write_photos(tmp_path / "c", 4, ("cat", "fox"))), "foxes", split="resize")
    smaller = pipeline_on(tmp_path / "b", ["decode_image", {"resize": {"size": 36}}])
    ppa.build(smaller, "smaller", split="resize")
    for pipeline, mixture, message in [
        (text, ["web", "noted"], r"web and .*noted can't be mixed.*fields.*'note'"),
        (text, ["web", "words"], r'the field "tokens".*numbers.*str'),
        (text, ["web", "many"], r'many has the field "image"'),
        (images, ["many", "foxes"], r"classes.*'émeu'.*'fox'"),
        (images, ["many", "smaller"], r"smaller is stale.*36"),
        (images, ["many", "nothing"], r"nothing is not a finished store"),
    ]:
        with pytest.raises(ppa.StoreError, match=message):
            ppa.Loader(pipeline, mixture)


@pytest.mark.parametrize(
    "mixture", [{}, [], {"web": 0}, {"web": -1, "code": 2}, {"web": "1"}, {"web": float("nan")}]
)
def test_bad_weights_are_refused(pipeline, mixture):
    with pytest.raises(ppa.InputError, match="give each a weight"):
        ppa.Loader(pipeline, mixture)


def test_the_manuals_example_runs(tmp_path):
    (tmp_path / "pipelines").symlink_to(ROOT / "pipelines")
    write_photos(tmp_path / "photos", 7)
    write_photos(tmp_path / "drawings", 3)
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/batching.md").read_text(), re.S
    )
    exec(code, scope := {})
    assert epoch_of(scope["loader"]).shape == (10, 3, 224, 224)


def test_what_takes_one_store_says_so(text):
    with pytest.raises(ppa.InputError, match="weights are for one store"):
        ppa.Loader(text, ["web", "code"], weights=[1] * 200)
    with pytest.raises(ppa.InputError, match="reads one store"):
        ppa.Dataset(text, ["web", "code"])
