import gc
import itertools
import json
import threading
from unittest import mock

import numpy as np
import psutil
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ppa
from conftest import SPLITS, epoch_of, only_batch, pipeline_on, same, write_photos
from ppa.engine import compile, engine
from ppa.engine.engine import Engine
from ppa.engine.sampler import EpochSampler
from ppa.pipeline.strategy import CODECS

MIXES = ["packed=0.4,resize=0.6", "none=0.3,decode_image=0.3,normalize=0.4"]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("split", SPLITS + MIXES)
def test_every_strategy_gives_the_same_bits_in_the_same_order(pipeline, split, codec):
    expected = next(iter(ppa.Loader(pipeline, seed=5, workers=1)))
    store = ppa.build(pipeline, "store", split=split, codec=codec, shard_size="40kB")
    for workers, batch_size, cache in [(1, 24, None), (2, 5, None), (5, 1, "memory")]:
        options = {"seed": 5, "workers": workers, "batch_size": batch_size, "cache": cache}
        for field, wanted in expected.items():
            assert np.array_equal(epoch_of(ppa.Loader(pipeline, store, **options), field), wanted)


def test_real_photographs_give_the_same_bits_from_source_and_store(real_photos):
    stages = ["decode_image", {"random_resized_crop": {"size": 64}}, "random_flip", "normalize"]
    pipeline = pipeline_on(real_photos / "*/*1*.jpg", stages)
    store = ppa.build(pipeline, "store", split="decode_image")
    assert np.array_equal(epoch_of(ppa.Loader(pipeline, store)), epoch_of(ppa.Loader(pipeline)))


@st.composite
def tails(draw):
    """A resize and a pointwise stage, then crops, flips and normalising in any order."""
    sizes = sorted(draw(st.lists(st.integers(1, 48), min_size=1, max_size=3)), reverse=True)
    stages = [
        {draw(st.sampled_from(["random_crop", "center_crop"])): {"size": [size, (size + 1) // 2]}}
        for size in sizes
    ]
    others = [
        {"random_flip": {}},
        {"random_flip": {"direction": "vertical"}},
        {"normalize": {"mean": 0.4, "std": 0.3}},
    ]
    for other in others:
        if draw(st.booleans()):
            stages.insert(draw(st.integers(0, len(stages))), other)
    stages += draw(st.sampled_from([[], [{"center_crop": {"size": 32}}]]))
    pointwise = [[], ["grayscale"], [{"color_jitter": {"brightness": 0.5, "hue": 0.2}}]]
    pointwise += [[{"color_jitter": {"contrast": 0.5}}], [{"grayscale": {"channels": 3}}]]
    size = st.integers(48, 120)
    resizes = [[], [{"resize": {"size": draw(size)}}], [{"resize": {"size": [50, draw(size)]}}]]
    resizes += [[{"random_resized_crop": {"size": [draw(size), draw(size)]}}]]
    middle = [draw(st.sampled_from(pointwise + [[]] * 4)), draw(st.sampled_from(resizes))]
    head = ["decode_image", *itertools.chain(*draw(st.permutations(middle)))]
    return head + [{**stage, "name": f"s{n}"} for n, stage in enumerate(stages)]


@pytest.fixture(scope="module")
def decoded(pipeline, tmp_path_factory):
    return ppa.build(pipeline, tmp_path_factory.mktemp("decoded"), split="decode_image")


@settings(max_examples=150)
@given(tails())
def test_fused_and_unfused_give_identical_bits(photos, decoded, stages):
    fused = epoch_of(ppa.Loader(pipeline_on(photos, stages)))
    assert np.array_equal(epoch_of(ppa.Loader(pipeline_on(photos, stages), decoded)), fused)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compile, "fusion_obstacle", lambda step: "this test forbids it")
        patch.setattr(compile, "reorder_stages", lambda pipeline, *_: (pipeline, []))
        assert np.array_equal(epoch_of(ppa.Loader(pipeline_on(photos, stages))), fused)


def test_images_that_are_written_early_to_save_memory_are_the_same(photos, monkeypatch):
    stages = ["decode_image", ppa.Python(np.flipud, returns="rgb"), {"random_crop": {"size": 9}}]
    pipeline = pipeline_on(photos, [*stages, "normalize"])
    expected = epoch_of(ppa.Loader(pipeline))
    monkeypatch.setattr(engine, "HELD_BYTES", 20_000)
    assert np.array_equal(epoch_of(ppa.Loader(pipeline)), expected)


def test_each_pass_is_a_new_epoch_and_any_can_be_had_again(pipeline, store):
    loader = ppa.Loader(pipeline, store, shuffle=False)
    first, second = epoch_of(loader), epoch_of(loader)
    assert (first != second).any(axis=(1, 2, 3)).mean() > 0.9
    loader.set_epoch(0)
    assert np.array_equal(epoch_of(loader), first)
    assert not np.array_equal(epoch_of(ppa.Loader(pipeline, store, shuffle=False, seed=1)), first)


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_shuffling_changes_the_order_and_not_the_samples(pipeline, store, shuffle):
    plain = epoch_of(ppa.Loader(pipeline, store, shuffle=False))
    loader = ppa.Loader(pipeline, store, shuffle=shuffle, with_index=True)
    first, second = next(iter(loader)), next(iter(loader))
    assert sorted(first["index"].tolist()) == list(range(24))
    assert first["index"].tolist() != second["index"].tolist()
    assert np.array_equal(first["image"], plain[first["index"]])


def test_new_files_leave_the_other_samples_augmentation_alone(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 6))
    before = epoch_of(ppa.Loader(pipeline, shuffle=False))
    write_photos(tmp_path / "photos", 2, ["ant"])
    assert np.array_equal(epoch_of(ppa.Loader(pipeline, shuffle=False))[2:], before)


@pytest.mark.parametrize(
    "hold", [lambda t: t, lambda t: t[0, 1:], lambda t: t.numpy().T, lambda t: t.view(-1).detach()]
)
def test_a_batch_that_is_kept_is_never_overwritten(pipeline, store, hold):
    loader, kept = ppa.Loader(pipeline, store, batch_size=2), []
    for _ in range(4):
        for step, batch in enumerate(loader):
            if step % 3 == 0:
                kept.append((view := hold(batch["image"]), np.asarray(view).copy()))
    assert all(np.array_equal(view, copy) for view, copy in kept)


def test_buffers_that_are_let_go_are_used_again(pipeline, store):
    loader = ppa.Loader(pipeline, store, batch_size=8, workers=1)
    assert len({batch["image"].data_ptr() for _ in range(20) for batch in loader}) < 8


def test_a_batch_is_a_dict_of_tensors(pipeline, store):
    loader = ppa.Loader(pipeline, store, batch_size=10)
    batches = list(loader)
    assert (len(loader), loader.classes) == (3, ["cat", "dog", "émeu"])
    assert [batch["image"].shape for batch in batches] == [(n, 3, 32, 32) for n in (10, 10, 4)]
    dtypes = {name: tensor.dtype for name, tensor in batches[0].items()}
    assert dtypes == {"image": torch.float32, "label": torch.int64}
    assert len(list(ppa.Loader(pipeline, store, batch_size=10, drop_last=True))) == 2


def test_a_ragged_field_is_padded_and_has_lengths(photos, store):
    pipeline = pipeline_on(photos, ["decode_image", {"resize": {"size": 40}}])
    batch = next(iter(ppa.Loader(pipeline, store, shuffle=False)))
    for position, (height, width) in enumerate(batch["image_length"].tolist()):
        image, wanted = batch["image"][position].numpy(), store[position]["image"]
        assert np.array_equal(image[:height, :width], wanted)
        assert image.sum() == wanted.sum()


@settings(max_examples=200)
@given(st.integers(1, 60), st.integers(1, 7), st.booleans(), st.booleans(), st.booleans())
def test_ranks_share_out_the_samples(samples, world_size, even, drop_last, in_blocks):
    blocks = np.arange(samples) // 4 if in_blocks else None
    orders = [
        EpochSampler(
            np.arange(samples, dtype=np.uint64), 0, True, blocks, rank, world_size, even, drop_last
        )
        for rank in range(world_size)
    ]
    shares = [order.rows(0).tolist() for order in orders]
    given_out = sorted(position for share in shares for position in share)
    if not even:
        assert given_out == list(range(samples))
    elif drop_last:
        assert len(set(given_out)) == len(given_out) > samples - world_size
    else:
        assert set(given_out) == set(range(samples))
    assert not even or len(set(map(len, shares))) == 1
    counts = [len(list(order.tasks(0, 3, whole=drop_last))) for order in orders]
    assert counts == [order.batches(3) for order in orders]


@pytest.mark.parametrize("taken", [0, 2, 5])
def test_a_state_resumes_at_the_batch_consumed(pipeline, store, taken):
    whole = ppa.Loader(pipeline, store, batch_size=5)
    expected = [batch["image"] for _ in range(2) for batch in whole]
    stopped = ppa.Loader(pipeline, store, batch_size=5)
    batches = iter(stopped)
    got = [next(batches)["image"] for _ in range(taken)]
    resumed = ppa.Loader(pipeline, store, batch_size=5, workers=3)
    resumed.load_state_dict(stopped.state_dict())
    got += [batch["image"] for _ in range(2) for batch in resumed]
    assert torch.equal(torch.cat(got), torch.cat(expected))


def test_a_state_holds_on_a_second_resume_and_replays_nothing(pipeline, store):
    expected, state, got = list(ppa.Loader(pipeline, store, batch_size=4)), None, []
    for workers in (1, 3, 2):
        loader = ppa.Loader(pipeline, store, batch_size=4, workers=workers)
        loader.load_state_dict(state or loader.state_dict())
        loader.set_epoch(0)
        assert state in (None, loader.state_dict())
        with mock.patch.object(
            Engine, "request", autospec=True, side_effect=Engine.request
        ) as asked:
            got += itertools.islice(loader, 2)
        assert min(call.args[1].task.offset for call in asked.call_args_list) == 4 * (len(got) - 2)
        state = json.loads(json.dumps(loader.state_dict()))
    assert same(got, expected)
    with pytest.raises(ppa.InputError, match="saved with seed=0"):
        ppa.Loader(pipeline, store, batch_size=4, seed=1).load_state_dict(state)


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_a_source_sorted_by_class_gives_mixed_batches(tmp_path, shuffle):
    for number in range(2000):
        (folder := tmp_path / "sorted" / str(number // 200)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.bin").write_bytes(b"x")
    pipeline = pipeline_on(tmp_path / "sorted", [])
    store = ppa.build(pipeline, "store", split="packed", shard_size="1kB")
    assert store.blocks[0].max() > 50
    batches = [
        batch["label"] for batch in ppa.Loader(pipeline, store, batch_size=50, shuffle=shuffle)
    ]
    counts = np.array([np.bincount(labels, minlength=10) for labels in batches])
    assert scipy.stats.chi2_contingency(counts).pvalue > 0.001


def test_a_subset_needs_no_rebuild(pipeline, store):
    whole, indices = only_batch(pipeline), [7, 2, 2, 20]
    part = only_batch(pipeline, store, indices=indices, with_index=True)
    assert part["index"].tolist() == indices
    as_in_whole = list(map(same, part["image"], whole["image"][indices]))
    assert as_in_whole == [True, True, False, True]  # a repeat has draws of its own
    loaders = [ppa.Loader(pipeline, s, indices=range(9), with_index=True) for s in (None, store)]
    assert same(*map(list, loaders))


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_weights_decide_how_often_a_sample_comes(pipeline, store, shuffle):
    weights = [3, 1] + [0] * 22
    loader = ppa.Loader(pipeline, store, weights=weights, shuffle=shuffle, with_index=True)
    counts = np.bincount(np.concatenate([epoch_of(loader, "index") for _ in range(40)]))
    assert scipy.stats.chisquare(counts, [720, 240]).pvalue > 0.001


def test_workers_default_to_this_ranks_share_of_the_cpus(pipeline, monkeypatch):
    monkeypatch.setattr(ppa.machine, "cpus_for_rank", lambda ranks: 16 // ranks)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert ppa.Loader(pipeline).workers == 4


def test_open_shards_are_bounded(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "many", 200))
    store = ppa.build(pipeline, "store", split="packed", shard_size="1B")
    before, loader = psutil.Process().num_fds(), ppa.Loader(pipeline, store)
    assert len(epoch_of(loader)) == len(store.manifest.shards) == 200
    assert psutil.Process().num_fds() - before <= 130


def test_leaving_a_loop_early_leaves_no_thread(pipeline, store):
    gc.collect()
    before = threading.active_count()
    for _ in ppa.Loader(pipeline, store, batch_size=1):
        break
    assert threading.active_count() == before


def test_a_sample_that_fails_online_is_named_with_its_stage(photos):
    pipeline = pipeline_on(photos, ["decode_image", {"random_crop": {"size": 60}}, "normalize"])
    with pytest.raises(ppa.SampleError, match=r"cat/000.jpg: random_crop failed: .* 48×48"):
        epoch_of(ppa.Loader(pipeline, shuffle=False, workers=1))


@pytest.mark.parametrize(
    "option",
    [
        {"batch_size": 0},
        {"workers": -1},
        {"seed": 1.5},
        {"shuffle": "yes"},
        {"cache": "disk"},
        {"rank": 1},
        {"executor": "fibres"},
        {"start_method": "clone"},
        {"on_error": "ignore"},
        {"indices": [24]},
        {"indices": []},
        {"weights": [1]},
        {"weights": [-1] * 24},
    ],
)
def test_a_bad_argument_is_named(pipeline, option):
    with pytest.raises(ppa.InputError, match=next(iter(option))):
        ppa.Loader(pipeline, **option)


def test_a_strategys_word_for_a_full_shuffle_is_taken_too(pipeline, store):
    full, true = (ppa.Loader(pipeline, store, shuffle=it) for it in ("full", True))
    assert full.state_dict() == true.state_dict()
    assert np.array_equal(epoch_of(full), epoch_of(true))
