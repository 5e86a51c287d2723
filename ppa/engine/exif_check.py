"""Counting the photographs that their EXIF tags would turn."""

import time

import numpy as np

from ppa.engine.readers.source import SourceReader
from ppa.ops.decoders.image_files import exif_orientation
from ppa.ops.image_decoding import DecodeImage
from ppa.pipeline.pipeline import Pipeline
from ppa.sources.listing import SourceListing
from ppa.store.store import allocate_bytes

_MOST, _PATIENCE_S = 5000, 1.0


def find_ignored_rotations(
    pipeline: Pipeline, listing: SourceListing
) -> dict[str, tuple[str, str]]:
    """As `inspection.remarks` gives them. It looks at as many as it can in a second."""
    stage = next((stage for stage in pipeline.stages if isinstance(stage, DecodeImage)), None)
    if stage is None or "exif" in stage.model_fields_set:
        return {}
    feed, deadline = SourceReader(listing), time.monotonic() + _PATIENCE_S
    turned, seen = [], 0
    for position in np.random.default_rng(0).choice(len(listing), min(len(listing), _MOST), False):
        columns = feed.request(np.array([position])).read(slice(None), allocate_bytes)
        data, seen = columns.get(pipeline.field_of(stage), [None])[0], seen + 1
        if isinstance(data, bytes | memoryview) and exif_orientation(data) != 1:
            turned.append(listing.catalog.key(position))
        if time.monotonic() > deadline:
            break
    if not turned:
        return {}
    message = (
        f"{len(turned):,} of the {seen:,} files looked at, such as {min(turned)}, have an EXIF "
        "rotation, which is ignored."
    )
    remedy = f"Give {stage.name} the option exif: apply, or exif: ignore."
    if pipeline.origin:
        remedy = "Your dataset ignores it too, unless its transforms start with exif_transpose."
    return {"exif": (message, remedy)}
