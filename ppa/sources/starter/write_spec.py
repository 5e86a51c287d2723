"""Writing a first spec for what is in a folder."""

import contextlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppa.errors import InputError, import_extra
from ppa.flags import parse_choice
from ppa.pipeline.paths import absolute_path
from ppa.pipeline.pipeline import Pipeline
from ppa.sources.bundled_specs import bundled_stages
from ppa.sources.dispatch import list_source
from ppa.sources.listing import SourceListing
from ppa.sources.starter.annotations import (
    ANNOTATION_TASKS,
    black_and_white_note,
    detect_annotations,
)
from ppa.sources.starter.detect import DetectedSource, detect_source
from ppa.storage.locations import is_url, storage_path

TASKS = ("classification", *ANNOTATION_TASKS)

_TEMPLATES = {"image": "images", "audio": "speech-flac", "html": "text", "text": "text"}
_DECODERS = {
    "image": "decode_image",
    "audio": "decode_audio",
    "html": "html_text",
    "text": "decode_text",
    "signal": {"decode_hdf5": {"datasets": ["any"]}},
}
_WORD = re.compile(r"(?!(true|false|null)$)[a-z_]+")


def _to_yaml(value: Any) -> str:
    """A value as YAML. JSON's values are YAML's too, once bytes that are not UTF-8 are escaped."""
    if isinstance(value, str) and _WORD.fullmatch(value):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(_to_yaml, value))}]"
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _stages_yaml(medium: str | None, listing: SourceListing | None) -> str:
    if medium is None or listing is None:
        return "stages: []\n"
    name = _TEMPLATES.get(medium, "signals")
    if medium == "signal" and listing.spans and listing.spans[0].ranges is None:
        h5py = import_extra("h5py", "hdf5")
        path = os.path.join(listing.root, listing.catalog.key(0))
        try:
            with storage_path(path).open("rb") as raw, h5py.File(raw) as file:
                datasets = [key for key, it in file.items() if getattr(it, "ndim", 0) == 1]
        except OSError as error:
            raise InputError(f"{path} is not HDF5 ({error}). Fix or remove it.") from None
        if not {"voltage", "current"} <= set(datasets):
            return f"stages:\n  - decode_hdf5: {{datasets: {_to_yaml(datasets or ['NAME'])}}}\n"
    stages = bundled_stages(name)
    return re.sub("html_text.*", "decode_text", stages) if medium == "text" else stages


def _list_detected(found: DetectedSource) -> SourceListing | None:
    """List the source, unless it is a `python` one, which that would run."""
    if found.source["type"] == "python":
        return None
    stages = [_DECODERS[found.medium]] if found.medium else []
    listing = list_source(Pipeline(source=found.source, stages=stages))
    notes = (*found.notes, *listing.notes)
    if found.source["type"] == "masks":
        notes += black_and_white_note(listing)
    return replace(listing, notes=notes)


def _detect(path: str, task: str | None) -> DetectedSource:
    """The source at a path, for this task or else for the one that it suggests."""
    found = detect_annotations(path, task) if task in (None, *ANNOTATION_TASKS) else None
    if not found and task in ANNOTATION_TASKS:
        raise InputError(
            f"{path} holds no COCO file, YOLO labels or masks for {task}. Name the folder that "
            "does, or leave --task out."
        )
    found = found or detect_source(path)
    if task or len(found.tasks) < 2:
        return found
    note = (
        f"The spec is for {found.tasks[0]}. The data also fits --task {', '.join(found.tasks[1:])}."
    )
    return found._replace(notes=(note, *found.notes))


def write_starter_spec(
    place: str | os.PathLike[str], spec: Path, task: str | None = None
) -> SourceListing | None:
    """Write a spec for the data at `place`, and return its listing. Never replaces a file."""
    task = task and parse_choice("--task", task, TASKS)
    found = _detect(path := str(absolute_path(place or ".")), task)
    listing, beside = _list_detected(found), spec.absolute().parent
    field = {"html": "text", None: "value"}.get(found.medium, found.medium)
    source: dict[str, Any] = found.source | {"field": field}
    for key in source.keys() & {"call", "path", "root"}:
        if not is_url(path) and os.path.commonpath([source[key], beside]) != beside.anchor:
            source[key] = os.path.relpath(source[key], beside)
    options = ", ".join(f"{key}: {_to_yaml(value)}" for key, value in source.items())
    name = _to_yaml(Path(path).stem or "pipeline")
    stages = found.stages or _stages_yaml(found.medium, listing)
    text = f"name: {name}\nsource: {{{options}}}\n{stages}"
    try:
        with spec.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if not isinstance(error, FileExistsError):
            with contextlib.suppress(OSError):
                spec.unlink()  # half a spec would block the next try
        raise InputError(
            f"{spec} can't be written: {error.strerror}. Name a new file with --out."
        ) from None
    return listing
