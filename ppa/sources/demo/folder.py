"""Writing the folder of `ppa demo`: a bundled spec, and generated data for it."""

import functools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppa import machine
from ppa.errors import InputError
from ppa.progress import Progress
from ppa.sources.bundled_specs import bundled_spec_text
from ppa.sources.demo import images, pages, waves
from ppa.storage.durable import atomic_output


class DemoDataset(NamedTuple):
    """A generated dataset: the function that makes each file, their number and their kind."""

    make: Callable[[np.random.Generator], bytes]
    files: int
    ending: str
    what: str


_PHOTOS = DemoDataset(images.photo, 300, "jpg", "JPEGs: not photographs, but of ImageNet's sizes")
_MP3 = functools.partial(waves.speech, kind="MP3", rate=48_000, seconds=4)
_FLAC = functools.partial(waves.speech, kind="FLAC", rate=16_000, seconds=12)
DEMOS = {
    "images": _PHOTOS,
    **dict.fromkeys(("imagenet", "mae", "jitter", "resnet-v2", "deit", "simclr", "dino"), _PHOTOS),
    "large-jpeg": DemoDataset(images.large_jpeg, 32, "jpg", "JPEGs of 4.5 megapixels"),
    "large-png": DemoDataset(images.large_png, 12, "png", "16-bit PNGs of 4.5 megapixels"),
    "text": DemoDataset(pages.page, 300, "html", "web pages in a made-up language"),
    "speech-mp3": DemoDataset(_MP3, 200, "mp3", "MP3s of speech-like sound"),
    "speech-flac": (_FLACS := DemoDataset(_FLAC, 200, "flac", "FLACs of speech-like sound")),
    "speech": _FLACS,
    "signals": DemoDataset(waves.mains, 24, "h5", "recordings of mains voltage and current"),
}
_CLASSES = 4


def _write_if_absent(path: Path, make: Callable[[], bytes]) -> None:
    if not path.exists():
        with atomic_output(path) as partial:
            partial.write_bytes(make())


def _generate(data: DemoDataset, folder: Path, progress: Progress) -> None:
    def write(number: int) -> None:
        path = folder / f"class_{number % _CLASSES}" / f"{number:04d}.{data.ending}"
        _write_if_absent(path, lambda: data.make(np.random.default_rng(number)))

    progress.begin("Generating data", data.files)
    with ThreadPoolExecutor(machine.usable_cpus()) as pool:
        for _ in pool.map(write, range(data.files)):
            progress.advance(1)
    progress.note(f"{folder} holds {data.files} generated {data.what}.")


def write_demo(name: str, folder: Path, generate: bool, progress: Progress) -> Path:
    """Write a demo's spec and, if `generate`, its data. Returns the spec's path."""
    text = bundled_spec_text(name)
    spec = folder / (f"generated-{name}.yaml" if generate else f"{name}.yaml")
    try:
        if generate:
            text = text.replace("path: ", "path: generated-")
            _generate(DEMOS[name], folder / re.findall("path: ([^,]+)", text)[0], progress)
        if generate and name == "text":  # so that it needs no network
            _write_if_absent(folder / "generated-tokenizer.json", pages.tokenizer)
            text = re.sub("tokenizer: [^,]+", "tokenizer: generated-tokenizer.json", text)
        _write_if_absent(spec, text.encode)
    except OSError as error:
        raise InputError(
            f"{folder} can't be written: {error.strerror}. Name another --folder."
        ) from None
    return spec
