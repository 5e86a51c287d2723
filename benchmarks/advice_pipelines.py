"""The pipelines on which the advice is scored: one of each shipped kind, and two with own stages.

Their data is real where there is some, and is otherwise what `ppa demo` generates.
"""

import collections
import functools
import importlib
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import SPECS
from PIL import Image, ImageFilter, ImageOps

import ppa
from ppa.reporting.progress import show_progress
from ppa.sources.demo.folder import write_demo


class Folders(NamedTuple):
    """Where a pipeline's data comes from."""

    photos: Path
    shared: Path
    made: Path
    """For the data that has to be made first. What is already there is used again."""


def _on_photos(name: str, folders: Folders) -> ppa.Pipeline:
    return ppa.load(SPECS[name], folders.photos)


def _on_shared(subfolder: str, name: str, folders: Folders) -> ppa.Pipeline:
    return ppa.load(SPECS[name], folders.shared / subfolder)


def _on_generated(name: str, folders: Folders) -> ppa.Pipeline:
    with show_progress(quiet=True) as progress:
        return ppa.load(write_demo(name, folders.made / name, True, progress))


def _on_task_data(name: str, folders: Folders) -> ppa.Pipeline:
    folder = folders.made / name
    if not folder.exists():
        importlib.import_module(f"task_{name}").make_data(folders.shared, folder)
    return ppa.load(SPECS[name], folder / "instances.json" if name == "detection" else folder)


def _language_model(name: str, folders: Folders) -> ppa.Pipeline:
    import task_tokens

    if not (folder := folders.made / name).exists():
        task_tokens.make_corpus(folders.shared, folder)
    return task_tokens.pipeline(folder / "tokens")


def prepare_photo(image: np.ndarray) -> np.ndarray:
    return np.asarray(ImageOps.autocontrast(ImageOps.fit(Image.fromarray(image), (192, 192))))


def augment_photo(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    turned = Image.fromarray(image).rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR)
    return np.asarray(turned.filter(ImageFilter.SHARPEN), np.float32) / 255


def _own_image_stages(name: str, folders: Folders) -> ppa.Pipeline:
    stages = ["decode_image", ppa.Python(prepare_photo), ppa.Python(augment_photo, kind="random")]
    source = ppa.Files(path=folders.photos, field="image", labels="folders")
    return ppa.Pipeline(name=name, source=source, stages=stages)


def hash_words(text: bytes) -> np.ndarray:
    words = re.findall(rb"[a-z']+", re.sub(rb"<[^>]*>", b" ", text).lower())
    return np.array([zlib.crc32(word) % 2**14 for word in words], np.int32)


def count_some_words(text: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    counts = np.zeros(2**14, np.float32)
    for word, count in collections.Counter(text[rng.random(len(text)) > 0.1].tolist()).items():
        counts[word] = count
    return counts


def _own_text_stages(name: str, folders: Folders) -> ppa.Pipeline:
    stages = [ppa.Python(hash_words), ppa.Python(count_some_words, kind="random")]
    source = ppa.Files(path=folders.shared / "html", field="text")
    return ppa.Pipeline(name=name, source=source, stages=stages)


CASES: dict[str, Callable[[str, Folders], ppa.Pipeline]] = {
    **dict.fromkeys(("images", "imagenet", "deit", "dino"), _on_photos),
    **dict.fromkeys(("large-jpeg", "large-png", "speech-mp3", "signals"), _on_generated),
    **dict.fromkeys(("segmentation", "detection", "video"), _on_task_data),
    **dict.fromkeys(("speech", "speech-flac"), functools.partial(_on_shared, "speech")),
    "text": functools.partial(_on_shared, "html"),
    "language-model": _language_model,
    "own-images": _own_image_stages,
    "own-text": _own_text_stages,
}
IN_PROCESSES = ("own-images", "own-text")
BUDGETS = {"language-model": "60s"}
"""The default budget, where building the stores would take most of a shorter one."""
BATCH_SIZES = {"segmentation": 16, "detection": 8, "video": 8, "text": 16, "dino": 16}
"""Where training uses fewer than a profile's default."""
