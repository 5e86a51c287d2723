"""The contact sheet of `ppa check --show`: some samples as they are after each stage."""

import itertools
import math
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from PIL.PngImagePlugin import PngInfo

from ppa.engine.spooling import preview_samples
from ppa.engine.stage_profile import StageTimer
from ppa.engine.steps import Sample
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.errors import Error, InputError, SampleError, os_error_text
from ppa.ops.normalize import Normalize
from ppa.pipeline.fields import describe
from ppa.pipeline.packing import DOCUMENTS
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import SOURCE
from ppa.reporting.sample_pictures import SIDE, pictures_of
from ppa.sources.catalog import iter_strings
from ppa.sources.listing import SourceListing
from ppa.storage.durable import atomic_output

MAX_ROWS = 32
_SIGNATURE = "ppa check --show"
_MAX_PICTURES = 16
"""Of one sample, which has several if it has views."""
_GAP, _LINE, _LETTERS = 12, 16, 40
"""Pixels between cells and between lines of text, and the letters that a line holds."""


class SheetCell(NamedTuple):
    """One sample after one stage: its picture if it has one, and its fields in words."""

    picture: Image.Image | None
    text: str


def _side_by_side(pictures: list[Image.Image]) -> Image.Image | None:
    if len(pictures) < 2:
        return next(iter(pictures), None)
    across = math.ceil(math.sqrt(len(pictures)))
    side, grid = SIDE // across, Image.new("RGB", (SIDE, SIDE), "white")
    for number, picture in enumerate(pictures):
        corner = side * (number % across), side * (number // across)
        grid.paste(ImageOps.contain(picture, (side - 2, side - 2)), corner)
    return grid


def _in_words(name: str, value: Any) -> str:
    if isinstance(value, str):
        return f"{name}: {value[:400]}"
    is_numbers = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"
    return f"{name}: {describe(value)}" + (f" {value[:40].tolist()}" if is_numbers else "")


def sheet_cells(pipeline: Pipeline, listing: SourceListing) -> list[list[SheetCell]]:
    """A row for each sample, with a cell for the source and for each stage that it got through."""
    timer, rows = StageTimer(pipeline, listing), list[list[SheetCell]]()
    types = [pipeline.fields(after) for after in range(len(pipeline.stages) + 1)]
    normalize = {pipeline.field_of(it): it for it in pipeline.stages if isinstance(it, Normalize)}

    def cell(sample: Sample, after: int) -> SheetCell:
        if pipeline.before_packing(after) is not None:  # a group, whose first document is shown
            sample = sample[DOCUMENTS][0][2]
        pictures = pictures_of(sample, types[after], normalize, listing.catalog.classes)
        text = "\n".join(itertools.starmap(_in_words, sample.items()))
        return SheetCell(_side_by_side(list(itertools.islice(pictures, _MAX_PICTURES))), text)

    for position in range(len(listing)):
        rows.append(row := [])
        try:
            for after, (_, made) in enumerate(timer.steps(position)):
                row.append(cell(made[0], after) if made else SheetCell(None, "no sample"))
        except SampleError as error:
            row.append(SheetCell(None, f"failed: {error.reason}"))
    return rows


def _wrapped(text: str, most: int) -> list[str]:
    plain = text.replace("×", "x")  # which the built-in font lacks
    return [line for part in plain.splitlines() for line in textwrap.wrap(part, _LETTERS)][:most]


def _draw(headings: list[str], keys: list[str], rows: list[list[SheetCell]]) -> Image.Image:
    pitch, below = SIDE + _GAP, 3  # a cell's width, and the lines of text under a picture
    heights = [max((it.picture.height if it.picture else 0) for it in row) for row in rows]
    heights = [(height or SIDE // 2) + (below + 1) * _LINE + _GAP for height in heights]
    size = _GAP + pitch * len(headings), 2 * _GAP + _LINE + sum(heights)
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for column, heading in enumerate(headings):
        pen.text((_GAP + pitch * column, _GAP), heading, "black", ImageFont.load_default(16))
    top = 2 * _GAP + _LINE
    for key, row, height in zip(keys, rows, heights, strict=True):
        pen.text((_GAP, top), key, "black", font)
        for column, (picture, text) in enumerate(row):
            x, y = _GAP + pitch * column, top + _LINE
            if picture:
                sheet.paste(picture, (x, y))
                y += picture.height
            for number, line in enumerate(_wrapped(text, (top + height - _GAP - y) // _LINE)):
                pen.text((x, y + number * _LINE + 2), line, "dimgrey", font)
        top += height
    return sheet


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return _SIGNATURE.encode() in file.read(128)


def write_contact_sheet(pipeline: Pipeline, samples: int, path: Path) -> None:
    """Write the sheet of so many samples as a PNG, which replaces only an earlier sheet."""
    listing = preview_samples(pipeline)
    count = min(samples, MAX_ROWS, len(listing))
    listing = listing.take(np.linspace(0, len(listing) - 1, count).astype(np.int64))
    rows = run_in_subprocess(lambda: sheet_cells(pipeline, listing), pipeline.start_method)
    keys = [ascii(key)[1:-1] for key in iter_strings(listing.catalog.keys)]
    sheet = _draw([SOURCE, *(stage.name for stage in pipeline.stages)], keys, rows)
    (notes := PngInfo()).add_text("Software", _SIGNATURE)
    try:
        if not _is_replaceable(path):
            raise InputError(f"{path} is no contact sheet, so it stays. Name another file.")
        with atomic_output(path) as partial:
            sheet.save(partial, "PNG", pnginfo=notes)
    except OSError as error:
        raise Error(f"{path} can't be written: {os_error_text(error)}.") from None
