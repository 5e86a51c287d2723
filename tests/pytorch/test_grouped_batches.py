"""Batches of similar length or aspect ratio, from the source and from stores."""

import bisect
import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

import ppa
from conftest import ROOT, encoded, pipeline_on, pixels, real, same
from ppa.engine import sample_sizes
from ppa.engine.sample_index import SampleIndex
from ppa.store import store as stores
from sequences import SPEECH, members, padding_share, speech_on, write_clips

CAP = 150


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"))


@pytest.fixture(scope="module")
def speech(clips):
    return speech_on(clips, max_total=CAP)


@pytest.fixture
def unmeasured(monkeypatch):
    """Call it, and a sample that is then read to be measured fails the test."""
    return lambda: monkeypatch.delattr(sample_sizes.SampleSizes, "_measurer")


def load(pipeline, store=None, **options):
    return ppa.Loader(pipeline, store, with_index=True, **options)


def ungrouped(pipeline):
    return replace(pipeline, batch_stages=())


def largest(batches, field="audio"):
    return max(batch[field].shape[0] * batch[field].shape[1] for batch in batches)


def ragged_table(tmp_path, *stages):
    rows = [json.dumps({"x": list(range(n % 23 + 3))}) for n in range(60)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    return ppa.Pipeline(source=ppa.Table(path=tmp_path / "rows.jsonl", field="x"), stages=stages)


def test_epochs_keep_the_cap_and_their_length_and_differ(speech):
    loader = load(speech)
    epochs = [list(loader) for _ in range(3)]
    for batches in epochs:
        assert len(batches) == len(loader)
        assert sorted(itertools.chain(*members(batches))) == list(range(36))
        assert CAP * 0.8 < largest(batches) <= CAP
        assert padding_share(batches) < 0.1
    assert len({frozenset(map(frozenset, members(it))) for it in epochs}) == 3
    assert loader.batch_size is None
    assert max(map(len, members(load(speech, batch_size=2)))) == 2


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}, {"batch_size": 8}])
def test_real_speech_has_under_a_tenth_of_padding(options):
    pipeline = ppa.load(ROOT / "pipelines/speech.yaml", real("speech"))
    store = ppa.build(pipeline, "store", split="log_mel")
    assert padding_share(list(load(ungrouped(pipeline), store, batch_size=4))) > 0.3
    loader = load(pipeline, store, **options)
    epochs = [list(loader) for _ in range(4)]
    assert max(map(padding_share, epochs)) < 0.1
    assert len({frozenset(it) for epoch in epochs for it in members(epoch)}) > 2 * len(loader)


@pytest.mark.parametrize(
    "split", ["none", "packed", "decode_audio", "log_mel", "none=0.3,packed=0.3,log_mel=0.4"]
)
def test_every_split_gives_the_same_batches(speech, split, unmeasured):
    expected = list(load(speech, seed=3))
    earlier = ppa.build(ungrouped(speech), "earlier", split=split)
    assert same(list(load(speech, earlier, seed=3)), expected)
    store = ppa.build(speech, "store", split=split)
    assert ppa.build(speech, "earlier", split=split).outcome.built == 0
    unmeasured()
    for recorded in (store, "earlier"):
        assert same(list(load(speech, recorded, seed=3)), expected)
    assert ppa.verify("earlier").ok


def test_a_store_needs_no_source_and_follows_changed_online_stages(tmp_path):
    pipeline = speech_on(write_clips(tmp_path / "clips", 12), max_total=CAP)
    finer = replace(pipeline, stages=("decode_audio", {"log_mel": {"bins": 8, "hop_ms": 5}}))
    expected = [list(load(it)) for it in (pipeline, finer)]
    store = ppa.build(pipeline, "store", split="packed")
    shutil.rmtree(tmp_path / "clips")
    assert same([list(load(it, store)) for it in (pipeline, finer)], expected)


def test_stored_shapes_are_enough_for_a_store_that_recorded_nothing(speech, unmeasured):
    expected = members(load(speech))
    store = ppa.build(ungrouped(speech), "store", split="decode_audio")
    unmeasured()
    assert members(load(speech, store)) == expected


def test_a_file_that_changed_under_a_store_at_none_is_measured_again(tmp_path):
    pipeline = speech_on(write_clips(tmp_path / "clips", 12), max_total=CAP)
    store = ppa.build(pipeline, "store", split="none")
    soundfile.write(tmp_path / "clips/a/000.flac", np.zeros(20_000), 16_000)
    assert same(list(load(pipeline, store)), list(load(pipeline)))


def test_sizes_of_a_source_are_kept_until_it_changes(tmp_path, monkeypatch, unmeasured):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sample_sizes, "_MANY_SAMPLES", 5)
    pipeline = speech_on(write_clips(tmp_path / "clips", 12), max_total=CAP)
    before = members(load(pipeline))
    soundfile.write(tmp_path / "clips/a/000.flac", np.zeros(20_000), 16_000)
    after = members(load(pipeline))
    assert ([0] in before, [0] in after) == (False, True)
    for path in (tmp_path / "cache").rglob("*.npy"):
        path.write_bytes(b"torn")
    assert members(load(pipeline)) == after
    unmeasured()
    assert members(load(pipeline)) == after


@pytest.mark.parametrize("shuffle", [True, False, "block"])
def test_ranks_take_equal_steps_and_resume_from_the_first_ones_state(speech, shuffle):
    store = ppa.build(speech, "store", split="log_mel")

    def rank(number, **options):
        return load(speech, store, shuffle=shuffle, rank=number, world_size=3, **options)

    epochs = [list(rank(number)) for number in range(3)]
    assert {len(it) for it in epochs} == {len(rank(0))}
    assert sorted(itertools.chain(*members(itertools.chain(*epochs)))) == list(range(36))
    first = rank(0)
    list(itertools.islice(first, 2))
    state = json.loads(json.dumps(first.state_dict()))
    for number, executor in enumerate(["threads", "processes", None]):
        with rank(number, workers=2 - number, executor=executor) as resumed:
            resumed.load_state_dict(state)
            assert same(list(resumed), epochs[number][2:])
    other = replace(speech, batch_stages=[ppa.BatchByLength(max_total=CAP + 40)])
    with pytest.raises(ppa.InputError, match="another order"):
        load(other, store, shuffle=shuffle, rank=0, world_size=3).load_state_dict(state)


@pytest.mark.parametrize("options", [{"indices": range(5, 30)}, {"weights": [0, 1, 5] * 12}])
def test_indices_and_weights_choose_the_samples_at_any_split(speech, options):
    batches = list(load(speech, **options))
    allowed = options.get("indices") or np.flatnonzero(options["weights"])
    assert set(itertools.chain(*members(batches))) <= set(allowed)
    assert largest(batches) <= CAP
    assert same(list(load(speech, ppa.build(speech, "s", split="log_mel"), **options)), batches)


def test_a_sample_longer_than_the_cap_is_named_and_left_out_only_if_asked(tmp_path):
    pipeline = speech_on(write_clips(tmp_path / "clips", 12), max_total=CAP)
    soundfile.write(long := tmp_path / "clips/a/000.flac", np.zeros(32_000), 16_000)
    for attempt in (load, ppa.check):
        with pytest.raises(ppa.SampleError, match=r"000\.flac.* 199, is more than max_total"):
            attempt(pipeline)
    assert largest(load(pipeline, indices=range(1, 12))) <= CAP
    loader = load(pipeline, on_error="skip")
    assert sorted(itertools.chain(*members(loader))) == list(range(1, 12))
    assert (loader.skipped, list(loader.rejects)) == (1, [str(long)])


def test_a_substitute_for_a_bad_sample_fits_its_batch(tmp_path):
    pipeline = speech_on(write_clips(tmp_path / "clips"), max_total=CAP)
    (tmp_path / "clips/a/000.flac").write_bytes(b"no audio")
    cut = tmp_path / "clips/a/006.flac"
    cut.write_bytes(cut.read_bytes()[:-200])
    with pytest.raises(ppa.SampleError, match="decode_audio failed"):
        list(load(pipeline))
    store = ppa.build(pipeline, "store", split="packed")
    loaders = [load(pipeline, it, on_error="skip") for it in (None, store)]
    for _ in range(8):
        batches, stored = map(list, loaders)
        assert same(batches, stored)
        assert (len(batches), sum(map(len, members(batches)))) == (len(loaders[0]), 36)
        assert largest(batches) <= CAP
    assert len(loaders[0].rejects) == 2


def change_speed(frames, rng):
    return np.resize(frames, (round(len(frames) * rng.uniform(0.8, 1.2)), frames.shape[1]))


def test_a_stage_that_draws_lengths_needs_a_stretch(clips):
    for attempt in (load, ppa.check):
        with pytest.raises(ppa.InputError, match=r"change_speed changes lengths.*stretch"):
            attempt(speech_on(clips, change_speed, max_total=CAP))
    loader = load(speech_on(clips, change_speed, max_total=CAP, stretch=1.55), workers=0)
    assert max(largest(loader) for _ in range(6)) <= CAP


def test_a_batch_over_the_cap_is_never_delivered(clips, monkeypatch):
    monkeypatch.setattr("ppa.engine.grouping_check._EPOCHS", 0)
    loader = load(speech_on(clips, change_speed, max_total=CAP), workers=0)
    with pytest.raises(ppa.InputError, match="more than max_total"):
        all(largest([batch]) <= CAP for _ in range(9) for batch in loader)


def two_channels(values):
    return np.array([values, values])


def test_lists_in_a_table_and_any_axis_of_a_users_array_have_lengths(tmp_path):
    plain = ragged_table(tmp_path, {"batch_by_length": {"max_total": 60}})
    batches = list(load(plain))
    assert largest(batches, "x") <= 60
    assert padding_share(batches, "x") < 0.1
    wide = ragged_table(tmp_path, two_channels, ppa.BatchByLength(max_total=60, axis=1))
    for store in (None, ppa.build(wide, "store", split="two_channels")):
        assert members(load(wide, store)) == members(batches)
    with pytest.raises(ppa.InputError, match="give it axis: 1"):
        list(load(ragged_table(tmp_path, two_channels, ppa.BatchByLength(max_total=60))))


def test_a_row_without_numbers_is_named(tmp_path):
    pipeline = ragged_table(tmp_path, "batch_by_length")
    (tmp_path / "rows.jsonl").write_text('{"x": [1, 2]}\n{"x": ["a"]}')
    with pytest.raises(ppa.InputError, match=r"the x of rows.jsonl.* is list"):
        load(pipeline)


def test_a_store_of_halved_floats_has_the_same_batches(speech, unmeasured):
    expected = members(load(speech))
    unmeasured()
    store = ppa.build(speech, "store", split="log_mel", rewrites="float16")
    assert members(load(speech, store)) == expected


def test_tokens_are_batched_by_their_number(tmp_path):
    from ppa.sources.demo import pages

    (tmp_path / "tokenizer.json").write_bytes(pages.tokenizer())
    (tmp_path / "texts").mkdir()
    for number in range(30):
        (tmp_path / f"texts/{number}.txt").write_text("some words " * (number + 1))
    stages = ["decode_text", ppa.Tokenize(tokenizer="tokenizer.json"), ppa.BatchByLength()]
    pipeline = ppa.Pipeline(source=ppa.Files(path="texts", field="text"), stages=stages)
    batches = list(load(pipeline, batch_size=4))
    assert padding_share(batches, "text") < 0.1
    store = ppa.build(ungrouped(pipeline), "store", split="tokenize")
    assert same(list(load(pipeline, store, batch_size=4)), batches)


def is_long(frames):
    return len(frames) > 20


def test_a_filter_has_to_run_offline(clips):
    stages = [*SPEECH[:2], ppa.Python(is_long, kind="filter"), ppa.BatchByLength(max_total=CAP)]
    pipeline = ppa.Pipeline(source={"path": clips, "field": "audio"}, stages=stages)
    with pytest.raises(ppa.InputError, match=r'batch_by_length needs.*split="is_long"'):
        load(pipeline)
    with pytest.raises(ppa.InputError, match="is_long would run online"):
        ppa.build(pipeline, "store", split="packed")
    assert [it.stage for it in ppa.check(pipeline).stages if it.eligible] == ["is_long"]
    batches = list(load(pipeline, ppa.build(pipeline, "store", split="is_long")))
    assert min(batch["audio_length"].min() for batch in batches) > 20
    assert largest(batches) <= CAP


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["batch_by_length"], "needs an array, but gets encoded bytes"),
        (["decode_image", "normalize", "batch_by_length"], "Give it axis: 1"),
        (["decode_image", "batch_by_length", "batch_by_aspect_ratio"], "Keep one of them"),
        (
            ["decode_image", "random_flip", ppa.Python(is_long, kind="filter"), "batch_by_length"],
            "is_long has to run offline, which would freeze random_flip",
        ),
    ],
)
def test_a_stage_that_cannot_group_is_refused(photos, stages, message):
    with pytest.raises(ppa.SpecError, match=message):
        pipeline_on(photos, stages)


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_a_store_at_a_url_gives_the_same_batches(s3, speech, shuffle, monkeypatch, unmeasured):
    monkeypatch.setattr(stores, "BLOCK_BYTES", 16_000)
    local = ppa.build(speech, "store", split="packed")
    remote = ppa.build(speech, f"{s3.url}/store", split="packed")
    unmeasured()
    loader = load(speech, remote, shuffle=shuffle)
    s3.behave()
    assert same(list(loader), list(load(speech, local, shuffle=shuffle)))
    assert s3.behave()["bytes"] < 2 * remote.bytes_total


SIZES = [(40, 40), (30, 60), (60, 30), (45, 60), (60, 45), (40, 60), (60, 40), (20, 70), (64, 41)]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    (folder / "all").mkdir()
    for number in range(45):
        kind = ("JPEG", "PNG", "GIF", "JPEG")[number % 4]
        data = encoded(pixels(number, *SIZES[number % 9]), kind)
        (folder / "all" / f"{number:02d}.{kind.lower()}").write_bytes(data)
    return folder


@pytest.mark.parametrize("factor", [0, 1, 3])
def test_a_batch_holds_one_of_torchvisions_aspect_ratio_groups(pictures, factor):
    bins = (2 ** np.linspace(-1, 1, 2 * factor + 1)).tolist() if factor else [1.0]
    groups = [bisect.bisect_right(bins, width / height) for height, width in SIZES * 5]
    stages = ["decode_image", "random_flip", ppa.BatchByAspectRatio(group_factor=factor)]
    loader = load(pipeline_on(pictures, stages), batch_size=4)
    first, second = members(loader), members(loader)
    assert all(len({groups[index] for index in batch}) == 1 for batch in first + second)
    assert sorted(itertools.chain(*first)) == list(range(45))
    assert len(first) == len(loader) == sum(-(-groups.count(it) // 4) for it in set(groups))
    assert set(map(frozenset, first)) != set(map(frozenset, second))
    full = members(load(loader.pipeline, batch_size=4, drop_last=True))
    assert list(map(len, full)) == [4] * 11
    assert sum(len({groups[index] for index in it}) > 1 for it in full) < len(set(groups))


@pytest.mark.parametrize("split", ["packed", "decode_image", "resize"])
def test_aspect_ratio_groups_are_the_same_at_every_split(pictures, split):
    stages = ["decode_image", {"resize": {"size": 25}}, "random_flip", "normalize"]
    pipeline = pipeline_on(pictures, [*stages, "batch_by_aspect_ratio"])
    expected = list(load(pipeline, batch_size=4))
    for built in (ungrouped(pipeline), pipeline):
        store = ppa.build(built, "store", split=split)
        assert same(list(load(pipeline, store, batch_size=4)), expected)


def test_images_with_boxes_are_grouped_by_their_headers(pictures, tmp_path, monkeypatch):
    paths = sorted(pictures.rglob("*.jpeg"))
    rows = [json.dumps({"image": str(path), "boxes": [[1, 1, 9, 9]]}) for path in paths]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    stages = [
        ppa.DecodeBoxes(format="xyxy", per_box=[]),
        "decode_image",
        ppa.RandomResize(size=(24, 32)),
        ppa.BatchByAspectRatio(group_factor=0),
        "detection_targets",
    ]
    pipeline = ppa.Pipeline(source=ppa.Table(path="rows.jsonl", extras=["boxes"]), stages=stages)
    batches = list(load(pipeline, batch_size=4))
    assert all(len({it.shape[1] >= it.shape[0] for it in batch["image"]}) == 1 for batch in batches)
    assert sum(len(batch["targets"]) for batch in batches) == len(paths)
    monkeypatch.delattr(ppa.DecodeImage, "apply")
    index = SampleIndex.from_source(pipeline)
    sizes = sample_sizes.SampleSizes(pipeline, pipeline.batch_stages[0]).measure(index, 1)
    assert sizes.tolist() == [w / h for h, w in (SIZES[int(path.stem) % 9] for path in paths)]


@pytest.mark.slow
def test_the_demo_is_profiled_in_capped_batches_and_built_as_advised():
    run = ppa.demo("speech", budget="12s", quiet=True)
    pipeline = ppa.load("ppa-demo/generated-speech.yaml")
    assert {"none", "log_mel"} <= {trial.split for trial in run.trials}
    assert ppa.recommend(run).best.split == "log_mel"
    store = ppa.build(pipeline, "store")
    assert store.outcome.samples_per_s > 0
    assert largest(ppa.Loader(pipeline, store)) <= 20_000


@pytest.mark.slow
def test_a_profile_advises_only_splits_that_can_be_grouped(clips):
    stages = [*SPEECH[:2], ppa.Python(is_long, kind="filter"), ppa.BatchByLength(max_total=CAP)]
    pipeline = ppa.Pipeline(source={"path": clips, "field": "audio"}, stages=stages)
    run = ppa.profile(pipeline, budget="4s", quiet=True)
    assert ppa.recommend(run).best.split == "is_long"
    assert {trial.split for trial in run.trials} == {"is_long"}


@pytest.mark.slow
def test_a_ctc_model_learns_to_transcribe_tones(tmp_path):
    random, time = np.random.default_rng(0), np.arange(1600) / 16_000
    rows = []
    for number in range(48):
        letters = random.integers(1, 5, random.integers(2, 9)).tolist()
        tones = [np.r_[np.sin(2 * np.pi * 500 * it * time), np.zeros(800)] for it in letters]
        wave = 0.3 * np.concatenate(tones)
        soundfile.write(f"{number}.flac", wave + random.normal(0, 0.01, len(wave)), 16_000)
        rows.append(json.dumps({"audio": f"{number}.flac", "letters": letters}))
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    pipeline = ppa.Pipeline(
        source=ppa.Table(path="train.jsonl", field="audio", extras=["letters"]),
        stages=["decode_audio", ppa.LogMel(bins=20), ppa.BatchByLength(max_total=600)],
    )
    loader = ppa.Loader(pipeline, ppa.build(pipeline, "store", split="log_mel"))
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv1d(20, 32, 5, 3, 2), torch.nn.ReLU(), torch.nn.Conv1d(32, 5, 3, padding=1)
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(12):
        for batch in loader:
            scores = model(batch["audio"].transpose(1, 2) / 5).permute(2, 0, 1).log_softmax(2)
            lengths = (batch["audio_length"] + 2) // 3, batch["letters_length"]
            loss = torch.nn.functional.ctc_loss(scores, batch["letters"], *lengths)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert np.mean(losses[-len(loader) :]) < 0.1 * np.mean(losses[: len(loader)])


def test_every_batch_has_lengths_even_if_few_samples_differ(tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    for number in range(100):
        np.save(folder / f"{number:02d}.npy", np.ones(6 if number == 98 else 5))
    stages = ["decode_numpy", "batch_by_length"]
    pipeline = ppa.Pipeline(source=ppa.Files(path=folder, field="x"), stages=stages)
    for store in (None, ppa.build(pipeline, "store", split="decode_numpy")):
        for batch in ppa.Loader(pipeline, store, batch_size=4):
            assert batch["x_length"].tolist() == batch["x"].sum(1).tolist()
