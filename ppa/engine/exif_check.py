"""Warns about photographs whose EXIF rotation the pipeline ignores."""

import time

import numpy as np

from ppa.engine.readers.source import SourceReader
from ppa.ops.decoders.image_files import exif_orientation
from ppa.ops.image_decoding import DecodeImage
from ppa.pipeline.pipeline import Pipeline
from ppa.sources.listing import SourceListing
from ppa.store.store import allocate_bytes

_MAX_FILES, _TIME_LIMIT_S = 5000, 1.0


def find_ignored_rotations(
    pipeline: Pipeline, listing: SourceListing
) -> dict[str, tuple[str, str]]:
    """`{"exif": (message, remedy)}` if any file that it can read in a second is rotated."""
    stage = next((stage for stage in pipeline.stages if isinstance(stage, DecodeImage)), None)
    if stage is None or "exif" in stage.model_fields_set:
        return {}
    reader, deadline = SourceReader(listing), time.monotonic() + _TIME_LIMIT_S
    rotated, seen = [], 0
    count = min(len(listing), _MAX_FILES)
    for position in np.random.default_rng(0).choice(len(listing), count, replace=False):
        columns = reader.request(np.array([position])).read(slice(None), allocate_bytes)
        data, seen = columns.get(pipeline.field_of(stage), [None])[0], seen + 1
        if isinstance(data, bytes | memoryview) and exif_orientation(data) != 1:
            rotated.append(listing.catalog.key(position))
        if time.monotonic() > deadline:
            break
    if not rotated:
        return {}
    message = (
        f"{len(rotated):,} of the {seen:,} files looked at, such as {min(rotated)}, have an EXIF "
        "rotation, which is ignored."
    )
    remedy = f"Give {stage.name} the option exif: apply, or exif: ignore."
    if pipeline.origin:
        remedy = "Your dataset ignores it too, unless its transforms start with exif_transpose."
    return {"exif": (message, remedy)}
