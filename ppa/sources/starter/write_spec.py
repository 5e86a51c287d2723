"""Writing a first spec for what is in a folder."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppa.errors import InputError
from ppa.flags import parse_choice
from ppa.pipeline.paths import absolute_path
from ppa.pipeline.pipeline import Pipeline
from ppa.sources.dispatch import list_source, tars_head
from ppa.sources.listing import SourceListing
from ppa.sources.starter.annotations import (
    ANNOTATION_TASKS,
    black_and_white_note,
    detect_annotations,
)
from ppa.sources.starter.detect import DetectedSource, detect_source
from ppa.sources.starter.stages import SEQUENCE_TASKS, starter_stages
from ppa.sources.starter.yaml_values import to_yaml
from ppa.storage.locations import is_url
from ppa.wording import translate

TASKS = ("classification", *ANNOTATION_TASKS, *SEQUENCE_TASKS)

_DECODERS = {
    "image": "decode_image",
    "audio": "decode_audio",
    "html": "html_text",
    "text": "decode_text",
    "signal": {"decode_hdf5": {"datasets": ["any"]}},
    "video": "decode_video",
    "array": "decode_numpy",
}


def _list_detected(found: DetectedSource, task: str | None) -> SourceListing | None:
    """List the source, unless it is a `python` one, which that would run."""
    if found.source["type"] == "python":
        return None
    stages = [_DECODERS[found.medium]] if found.medium else []
    pipeline = Pipeline(source=found.source, stages=stages)
    listing = tars_head(pipeline) or list_source(pipeline)
    notes = (*found.notes, *listing.notes)
    if found.source["type"] == "masks":
        notes += black_and_white_note(listing)
    if found.medium == "array" and len(listing) == 1:
        notes += ("Each file is one sample. To take its rows as samples, use a python source.",)
    if not task and len(found.tasks) > 1:
        default, *others = found.tasks
        notes += (f"The spec is for {default}. Other values of --task fit: {', '.join(others)}.",)
    return replace(listing, notes=tuple(map(translate, notes)))


def _for_task(found: DetectedSource, path: str, task: str | None) -> DetectedSource:
    """A source of plain media, with the tasks that those fit."""
    fitting = [name for name, media in SEQUENCE_TASKS.items() if found.medium in media]
    if task in SEQUENCE_TASKS and task not in fitting:
        raise InputError(
            f"{path} is not mostly {SEQUENCE_TASKS[task][0]}, which --task {task} needs. Name the "
            "folder or glob that is."
        )
    source = found.source
    if task == "language-model":  # a window of tokens has parts of several documents
        source = {key: it for key, it in source.items() if key not in ("labels", "extras")}
    return found._replace(source=source, tasks=("classification", *fitting))


def _detect(path: str, task: str | None) -> DetectedSource:
    """The source at a path, for this task or else for the one that it suggests."""
    found = detect_annotations(path, task) if task in (None, *ANNOTATION_TASKS) else None
    if not found and task in ANNOTATION_TASKS:
        raise InputError(
            f"{path} holds no COCO file, YOLO labels or masks for {task}. Name the folder that "
            "does, or leave --task out."
        )
    return found or _for_task(detect_source(path), path, task)


def write_starter_spec(
    place: str | os.PathLike[str], spec: Path, task: str | None = None
) -> SourceListing | None:
    """Write a spec for the data at `place`, and return its listing. Never replaces a file."""
    task = task and parse_choice("--task", task, TASKS)
    found = _detect(path := str(absolute_path(place or ".")), task)
    listing, beside = _list_detected(found, task), spec.absolute().parent
    field = {"html": "text", None: "value"}.get(found.medium, found.medium)
    source: dict[str, Any] = found.source | {"field": field}
    for key in source.keys() & {"call", "path", "root"}:
        if not is_url(path) and os.path.commonpath([source[key], beside]) != beside.anchor:
            source[key] = os.path.relpath(source[key], beside)
    name = to_yaml(Path(path).stem or "pipeline")
    stages = found.stages or starter_stages(found.medium, task, listing)
    text = f"name: {name}\nsource: {to_yaml(source)}\n{stages}"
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
