"""Small pictures of a few samples after each stage, which a profile keeps for its report."""

import base64
import contextlib
import io

import numpy as np
from PIL import ImageOps

from ppa.pipeline.pipeline import Pipeline
from ppa.reporting.contact_sheet import SheetCell, sheet_cells
from ppa.results.records import PictureRecord
from ppa.sources.listing import SourceListing

SAMPLES, _SIDE, _LETTERS = 3, 160, 140


def _record(sample: int, ordinal: int, cell: SheetCell) -> PictureRecord:
    if not cell.picture:
        return PictureRecord(sample, ordinal, None, cell.text[:_LETTERS])
    small = ImageOps.contain(cell.picture.convert("RGB"), (_SIDE, _SIDE))
    small.save(file := io.BytesIO(), "JPEG", quality=80)
    return PictureRecord(sample, ordinal, base64.b64encode(file.getvalue()).decode(), "")


def draw_stage_pictures(pipeline: Pipeline, listing: SourceListing) -> list[PictureRecord]:
    """A record for each of a few samples at each stage. What has no picture is put in words."""
    places = np.unique(np.linspace(0, len(listing) - 1, SAMPLES).astype(np.int64))
    with contextlib.suppress(Exception):  # the profile is of use without them
        rows = enumerate(sheet_cells(pipeline, listing.take(places)))
        return [_record(n, ordinal, it) for n, row in rows for ordinal, it in enumerate(row)]
    return []
