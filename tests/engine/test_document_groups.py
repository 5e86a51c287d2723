import json
import tracemalloc

import numpy as np
import pytest

import ppa
from conftest import only_batch
from corpora import documents, joined, packing, text_in, write_corpus
from ppa.engine.document_groups import list_samples


def sparse_files(folder, sizes):
    folder.mkdir()
    for number, size in enumerate(sizes):
        with (folder / f"{number:04d}.txt").open("wb") as file:
            file.truncate(size)
    return {"path": folder, "field": "text"}


def test_groups_follow_the_documents_sizes_and_outlast_a_removal(tmp_path):
    sizes = np.r_[np.full(600, 10_000), np.full(60, 100_000), 5_000_000, 10]
    pipeline = packing(sparse_files(tmp_path / "corpus", sizes), group=None)
    listing = list_samples(pipeline)
    starts, stops = listing.records.rows.T
    assert [*starts, len(sizes)] == [0, *stops]
    held = np.add.reduceat(sizes, starts)[stops < len(sizes) - 1]
    assert 2**18 <= held.min() <= held.max() < 3 * 2**18 + 100_000
    (tmp_path / "corpus" / "0003.txt").unlink()
    before, after = (set(it.catalog.keys.to_pylist()) for it in (listing, list_samples(pipeline)))
    assert len(before) > 15
    assert 0 < len(before - after) <= 3


@pytest.mark.parametrize("form", ["files", "jsonl"])
def test_a_build_makes_only_the_groups_that_have_changed(tmp_path, form):
    tokens = documents()
    pipeline = packing(write_corpus(tmp_path / "corpus", tokens, form))
    assert ppa.build(pipeline, "store", split="pack_tokens").outcome.built == 5
    assert ppa.build(pipeline, "store", split="pack_tokens").outcome.built == 0
    tokens[10] = [7, 7, 7]
    tokens.append([8])
    if form == "jsonl":
        write_corpus(tmp_path / "corpus", tokens, form)
    else:
        (tmp_path / "corpus" / "0010.txt").write_text("w7 w7 w7")
        (tmp_path / "corpus" / "0040.txt").write_text("w8")
    with pytest.raises(ppa.StoreError, match="documents have been added, removed or changed"):
        ppa.Loader(pipeline, "store")
    assert not ppa.verify("store").ok
    assert ppa.build(pipeline, "store", split="pack_tokens").outcome.built == 2
    assert text_in([only_batch(pipeline, "store")]) == joined(tokens)


def test_an_edited_document_makes_the_store_stale(tmp_path):
    pipeline = packing(write_corpus(tmp_path / "corpus", documents()))
    ppa.build(pipeline, "store", split="pack_tokens")
    (tmp_path / "corpus" / "0013.txt").write_text("w1")
    with pytest.raises(ppa.StoreError, match=r"0009\.txt and 8 more now comes out otherwise"):
        ppa.Loader(pipeline, "store")


def test_an_update_counts_the_documents_that_it_would_drop(tmp_path):
    pipeline = packing(write_corpus(tmp_path / "corpus", tokens := documents()))
    ppa.build(pipeline, "store", split="pack_tokens")
    (tmp_path / "corpus" / "0001.txt").unlink()  # every group is cut anew
    ppa.build(pipeline, "store", split="pack_tokens")
    assert text_in([only_batch(pipeline, "store")]) == joined([tokens[0], *tokens[2:]])
    for number in range(2, 8):
        (tmp_path / "corpus" / f"{number:04d}.txt").unlink()
    with pytest.raises(ppa.StoreError, match="would drop 6 of its 39 samples"):
        ppa.build(pipeline, "store", split="pack_tokens")


def test_a_damaged_store_is_repaired(tmp_path):
    pipeline = packing(write_corpus(tmp_path / "corpus", tokens := documents()))
    store = ppa.build(pipeline, "store", split="pack_tokens", shard_size="6kB")
    (store.path / store.manifest.shards[0].name).write_bytes(b"damaged")
    assert 0 < ppa.verify("store", repair=True).rebuilt < 5
    assert text_in([only_batch(pipeline, "store")]) == joined(tokens)


@pytest.fixture
def with_bad_documents(tmp_path):
    pipeline = packing(write_corpus(tmp_path / "corpus", tokens := documents()))
    for name in ("0003.txt", "0005.txt"):
        (tmp_path / "corpus" / name).write_bytes(b"\xff\xff")
    return pipeline, joined(it for n, it in enumerate(tokens) if n not in (3, 5))


def test_a_loader_names_a_bad_document_and_skips_only_that(tmp_path, with_bad_documents):
    pipeline, rest = with_bad_documents
    with pytest.raises(ppa.SampleError, match=r"corpus/0003\.txt: decode_text failed"):
        only_batch(pipeline)
    for executor in ("threads", "processes"):
        loader = ppa.Loader(pipeline, shuffle=False, on_error="skip", executor=executor)
        assert text_in(loader) == rest
        assert list(loader.rejects) == [str(tmp_path / "corpus" / f"000{n}.txt") for n in (3, 5)]
    check = ppa.check(pipeline)
    assert (check.source_samples, len(check.failures)) == (40, 2)


def test_every_build_accounts_for_the_bad_documents(tmp_path, with_bad_documents):
    pipeline, rest = with_bad_documents
    for added in (None, "w1"):  # the second build keeps the other groups
        if added:
            (tmp_path / "corpus" / "0040.txt").write_text(added)
        with pytest.raises(ppa.SampleError, match=r"0003\.txt"):
            ppa.build(pipeline, "store", split="pack_tokens")
        store = ppa.build(pipeline, "store", split="pack_tokens", on_error="skip")
        assert [it.key for it in store.manifest.rejects] == ["0003.txt", "0005.txt"]
        assert text_in([only_batch(pipeline, store)]) == rest + joined([[1]] if added else [])
    assert ppa.verify(store, pipeline=pipeline).ok


def test_json_lines_as_people_save_them_give_the_same_windows(tmp_path):
    pipeline = packing(source := write_corpus(tmp_path / "corpus", tokens := documents(), "jsonl"))
    clean = source["path"].read_text()
    pretty = "".join(json.dumps(json.loads(it), indent=1) for it in clean.splitlines())
    for data in (
        ("\ufeff" + clean.replace("\n", "\r\n\r\n")).encode(),
        clean.rstrip().encode(),
        clean.encode("utf-16"),
        clean.replace('"text"', '"Text"').encode(),
        pretty.encode(),
    ):
        source["path"].write_bytes(data)
        assert text_in([only_batch(pipeline)]) == joined(tokens)
    source["path"].write_text(clean + '{"text": "cut sho')
    with pytest.raises(ppa.InputError, match=r"corpus\.jsonl:41: this is no JSON object"):
        only_batch(pipeline)
    source["path"].write_text(clean + '{"title": "no text"}')
    with pytest.raises(ppa.SampleError, match=r"corpus\.jsonl#41: decode_text failed"):
        only_batch(pipeline)


def test_listing_json_lines_does_not_hold_their_text(tmp_path):
    pipeline = packing(source := write_corpus(tmp_path / "corpus", [[1] * 20_000] * 100, "jsonl"))
    list_samples(pipeline)
    tracemalloc.start()
    list_samples(pipeline).digest()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source["path"].stat().st_size / 5


def test_a_python_source_is_packed(tmp_path):
    pipeline = packing(ppa.PythonSource(call=lambda: ["w1 w2", "w3"] * 9, field="text"))
    store = ppa.build(pipeline, "store", split="pack_tokens")
    assert text_in([only_batch(pipeline, store)]) == joined([[1, 2], [3]] * 9)


@pytest.mark.slow
def test_the_profile_recommends_stored_windows_whatever_the_disk(with_bad_documents):
    pipeline, rest = with_bad_documents
    run = ppa.profile(pipeline, budget="6s")
    assert (run.about.source_samples, run.about.bad_samples) == (40, 2)
    assert ppa.recommend(run).best.split == "pack_tokens"
    slow_disk = ppa.recommend(run, disk="1MB/s", dataset_size=10**9)
    assert slow_disk.best.split in ("none", "pack_tokens")
    assert text_in([only_batch(pipeline, ppa.build(pipeline, "store", on_error="skip"))]) == rest


@pytest.mark.slow
@pytest.mark.parametrize("form", ["files", "parquet"])
def test_a_corpus_on_s3_is_profiled_and_packed_into_a_store_there(s3, tmp_path, form):
    source = write_corpus(tmp_path / "corpus", tokens := documents(), form)
    pipeline = packing(source, group=None).with_data(s3.upload("corpus", "corpus"))
    assert ppa.recommend(ppa.profile(pipeline, budget="4s")).best.split == "pack_tokens"
    store = ppa.build(pipeline, f"{s3.url}/store", split="pack_tokens")
    assert text_in([only_batch(pipeline, store)]) == joined(tokens)
    assert sorted(text_in(ppa.Loader(pipeline, store, shuffle="block"))) == sorted(joined(tokens))
