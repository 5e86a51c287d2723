import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

import ppa
from ppa.cli.main import run_command
from ppa.reporting.contact_sheet import sheet_cells
from ppa.reporting.sample_pictures import SIDE, colour_of, pictures_of
from ppa.sources.dispatch import list_source

GREY = (100, 100, 100)


@pytest.fixture
def pipeline(tmp_path):
    """Grey images of half a picture's size, with a box and a mask in the left half."""
    Image.new("RGB", (SIDE // 2, SIDE // 4), GREY).save(tmp_path / "photo.png")
    classes = np.zeros((SIDE // 4, SIDE // 2), np.uint8)
    classes[20:40, 10:30] = 5
    Image.fromarray(classes).save(tmp_path / "mask.png")
    row = {"image": "photo.png", "mask": "mask.png", "boxes": [[5, 5, 40, 50]], "labels": [1]}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(row | {'labels': []})}")
    source = ppa.Table(path=tmp_path / "rows.jsonl", extras=list(row)[1:], paths=["image", "mask"])
    boxes = ppa.DecodeBoxes(format="xyxy", per_box=["labels"])
    later = [ppa.RandomFlip(p=1), ppa.Normalize(mean=[0.1, 0.5, 0.9], std=[0.2, 0.3, 0.4])]
    return ppa.Pipeline(source=source, stages=["decode_image", "decode_mask", boxes, *later])


def test_masks_and_boxes_are_drawn_where_they_are_after_each_stage(pipeline):
    good, bad = sheet_cells(pipeline, list_source(pipeline))
    assert good[0].picture is None
    decoded, masked, boxed, flipped, normalised = (cell.picture for cell in good[1:])
    assert decoded.getcolors() == [(SIDE * SIDE // 2, GREY)]
    tinted = tuple((np.add(GREY, colour_of(5)) / 2).tolist())
    assert masked.getpixel((40, 60)) == pytest.approx(tinted, abs=1)
    assert (masked.getpixel((10, 60)), boxed.getpixel((10, 60))) == (GREY, colour_of(0))
    assert (flipped.getpixel((10, 60)), flipped.getpixel((SIDE - 10, 60))) == (GREY, colour_of(0))
    assert flipped.getpixel((SIDE - 40, 60)) == masked.getpixel((40, 60))
    assert normalised.tobytes() == flipped.tobytes()
    assert "1 boxes, but 0 rows in labels" in bad[-1].text


def test_torchvisions_own_boxes_are_drawn_too():
    boxes = tv_tensors.BoundingBoxes([[10, 20, 30, 40]], format="XYWH", canvas_size=(SIDE, SIDE))
    sample = {"image": torch.zeros(3, SIDE, SIDE, dtype=torch.uint8), "target": {"boxes": boxes}}
    (picture,) = pictures_of(sample, {}, {}, ())
    assert picture.getbbox() == (10, 20, 41, 61)


def test_a_sheet_replaces_an_earlier_one_and_no_other_file(pipeline, tmp_path):
    for _ in range(2):
        ppa.check(pipeline, show=tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").width > 6 * SIDE
    before = (tmp_path / "photo.png").read_bytes()
    with pytest.raises(ppa.InputError, match="is no contact sheet"):
        ppa.check(pipeline, show=tmp_path / "photo.png")
    assert (tmp_path / "photo.png").read_bytes() == before


def test_the_command_writes_a_sheet_only_when_asked(pipeline, tmp_path, capsys):
    (tmp_path / "spec.yaml").write_text(json.dumps(pipeline.to_dict()))
    assert run_command(["check", "spec.yaml", "--samples", "1"]) == 0
    assert not (tmp_path / "contact-sheet.png").exists()
    assert capsys.readouterr().out.count("mask: uint8") == 1  # only where it changes
    assert run_command(["check", "spec.yaml", "--samples", "1", "--show"]) == 0
    assert "contact-sheet.png" in capsys.readouterr().out
    assert Image.open("contact-sheet.png").format == "PNG"
