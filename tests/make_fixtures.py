"""Writes a file of each kept format as it is today, which every later release must open.

Run it with a new folder's name when a format changes. Never touch a released folder.
"""

import contextlib
import inspect
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import duckdb
import torch
import typer.main

import ppa
from conftest import ROOT, write_photos
from devices import linear_rows, write_table
from ppa.cli.main import app
from ppa.jobs import models
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.forecast.operator_work import operator_work
from ppa.jobs.forecast.resources.predictor import ResourcePredictor
from ppa.jobs.forecast.resources.step_graph import OperatorGroup, StepGraph
from ppa.jobs.forecast.work import TensorSpec
from ppa.jobs.ranks.trainers import RankTrainer
from ppa.pipeline.definitions import SOURCES, registered_ops
from training_jobs import record
from videos import write_videos

SPEC = """\
name: fixture
source: {type: files, path: photos, labels: folders}
stages: [decode_image, resize: {size: 4}, center_crop: {size: 3}, random_crop: {size: 2}]
"""
OTHER_STORES = {
    "frames": """\
source: {type: files, path: videos, field: video}
stages: [decode_video, resize: {size: [2, 2]}, random_clip: {frames: 2}]
""",
    "windows": """\
source: {type: table, path: tokens.jsonl, field: text}
stages: [pack_tokens: {length: 4, end_of_text: 0, method: best_fit}, batch_by_length]
""",
}
"""Specs whose stores have other layouts: pages of frames, narrow tokens, and recorded sizes."""

TORCH_DATASETS = """\
import torch
from PIL import Image
from torchvision import transforms as T


class Rows:
    def __init__(self):
        self.paths = ["photos/cat/000.jpg", "photos/dog/001.jpg"]
        self.prepare = T.Compose([T.Resize(3), T.RandomCrop(2), T.ToTensor()])

    def __len__(self):
        return 2

    def __getitem__(self, index):
        image = self.prepare(Image.open(self.paths[index]).convert("RGB"))
        return {"image": (image * 255).long(), "name": self.paths[index]}


class Views(Rows):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return [self.prepare(image), self.prepare(image)], index


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.arange(2) + number, number) for number in range(3))
"""
"""Their stores' manifests record how they are split, so that they load without the photographs."""


def first_batch(spec, store):
    loader = ppa.Loader(ppa.load(spec), store, seed=3, with_index=True)
    return {name: value.tolist() for name, value in next(iter(loader)).items()}


def build_other_stores(folder):
    write_videos(Path("videos"), 2)
    Path("tokens.jsonl").write_text('{"text": [1, 2, 3, 4, 5]}\n{"text": [70000, 6]}')
    for (name, spec), split in zip(OTHER_STORES.items(), ("resize", "pack_tokens"), strict=True):
        for place in (Path(), folder):
            (place / f"{name}.yaml").write_text(spec)
        ppa.build(f"{name}.yaml", folder / name, split=split)
    return {name: first_batch(f"{name}.yaml", folder / name) for name in OTHER_STORES}


def torch_batches(folder):
    """The first batch of each store from `from_torch`, where its source is absent."""
    rows = runpy.run_path(str(folder / "torch_datasets.py"))["Rows"]()
    loaders = {
        name: ppa.Loader(given, folder / name, seed=3)
        for name, given in {"Rows": rows, "Views": None, "Stream": None}.items()
    }
    batches = {name: next(iter(loader)) for name, loader in loaders.items()}
    return json.loads(json.dumps(batches, default=torch.Tensor.tolist))


def build_torch_stores(folder):
    (folder / "torch_datasets.py").write_text(TORCH_DATASETS)
    classes = runpy.run_path(str(folder / "torch_datasets.py"))
    for name, split in {"Rows": "resize", "Views": "packed", "Stream": "packed"}.items():
        ppa.build(ppa.from_torch(classes[name]()), folder / name, split=split)
    shutil.rmtree("photos")
    return torch_batches(folder)


def counts_in(db):
    """For each public view, how many values each of its columns has."""
    query = "SELECT view_name FROM duckdb_views() WHERE NOT internal AND NOT view_name ^@ '_'"
    views = sorted(set(ppa.sql(query, db=db)["view_name"].to_pylist()))
    packed = ", ".join(
        f"(FROM (SELECT count(COLUMNS(*)) FROM {it}) t SELECT t) AS {it}" for it in views
    )
    return ppa.sql(f"SELECT {packed}", db=db).to_pylist()[0]


def interface():
    """The public names, each function's arguments, each command's flags and each spec key."""
    commands = typer.main.get_command(app).commands
    found = [
        f"ppa {name} {it}" for name, own in commands.items() for p in own.params for it in p.opts
    ]
    found += [
        f"{key}: {it}"
        for key, own in {**registered_ops(), **SOURCES}.items()
        for it in own.model_fields
    ]
    for name in ppa.__all__:
        takes = name.islower() or name in ("Loader", "Dataset", "Store")
        arguments = inspect.signature(getattr(ppa, name)).parameters if takes else ()
        found += [name, *(f"{name}({it})" for it in arguments)]
    return sorted(found)


def forecast_from(folder):
    """Of made-up work, since a captured graph changes with torch."""
    work = operator_work(
        "addmm",
        [TensorSpec((96,)), TensorSpec((500, 300)), TensorSpec((300, 96), strides=(1, 300))],
    )
    groups = [
        OperatorGroup(it, 0, "linear", [9, 1e9, 1e8, 1e7, 1e7]) for it in ("forward", "backward")
    ]
    figures = ResourcePredictor.read(folder / "resources.json").predict(
        [StepGraph(groups, [(0, 1, 9)])]
    )
    return [
        DeviceProfile.read(folder / "device.json").costs([work])[0].us,
        *figures.ravel().tolist(),
    ]


def run_everything(folder):
    Path("spec.yaml").write_text(SPEC)
    write_photos(Path("photos"), 6)
    splits = "packed=0.4,resize=0.3,center_crop=0.3"
    ppa.build("spec.yaml", folder / "store", split=splits, codec="zstd")
    ppa.profile("spec.yaml", budget="6s", batch_size=4)
    record(Path("ppa.duckdb"))
    trainer = RankTrainer(models.make_workload("lenet", 2), torch.device("cpu"))
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=3)) as it:
        for _ in range(2):
            it.step()
            trainer.step()
    it.export_chrome_trace("trace.json")
    ppa.trace("trace.json")
    ppa.scale("lenet", ranks="1,2,8", rounds=1, duration="10ms")
    table = write_table(Path("linear.csv"), "latency_ms,B,M,N,K", linear_rows(50))
    ppa.calibrate(table, out=folder / "device.json")
    ppa.forecast("lenet", device_profile=folder / "device.json")
    ppa.learn(adapt="bundled", models=4, duration="20ms", out=folder / "resources.json")
    with duckdb.connect("ppa.duckdb") as connection:
        # A fixture names neither the machine nor the checkout that it was made in.
        connection.execute("UPDATE _runs SET host = 'fixture', platform = 'Linux'")
        connection.execute("UPDATE _runs SET options = replace(options, ?, '')", [f"{ROOT}/"])
        # Small blocks make it a tenth of the size.
        connection.execute(f"ATTACH '{folder}/results.duckdb' AS small (BLOCK_SIZE 16384)")
        connection.execute("COPY FROM DATABASE ppa TO small")
    shutil.copy("spec.yaml", folder)


def main(kept):
    with (
        tempfile.TemporaryDirectory(prefix="ppa-", dir="/var/tmp") as place,
        contextlib.chdir(place),
    ):
        run_everything(folder := Path(place, "fixture"))
        expected = {
            "batch": first_batch("spec.yaml", folder / "store"),
            "other_batches": build_other_stores(folder),
            "torch_batches": build_torch_stores(folder),
            "counts": counts_in(folder / "results.duckdb"),
            "rate": ppa.recommend().best.samples_per_s,
            "forecast": forecast_from(folder),
            "interface": interface(),
        }
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")
        shutil.copytree(folder, kept)


if __name__ == "__main__":
    main(Path(__file__).resolve().parent / "fixtures" / sys.argv[1])
