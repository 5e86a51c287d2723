"""`print()` of a result gives sentences and tables, and not a dump of its fields."""

import pkgutil
from pathlib import Path

import pytest
from torchvision import datasets, transforms

import ppa
from conftest import ok
from planted import plant
from ppa.printable import Printable
from ppa.reporting import plain_text
from training_jobs import record


def subclasses(base):
    return [it for own in base.__subclasses__() for it in (own, *subclasses(own))]


def test_every_kind_of_result_has_a_printer():
    for name in ppa.__all__:
        getattr(ppa, name)
    for printer in plain_text._PRINTERS.values():
        assert callable(pkgutil.resolve_name(f"ppa.reporting.{printer}"))
    own = [it for it in subclasses(Printable) if it.__module__.startswith("ppa.")]
    named = {it for it in own if {base.__name__ for base in it.__mro__} & {*plain_text._PRINTERS}}
    assert [it.__name__ for it in own if it not in named] == ["TabularResult"]


def test_a_result_prints_what_its_command_does(store, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def printed(*arguments):
        return "\n".join(line.rstrip() for line in ok(*arguments).splitlines())

    for seed in range(2):
        plant(Path("ppa.duckdb"), seed=seed)
    assert str(ppa.runs()) == printed("runs")
    assert str(ppa.compare()) == printed("compare")
    assert str(ppa.verify(store)) == printed("verify", store.path)


def test_other_results_read_as_sentences(photos, pipeline, store):
    run = plant(Path("ppa.duckdb"))
    record(Path("job.duckdb"))
    expected = {
        "samples/s, measured (": ppa.recommend(run).best,
        "works on the 8 tried of its 24 samples": ppa.check(pipeline),
        "has 24 samples in 3 classes.": ppa.init(photos),
        "\n  decode_image\n  resize(size=40)\n": pipeline,
        "Wrote report.html, from": ppa.report(),
        f"Copied 1 run to runs: {run.run_id}.": ppa.export("runs"),
        "Training steps wait for data": ppa.diagnose(db="job.duckdb"),
        "24 samples": ppa.build(pipeline, "tars", split="packed", format="webdataset"),
        "batch_size=5, workers=1": ppa.Loader(pipeline, store, batch_size=5, workers=1),
        "samples=24)": ppa.Dataset(pipeline, store),
    }
    for words, result in expected.items():
        assert words in str(result)
        assert " at 0x" not in str(result)


@pytest.mark.parametrize("swap", [True, False])
def test_a_pipeline_from_torch_lists_its_stages_without_their_code(photos, swap):
    steps = [transforms.Resize(40), transforms.Lambda(lambda it: it), transforms.ToTensor()]
    pipeline = ppa.from_torch(datasets.ImageFolder(photos, transforms.Compose(steps)), swap=swap)
    lines = str(pipeline).splitlines()[1:]
    assert [it.strip().partition("(")[0] for it in lines] == [it.name for it in pipeline.stages]
    assert max(map(len, lines)) < 100
    assert " at 0x" not in str(pipeline)
