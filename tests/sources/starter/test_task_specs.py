"""`ppa init` on videos, NumPy files, speech and text for a language model."""

import json
from pathlib import Path

import numpy as np
import pytest

import ppa
from annotated_files import picture
from conftest import only_batch
from ppa.sources.demo import pages, waves
from table_files import write


def save_arrays(name, *array, **arrays):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (np.save if array else np.savez)(name, *array, **arrays)


def test_videos_give_clips_with_their_classes_whatever_lies_beside_them():
    pytest.importorskip("av")
    from videos import encode_video, scene

    for part in ("train", "val"):
        for kind in ("run", "swim"):
            write(f"set/{part}/{kind}/b.MP4", encode_video(scene(0, 5)))
            picture(f"set/{part}/{kind}/a.jpg")
    ppa.init("set")
    batch = only_batch(ppa.load("pipeline.yaml"))
    assert (batch["video"].shape, batch["label"].tolist()) == ((2, 3, 16, 224, 224), [0, 1])


def test_npy_files_are_samples():
    for label, kind in enumerate(("low", "up")):
        save_arrays(f"set/{kind}/a.npy", np.full(3, label))
    write("set/README.txt", "Arrays")
    ppa.init("set")
    batch = only_batch(ppa.load("pipeline.yaml"))
    assert (batch["array"].tolist(), batch["label"].tolist()) == ([[0] * 3, [1] * 3], [0, 1])


@pytest.mark.parametrize(("name", "field"), [("y", "y"), ("label", "label"), ("array", "array")])
def test_each_array_of_an_npz_file_becomes_a_field(name, field):
    save_arrays("set/a.npz", x=np.arange(2), **{name: np.ones(1)})
    assert "Each file is one sample" in ppa.init("set").notes[0]
    batch = only_batch(ppa.load("pipeline.yaml"))
    assert (batch["x"].tolist(), batch[field].tolist()) == ([[0, 1]], [[1]])


@pytest.mark.parametrize("field", ["image", "text"])
def test_arrays_beside_images_or_a_table_are_no_samples(field):
    picture("set/a.jpg") if field == "image" else write("set/a.csv", "text,label\nGood,1\n")
    for name in ("depth", "features"):
        save_arrays(f"set/a_{name}.npy", np.ones(3))
    ppa.init("set")
    assert ppa.load("pipeline.yaml").source.field == field


def test_speech_is_batched_by_length_on_request():
    pytest.importorskip("soundfile")
    for number in range(3):
        sound = waves.speech(np.random.default_rng(number), kind="FLAC", rate=16_000, seconds=1)
        write(f"set/{number}.flac", sound)
    assert "values of `task` fit: speech" in ppa.init("set", "plain.yaml").notes[0]
    ppa.init("set", task="speech")
    assert ppa.load("pipeline.yaml").to_dict()["stages"][-1].keys() == {"batch_by_length"}
    assert sum(len(it["audio"]) for it in ppa.Loader(ppa.load("pipeline.yaml"))) == 3
    with pytest.raises(ppa.InputError, match="not mostly text"):
        ppa.init("set", "text.yaml", task="language-model")


@pytest.mark.parametrize("name", ["news/a.txt", "a.html", "a.jsonl"])
def test_text_is_packed_into_windows_for_a_language_model(name):
    pytest.importorskip("tokenizers")
    text = "ba ko mi " * 700
    row = json.dumps({"text": text, "label": 1})
    write(f"set/{name}", {"txt": text, "html": f"<p>{text}</p>", "jsonl": row}[name.split(".")[1]])
    ppa.init("set", task="language-model")
    write("words.json", pages.tokenizer("</s>"))
    spec = Path("pipeline.yaml").read_text().replace("openai-community/gpt2", "words.json")
    write("pipeline.yaml", spec)
    batch = next(iter(ppa.Loader(ppa.load("pipeline.yaml"), batch_size=1)))
    assert (batch["text"].shape, "label" in batch) == ((1, 1024), False)
