"""Generated datasets whose samples differ in length."""

import numpy as np
import soundfile

import ppa

SPEECH = [
    "decode_audio",
    {"log_mel": {"bins": 8}},
    {"time_mask": {"width": 3}},
]


def write_clips(folder, count=36, seed=0):
    """FLAC, WAV and MP3 files of 0.1 to 0.5 s, at several rates."""
    random = np.random.default_rng(seed)
    for number in range(count):
        rate, ending = (
            (16_000, 22_050, 8000, 48_000)[number % 4],
            ("flac", "wav", "mp3")[number % 3],
        )
        path = folder / "ab"[number % 2] / f"{number:03d}.{ending}"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, random.normal(0, 0.1, int(rate * random.uniform(0.1, 0.5))), rate)
    return folder


def speech_on(folder, *stages, **options):
    source = {"path": folder, "field": "audio", "labels": "folders"}
    return ppa.Pipeline(source=source, stages=[*SPEECH, *stages, {"batch_by_length": options}])


def padding_share(batches, field="audio"):
    """The share of all the batches' positions that hold no sample's value."""
    padded = sum(batch[field].shape[0] * batch[field].shape[1] for batch in batches)
    return 1 - sum(int(batch[f"{field}_length"].sum()) for batch in batches) / padded


def members(batches):
    """The source positions in each batch."""
    return [batch["index"].tolist() for batch in batches]
