"""Writing a first spec for what is in a folder."""

import contextlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppa.errors import InputError, import_extra
from ppa.pipeline.paths import absolute_path
from ppa.pipeline.pipeline import Pipeline
from ppa.sources.bundled_specs import bundled_spec_text
from ppa.sources.dispatch import list_source
from ppa.sources.listing import SourceListing
from ppa.sources.starter.detect import DetectedSource, detect_source
from ppa.storage.locations import is_url, storage_path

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
    stages = "stages:" + bundled_spec_text(name).partition("\nstages:")[2]
    return re.sub("html_text.*", "decode_text", stages) if medium == "text" else stages


def _list_detected(found: DetectedSource) -> SourceListing | None:
    """List the source, unless it is a `python` one, which that would run."""
    if found.source["type"] == "python":
        return None
    stages = [_DECODERS[found.medium]] if found.medium else []
    listing = list_source(Pipeline(source=found.source, stages=stages))
    return replace(listing, notes=(*found.notes, *listing.notes))


def write_starter_spec(place: str | os.PathLike[str], spec: Path) -> SourceListing | None:
    """Write a spec for the data at `place`, and return its listing. Never replaces a file."""
    found = detect_source(path := str(absolute_path(place or ".")))
    listing, beside = _list_detected(found), spec.absolute().parent
    field = {"html": "text", None: "value"}.get(found.medium, found.medium)
    source: dict[str, Any] = found.source | {"field": field}
    for key in source.keys() & {"call", "path", "root"}:
        if not is_url(path) and os.path.commonpath([source[key], beside]) != beside.anchor:
            source[key] = os.path.relpath(source[key], beside)
    options = ", ".join(f"{key}: {_to_yaml(value)}" for key, value in source.items())
    name = _to_yaml(Path(path).stem or "pipeline")
    text = f"name: {name}\nsource: {{{options}}}\n{_stages_yaml(found.medium, listing)}"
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
