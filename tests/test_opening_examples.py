"""Each page of the manual opens with an example, which runs as it is written.

Only the time budgets are cut. A block whose first line names a file is saved as that file.
"""

import functools
import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import ppa
from annotated_files import coco_document, mask_file, picture, write_coco
from conftest import ROOT, write_photos
from corpora import documents, write_corpus, write_tokenizer
from ppa.cli.main import run_command
from training_jobs import run_torchrun
from tutorial import BLOCKS
from videos import write_videos

DOCS = ROOT / "docs"
ABOUT_THE_PROJECT = {"benchmarks", "code"}
TESTED_WITH_THEIR_SUBJECT = {
    *("tutorial", "speed-up", "training-loop", "lightning", "trainer", "accelerate"),
    *("timm", "monai", "streams", "hand-written-datasets"),
}
PAGES = [ROOT / "README.md"] + [
    it
    for it in sorted(DOCS.rglob("*.md"))
    if it.stem not in ABOUT_THE_PROJECT | TESTED_WITH_THEIR_SUBJECT
]
BRIEFLY = {
    "profile": ["--budget=2s"],
    "calibrate": ["--budget=5s"],
    "scale": ["--rounds=1", "--duration=50ms"],
}


def write_speech():
    Path("speech/anna").mkdir(parents=True)
    for number in range(12):
        noise = np.random.default_rng(number).uniform(-0.5, 0.5, 8000 + 1000 * number)
        soundfile.write(f"speech/anna/{number}.flac", noise, 16_000)


def write_segmentation():
    for number in range(4):
        picture(f"segmentation/images/{number}.jpg")
        mask_file(f"segmentation/masks/{number}.png")


def write_csv():
    rows = (f"{it},{it.parent.name},1.5\n" for it in write_photos(Path("birds")).rglob("*.jpg"))
    Path("train.csv").write_text("".join(["file,species,weight\n", *rows]))


def write_trace():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(inplace=True))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=9)
    with torch.profiler.profile(record_shapes=True, schedule=schedule) as profiler:
        for batch in torch.utils.data.DataLoader(torch.rand(32, 8), 4):
            model(batch).sum().backward()
            optimizer.step()
            profiler.step()
    profiler.export_chrome_trace("trace.json")


DATA = {
    r"\bspeech\b": write_speech,
    r"\bsegmentation\b": write_segmentation,
    r"\bcoco\b": lambda: write_coco(coco_document(12), "coco/instances.json", "coco/images"),
    r"\bvideos\b": lambda: write_videos(Path("videos"), 4),
    r"\bcorpus\b": lambda: write_corpus(Path("corpus"), documents(40, 900)),
    r"tokenizer\.json": lambda: write_tokenizer("tokenizer.json"),
    r"train\.csv": write_csv,
    r"ppa trace": write_trace,
    r"train\.py": lambda: Path("train.py").write_text(BLOCKS[0][1]),
    r"store/manifest": lambda: ppa.build(
        ppa.load("pipelines/images.yaml", "photos"), "store", split="resize"
    ),
}
"""What to write first, if the example mentions it."""


def opening_blocks(page):
    opening = page.read_text().split("\n## ")[0]
    return re.findall(r"^```(python|sh|yaml)\n(.*?)^```", opening, re.M | re.S)


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "torchrun":
        done = run_torchrun(*arguments[1:])
        assert done.returncode == 0, done.stderr
    elif program == "ppa":
        assert run_command(arguments + BRIEFLY.get(arguments[0], [])) == 0, line
    else:
        assert program in ("make", "pip")  # which `make test-install` runs


@pytest.mark.parametrize("stem", sorted(TESTED_WITH_THEIR_SUBJECT))
def test_a_page_that_is_tested_elsewhere_opens_with_its_example(stem):
    (page,) = DOCS.rglob(f"{stem}.md")
    assert opening_blocks(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.stem)
def test_the_opening_example_runs(page, request, monkeypatch):
    blocks, scope = opening_blocks(page), {}
    assert blocks
    code = "".join(text for _, text in blocks)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setattr(ppa, "tune", functools.partial(ppa.tune, budget="2s"))
    Path("pipelines").symlink_to(ROOT / "pipelines")
    write_photos(Path("photos"), 40)
    for mention, write in DATA.items():
        if re.search(mention, code):
            write()
    bucket = request.getfixturevalue("s3") if "s3://" in code else None
    if bucket:
        bucket.upload(Path("photos"), "photos")
    for language, text in blocks:
        if named := re.match(r"# (\w+\.(py|yaml))\n", text):
            Path(named[1]).write_text(text)
        elif language == "yaml":
            Path("example.yaml").write_text(text)
            assert ppa.check("example.yaml").failures == []
        elif language == "python":
            exec(text, scope)
        else:
            for line in text.replace("s3://bucket", bucket.url if bucket else "").splitlines():
                run_line(line)
