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
from ppa.sources.demo import images, pages, shapes, videos, waves
from ppa.storage.durable import atomic_output

MakeFile = Callable[[np.random.Generator], bytes]


class DemoDataset(NamedTuple):
    """A generated dataset: the function that makes each file, their number and their kind."""

    make: MakeFile
    files: int
    ending: str
    what: str
    name: str = "class_{label}/{number:04d}"
    companions: tuple[tuple[str, MakeFile], ...] = ()
    """Each sample's further files, with their endings. All are made from the sample's seed."""
    listing: Callable[[int], bytes] | None = None
    """Makes the file that the spec's path names, for so many samples. They lie beside it."""


_PHOTOS = DemoDataset(images.photo, 300, "jpg", "JPEGs: not photographs, but of ImageNet's sizes")
_MP3 = functools.partial(waves.speech, kind="MP3", rate=48_000, seconds=4)
_FLAC = functools.partial(waves.speech, kind="FLAC", rate=16_000, seconds=12)
_SHAPES = DemoDataset(shapes.photo, 300, "jpg", "JPEGs with shapes on them", shapes.IMAGE_NAME)
DEMOS = {
    "images": _PHOTOS,
    **dict.fromkeys(("imagenet", "mae", "jitter", "resnet-v2", "deit", "simclr", "dino"), _PHOTOS),
    "large-jpeg": DemoDataset(images.large_jpeg, 32, "jpg", "JPEGs of 4.5 megapixels"),
    "large-png": DemoDataset(images.large_png, 12, "png", "16-bit PNGs of 4.5 megapixels"),
    "text": DemoDataset(pages.page, 300, "html", "web pages in a made-up language"),
    "language-model": DemoDataset(pages.document, 1000, "txt", "texts in a made-up language"),
    "speech-mp3": DemoDataset(_MP3, 200, "mp3", "MP3s of speech-like sound"),
    "speech-flac": (_FLACS := DemoDataset(_FLAC, 200, "flac", "FLACs of speech-like sound")),
    "speech": _FLACS,
    "video": DemoDataset(videos.video, 24, "mp4", "videos of four seconds"),
    "signals": DemoDataset(waves.mains, 24, "h5", "recordings of mains voltage and current"),
    "segmentation": _SHAPES._replace(companions=(("masks/{number:04d}.png", shapes.class_mask),)),
    "detection": _SHAPES._replace(listing=shapes.coco_json),
}
_CLASSES = 4


def _write_if_absent(path: Path, make: Callable[[], bytes]) -> None:
    if not path.exists():
        with atomic_output(path) as partial:
            partial.write_bytes(make())


def _generate(data: DemoDataset, place: Path, progress: Progress) -> None:
    folder = place.parent if data.listing else place

    def write(number: int) -> None:
        for name, make in ((f"{data.name}.{data.ending}", data.make), *data.companions):
            path = folder / name.format(label=number % _CLASSES, number=number)
            _write_if_absent(path, functools.partial(make, np.random.default_rng(number)))

    progress.begin("Generating data", data.files)
    with ThreadPoolExecutor(machine.usable_cpus()) as pool:
        for _ in pool.map(write, range(data.files)):
            progress.advance(1)
    if data.listing:
        _write_if_absent(place, functools.partial(data.listing, data.files))
    progress.note(f"{folder} holds {data.files} generated {data.what}.")


def write_demo(name: str, folder: Path, generate: bool, progress: Progress) -> Path:
    """Write a demo's spec and, if `generate`, its data. Returns the spec's path."""
    text = bundled_spec_text(name)
    spec = folder / (f"generated-{name}.yaml" if generate else f"{name}.yaml")
    try:
        if generate:
            text = text.replace("path: ", "path: generated-")
            _generate(DEMOS[name], folder / re.findall("path: ([^,}]+)", text)[0], progress)
        if generate and name == "text":  # so that it needs no network
            _write_if_absent(folder / "generated-tokenizer.json", pages.tokenizer)
            text = re.sub("tokenizer: [^,]+", "tokenizer: generated-tokenizer.json", text)
        if generate and name == "language-model":
            _write_if_absent(folder / "generated-bpe.json", lambda: pages.tokenizer("</s>"))
            text = text.replace("openai-community/gpt2", "generated-bpe.json")
        _write_if_absent(spec, text.encode)
    except OSError as error:
        raise InputError(
            f"{folder} can't be written: {error.strerror}. Name another --folder."
        ) from None
    return spec
