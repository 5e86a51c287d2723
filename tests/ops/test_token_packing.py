from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppa
from conftest import only_batch, real, same
from corpora import END, WORDS, documents, joined, packing, text_in, write_corpus, write_tokenizer

DOCUMENTS = st.lists(st.lists(st.integers(1, 99), max_size=30), max_size=20)


def windows_of(tokens, **options):
    stage = ppa.PackTokens(**{"end_of_text": END, "segments": True} | options)
    return list(stage.pack([stage.convert(it) for it in tokens], "text", ()))


def segments_of(window):
    numbers = window["text_segment_ids"]
    return [window["text"][numbers == n].tolist() for n in range(1, numbers.max() + 1)]


@given(DOCUMENTS, st.integers(1, 12), st.sampled_from(["join", "best_fit"]))
def test_segments_positions_and_length_describe_a_window(tokens, length, method):
    for window in windows_of(tokens, length=length, method=method, pad=777):
        segments = segments_of(window)
        padding = length - window["text_length"]
        assert window["text"].tolist() == [t for it in segments for t in it] + [777] * padding
        positions = [n for it in segments for n in range(len(it))]
        assert window["text_positions"].tolist() == positions + [0] * padding
        assert segments
        assert all(END not in it[:-1] for it in segments)


@given(DOCUMENTS, st.integers(1, 12))
def test_joining_keeps_every_token_in_order_and_pads_only_the_last_window(tokens, length):
    windows = windows_of(tokens, length=length)
    found = [t for it in windows for t in it["text"][: it["text_length"]]]
    assert found == joined(filter(None, tokens))
    assert all(it["text_length"] == length for it in windows[:-1])


@given(DOCUMENTS, st.integers(1, 12))
def test_best_fit_cuts_only_what_is_longer_than_a_window(tokens, length):
    windows = windows_of(tokens, length=length, method="best_fit")
    ended = [(*it, END) for it in tokens if it]
    pieces = Counter(it[at : at + length] for it in ended for at in range(0, len(it), length))
    assert Counter(tuple(it) for window in windows for it in segments_of(window)) == pieces
    assert sum(2 * it["text_length"] <= length for it in windows) <= 1


def test_best_fit_takes_the_tightest_window():
    windows = windows_of(
        [[1] * n for n in (1, 5, 4, 8)], length=10, method="best_fit", end_of_text=None
    )
    assert [list(map(len, segments_of(it))) for it in windows] == [[8], [5, 4, 1]]


@pytest.mark.parametrize(
    ("option", "expected"),
    [(0, [5, 0, 6, 0]), (None, [5, 6, 0]), (7, [5, 7, 6, 0, 7])],
)
def test_a_document_that_ends_with_the_end_token_gets_no_second(option, expected):
    (window,) = windows_of([[5], [6, 0]], end_of_text=option)
    assert window["text"][: window["text_length"]].tolist() == expected


def test_the_end_token_comes_from_the_tokenizer_or_is_asked_for(tmp_path):
    source = write_corpus(tmp_path / "corpus", [[1, 2]])
    assert text_in([only_batch(packing(source, end_of_text="w9"))]) == [1, 2, 9]
    with pytest.raises(ppa.InputError, match='has no token "<end>"'):
        only_batch(packing(source, end_of_text="<end>"))
    tokenize = ppa.Tokenize(tokenizer=write_tokenizer("odd.json", end="STOP"))
    with pytest.raises(ppa.InputError, match="no usual end-of-text token"):
        only_batch(ppa.Pipeline(source=source, stages=["decode_text", tokenize, "pack_tokens"]))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["decode_text", "pack_tokens"], "Put tokenize before it"),
        ([{"maybe": {"stages": ["pack_tokens"]}}], "can't stand inside"),
        ([{"python": {"call": len}}, "pack_tokens", {"pack_tokens": {"name": "b"}}], "already"),
    ],
)
def test_a_misplaced_stage_is_refused(stages, message):
    with pytest.raises(ppa.SpecError, match=message):
        ppa.Pipeline(source={"path": ".", "field": "text"}, stages=stages)


@pytest.mark.parametrize("form", ["files", "jsonl", "jsonl.gz", "parquet"])
def test_each_form_of_corpus_gives_all_its_tokens(tmp_path, form):
    pipeline = packing(write_corpus(tmp_path / "corpus", tokens := documents(), form), group=None)
    store = ppa.build(pipeline, "store", split="pack_tokens")
    assert text_in([batch := only_batch(pipeline, store)]) == joined(tokens)
    assert same(batch, only_batch(pipeline))
    assert ppa.verify(store, pipeline=pipeline).ok


@pytest.mark.parametrize("method", ["join", "best_fit"])
def test_the_windows_are_the_same_at_every_split_and_with_any_workers(tmp_path, method):
    pipeline = packing(write_corpus(tmp_path / "corpus", tokens := documents()), method=method)
    expected = only_batch(pipeline, workers=0)
    assert sorted(text_in([expected])) == sorted(joined(tokens))
    assert {it.dtype for it in expected.values()} == {torch.int64}
    assert same(only_batch(pipeline, workers=2, executor="processes"), expected)
    splits = ["none", "packed", "decode_text", "tokenize", "pack_tokens"]
    for n, split in enumerate([*splits, "none=0.4,tokenize=0.2,pack_tokens=0.4"]):
        store = ppa.build(pipeline, f"store{n}", split=split, codec=["none", "lz4"][n % 2])
        assert same(only_batch(pipeline, store, workers=1 + n % 3), expected), split


def test_token_numbers_in_a_table_are_packed_and_keep_their_size(tmp_path):
    pq.write_table(pa.table({"ids": [[1, 70_000], [], [65_535], [3, 4, 5]]}), "ids.parquet")
    source = ppa.Table(path="ids.parquet", field="ids")
    pipeline = ppa.Pipeline(source=source, stages=[ppa.PackTokens(length=3, end_of_text=2)])
    store = ppa.build(pipeline, "store", split="pack_tokens")
    windows = [[1, 70_000, 2], [65_535, 2, 3], [4, 5, 2]]
    assert only_batch(pipeline, store)["ids"].tolist() == windows
    assert store.rows["ids.length"].to_pylist() == [12, 6, 6]


def is_long(tokens):
    return len(tokens) > 20


def halves(tokens):
    return tokens[::2], tokens[1::2]


def drop_some(tokens, rng):
    return tokens[rng.random(len(tokens)) < 0.5]


def test_earlier_stages_run_on_each_document_and_later_ones_on_each_window(tmp_path):
    before = [ppa.Python(call=is_long, kind="filter"), ppa.Python(call=halves, kind="expand")]
    after = [ppa.Embed(width=2, random_table=True, vocabulary=WORDS + 1)]
    source = write_corpus(tmp_path / "corpus", tokens := documents())
    pipeline, expected = (
        packing(source, before),
        [h for it in tokens if is_long(it) for h in halves(it)],
    )
    for store in (None, ppa.build(pipeline, "store", split="is_long")):
        assert text_in([only_batch(pipeline, store)]) == joined(expected)
    assert only_batch(packing(source, after=after))["text"].shape[1:] == (16, 2)


def test_a_random_stage_draws_for_each_document_alike_at_every_split(tmp_path):
    source = write_corpus(tmp_path / "corpus", [list(range(1, 40))] * 4)
    pipeline = packing(source, [ppa.Python(call=drop_some)], length=50, method="best_fit", group=1)
    batch = only_batch(pipeline)
    assert len(np.unique(batch["text"], axis=0)) == 4
    assert same(only_batch(pipeline, ppa.build(pipeline, "store", split="tokenize")), batch)
    with pytest.raises(ppa.InputError, match="would freeze drop_some"):
        ppa.build(pipeline, "frozen", split="pack_tokens")


@pytest.mark.parametrize("split", [None, "tokenize", "pack_tokens"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_resuming_is_exact_after_any_batch(tmp_path, split, drop_last):
    pipeline = packing(write_corpus(tmp_path / "corpus", documents(20)), group=4)
    store = split and ppa.build(pipeline, "store", split=split)
    loader, resumed = (ppa.Loader(pipeline, store, batch_size=7, drop_last=drop_last) for _ in "ab")
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    assert len(batches) > 5
    for done, state in enumerate(states[:-1], start=1):
        resumed.load_state_dict(state)
        assert same(list(resumed), batches[done:])


def test_a_place_among_windows_of_another_length_is_refused(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", documents(20))
    loader, other = (ppa.Loader(packing(corpus, length=n), batch_size=2) for n in (16, 20))
    next(iter(loader))
    with pytest.raises(ppa.InputError, match="samples would be lost"):
        other.load_state_dict(loader.state_dict())


def test_ranks_get_equal_steps_and_all_windows_between_them(tmp_path):
    pipeline = packing(write_corpus(tmp_path / "corpus", documents()))
    store = ppa.build(pipeline, "store", split="pack_tokens")
    ranks = [ppa.Loader(pipeline, store, batch_size=8, rank=n, world_size=3) for n in range(3)]
    passes = list(map(list, ranks))
    assert len({*map(len, ranks), *map(len, passes)}) == 1
    seen = {tuple(row) for own in passes for batch in own for row in batch["text"].tolist()}
    assert seen == set(map(tuple, only_batch(pipeline)["text"].tolist()))
    with pytest.raises(ppa.InputError, match='split="pack_tokens"'):
        ppa.Loader(pipeline, rank=0, world_size=3)


def test_tokens_are_stored_in_two_bytes_and_load_as_int64(tmp_path):
    packed = packing(write_corpus(tmp_path / "corpus", tokens := documents()), segments=True)
    store = ppa.build(packed, "windows", split="pack_tokens")
    assert set(store.rows["text.length"].to_pylist()) == {2 * 16}
    item = ppa.Dataset(packed, store)[0]
    assert {torch.as_tensor(it).dtype for it in item.values()} == {torch.int64}

    plain = ppa.Pipeline(source=packed.source, stages=packed.stages[:2])
    store = ppa.build(plain, "documents", split="tokenize")
    assert sum(store.rows["text.length"].to_pylist()) == 2 * sum(map(len, tokens))
    assert store[0]["text"].dtype == np.int32  # as a later stage gets it from the tokenizer
    assert only_batch(plain, store)["text"].dtype == torch.int64
    with pytest.raises(ppa.StoreError, match="groups of"):
        ppa.Loader(packed, store)


def test_stores_of_windows_are_mixed_by_weight(tmp_path):
    for token in (1, 2):
        pipeline = packing(write_corpus(tmp_path / f"corpus{token}", [[token] * 15] * 40))
        ppa.build(pipeline, f"store{token}", split="pack_tokens")
    loader = ppa.Loader(pipeline, {"store1": 3, "store2": 1}, batch_size=12, drop_last=True)
    firsts = torch.cat([batch["text"][:, 0] for batch in loader])
    assert len(firsts) == 12 * len(loader) == 72
    assert abs((firsts == 1).sum() - 54) <= 1


def test_a_store_of_documents_takes_no_weight_since_it_has_no_count_of_windows(tmp_path):
    pipeline = packing(write_corpus(tmp_path / "corpus", tokens := documents()))
    stores = [ppa.build(pipeline, it, split=it).path for it in ("pack_tokens", "tokenize")]
    with pytest.raises(ppa.Error, match=r'weight for \S+tokenize needs .* split="pack_tokens"'):
        ppa.Loader(pipeline, dict.fromkeys(stores, 0.5))
    assert sorted(text_in(ppa.Loader(pipeline, stores))) == sorted(2 * joined(tokens))


def test_real_chapters_come_back_from_their_windows():
    from tokenizers import ByteLevelBPETokenizer

    source = ppa.Files(path=real("html"), field="text")
    texts = only_batch(ppa.Pipeline(source=source, stages=["html_text"]))["text"]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:5], 1000, special_tokens=["</s>"], show_progress=False)
    tokenizer.save("bpe.json")
    stages = ["html_text", ppa.Tokenize(tokenizer="bpe.json"), "pack_tokens"]
    tokens = text_in([only_batch(ppa.Pipeline(source=source, stages=stages))])
    assert tokenizer.decode(tokens, skip_special_tokens=False).split("</s>") == [*texts, ""]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["join", "best_fit"])
def test_a_tiny_gpt2_learns_from_the_loader(tmp_path, method):
    from transformers import GPT2Config, GPT2LMHeadModel

    counting = [list(range(1, len(it) + 1)) for it in documents(200, longest=30)]
    pipeline = packing(write_corpus(tmp_path / "corpus", counting), length=32, method=method)
    loader = ppa.Loader(pipeline, ppa.build(pipeline, "store", split="pack_tokens"), batch_size=8)
    torch.manual_seed(0)
    sizes = {"n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=END + 1, bos_token_id=END, eos_token_id=END, **sizes)
    )
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for batch in (batch for _ in range(3) for batch in loader):
        is_padding = torch.arange(32) >= batch["text_length"][:, None]
        labels = batch["text"].masked_fill(is_padding, -100)
        loss = model(batch["text"], position_ids=batch.get("text_positions"), labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
