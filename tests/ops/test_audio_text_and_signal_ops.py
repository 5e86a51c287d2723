"""Audio, text and signals."""

import io
import math

import h5py
import librosa
import numpy as np
import pytest
import soundfile

import ppa
from conftest import ROOT, only_batch, real, same
from ppa.errors import BadValueError
from ppa.progress import Progress
from ppa.sources.demo import folder, pages, waves


def tone(rate, kind, channels=1):
    wave = np.sin(2 * np.pi * 440 * np.arange(rate) / rate)[:, None] * np.linspace(
        0.1, 0.5, channels
    )
    soundfile.write(file := io.BytesIO(), wave, rate, format=kind)
    return file.getvalue()


def assert_librosa_agrees(data):
    wave, _ = librosa.load(io.BytesIO(data), sr=16_000)
    ours = ppa.LogMel().apply(ppa.DecodeAudio().apply(data, ()), ())
    # It centres the window in a frame of the transform's size, where ours comes first.
    power = librosa.feature.melspectrogram(
        y=np.pad(wave, 96),
        sr=16_000,
        n_fft=512,
        win_length=320,
        hop_length=160,
        center=False,
        n_mels=80,
        htk=True,
        norm=None,
    )
    np.testing.assert_allclose(ours, np.log(power.T + 1e-6), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rate"), [("FLAC", 16_000), ("MP3", 48_000), ("WAV", 8000)])
def test_mel_spectrograms_agree_with_librosa(kind, rate):
    assert_librosa_agrees(waves.speech(np.random.default_rng(0), kind, rate, seconds=1))


def test_mel_spectrograms_of_real_speech_agree_with_librosa():
    for path in sorted(real("speech").glob("*/*.flac"))[::10]:
        assert_librosa_agrees(path.read_bytes())


@pytest.mark.parametrize(("kind", "rate"), [("FLAC", 44_100), ("MP3", 22_050)])
def test_stereo_at_another_rate_keeps_its_pitch_and_its_mean_loudness(kind, rate):
    wave = ppa.DecodeAudio().apply(tone(rate, kind, channels=2), ())
    assert (wave.shape, np.abs(np.fft.rfft(wave)).argmax()) == ((16_000,), 440)
    assert wave.std() == pytest.approx(0.3 / math.sqrt(2), rel=0.06)


def test_bad_or_overlong_audio_says_so():
    for data, options, reason in [
        (b"text", {}, "not audio"),
        (tone(8000, "WAV"), {"max_seconds": 0.5}, "max_seconds"),
    ]:
        with pytest.raises(BadValueError, match=reason):
            ppa.DecodeAudio(**options).apply(data, ())


def test_a_mask_clears_one_run_of_its_axis():
    ones, draws = np.ones((50, 20), np.float32), np.full(32, 0.999)
    assert np.flatnonzero(ppa.TimeMask(width=3).apply(ones, draws).sum(axis=1) == 0).tolist() == [
        47,
        48,
        49,
    ]
    assert ppa.FrequencyMask(width=4).apply(ones, draws).sum() == 50 * 16


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_pages_main_text_is_found(encoding):
    page = "<script src=a /><nav>Menu</nav><h1>Café</h1>"
    page += "<p>One <b>two</b>\n three&amp;</p><style>p{}</style>"
    assert ppa.HtmlText().apply(page.encode(encoding), ()) == "Café\nOne two three&"


def test_real_chapters_keep_their_words():
    chapters = [ppa.HtmlText().apply(path.read_bytes(), ()) for path in real("html").iterdir()]
    assert any("It is a truth universally acknowledged" in chapter for chapter in chapters)
    assert not any("<" in chapter for chapter in chapters)


def test_tokens_are_merged_cut_and_looked_up(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(pages.tokenizer())
    (tmp_path / "texts").mkdir()
    for number, words in enumerate(["b a !", " ".join(pages._lexicon()[:9])]):
        (tmp_path / f"texts/{number}.txt").write_text(words)
    np.save("table.npy", np.arange(20_000.0).reshape(-1, 2))
    stages = [
        "decode_text",
        ppa.Tokenize(tokenizer="tokenizer.json", max_length=5),
        ppa.Embed(width=2, table="table.npy"),
    ]
    pipeline = ppa.Pipeline(source={"path": "texts", "field": "text"}, stages=stages)
    batch = only_batch(pipeline)
    assert batch["text_length"].tolist() == [3, 5]
    assert batch["text"][0].tolist() == [[4, 5], [2, 3], [126, 127], [0, 0], [0, 0]]
    store = ppa.build(pipeline, "store", split="embed")
    np.save("table.npy", np.zeros((10_000, 2)))
    with pytest.raises(ppa.StoreError, match="stale"):
        ppa.Loader(pipeline, store)


def test_signal_aggregates_agree_with_plain_arithmetic(tmp_path):
    voltage, current = np.random.default_rng(0).normal(size=(2, 150_000))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["voltage"], file["current"] = voltage, current
    batch = only_batch(ppa.load(ROOT / "pipelines/signals.yaml", tmp_path))
    assert (batch.keys(), batch["signal"].shape) == ({"signal"}, (2, 3, 500))
    total = 0
    for period, got in enumerate(batch["signal"][1].T.tolist()):
        span = range(64_000 + 128 * period, 64_000 + 128 * (period + 1))
        total += (rms := math.sqrt(math.fsum(current[n] ** 2 for n in span) / 128))
        assert got == pytest.approx(
            [math.fsum(voltage[n] * current[n] for n in span) / 128, rms, total]
        )


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "pipelines").glob("*.yaml")))
def test_each_bundled_pipeline_runs_on_generated_data_with_the_same_bits_at_every_split(
    name, tmp_path, monkeypatch
):
    monkeypatch.setitem(folder.DEMOS, name, folder.DEMOS[name]._replace(files=2))
    pipeline = ppa.load(folder.write_demo(name, tmp_path, True, Progress()))
    expected = only_batch(pipeline)
    for stage in ppa.check(pipeline).stages[1:]:
        if stage.eligible:
            store = ppa.build(pipeline, stage.stage, split=stage.stage)
            assert same(only_batch(pipeline, store, executor="processes"), expected)
    assert len(ppa.init(pipeline.source.path)) == 2
    assert ppa.load("pipeline.yaml").stages[0] == pipeline.stages[0]


@pytest.mark.slow
def test_rates_and_sizes_count_output_samples(tmp_path, monkeypatch):
    monkeypatch.setitem(folder.DEMOS, "signals", folder.DEMOS["signals"]._replace(files=2))
    run = ppa.demo("signals", budget="4s", quiet=True)
    sizes = {stage.stage: stage.bytes_out for stage in run.stages}
    assert (
        run.about.outputs_per_sample,
        sizes["decode_hdf5"],
        sizes["mains_features"],
    ) == pytest.approx((12, 1_024_000, 12_000))
    assert all(trial.samples % 12 == 0 for trial in run.trials if trial.split == "packed")
    last = next(
        c for c in ppa.recommend(run, dataset_size=100).candidates if c.split == "mains_features"
    )
    assert last.bytes_total == pytest.approx(100 * 12 * 12_000, rel=0.05)
