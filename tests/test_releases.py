"""What each release wrote still opens, whole. `make_fixtures.py` writes the folders."""

import json
import shutil
from types import SimpleNamespace

import pytest
from torchvision import datasets, transforms

import ppa
from conftest import ROOT
from make_fixtures import counts_in, first_batch, forecast_from, interface, torch_batches
from ppa.results import schema


@pytest.fixture(params=sorted((ROOT / "tests" / "fixtures").iterdir()), ids=lambda it: it.name)
def old(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "old")
    expected = json.loads((folder / "expected.json").read_text())
    return SimpleNamespace(folder=folder, db=folder / "results.duckdb", **expected)


def test_no_public_name_argument_flag_or_spec_key_has_gone(old):
    assert set(old.interface) - set(interface()) == set()


def test_a_store_gives_the_same_batch(old):
    assert ppa.verify(old.folder / "store").ok
    assert first_batch(old.folder / "spec.yaml", old.folder / "store") == old.batch
    for name, batch in getattr(old, "other_batches", {}).items():
        assert ppa.verify(old.folder / name).ok
        assert first_batch(old.folder / f"{name}.yaml", old.folder / name) == batch
    if expected := getattr(old, "torch_batches", None):
        assert torch_batches(old.folder) == expected


def test_a_split_torch_dataset_keeps_the_fingerprint_that_its_stores_have():
    transform = transforms.Compose([transforms.CenterCrop(4), transforms.ToTensor()])
    pipeline = ppa.from_torch(datasets.FakeData(4, (3, 8, 8), transform=transform))
    assert pipeline.fingerprint() == "e6c034ea59714651"  # as in 0.1


def test_a_results_file_has_every_view_column_and_row(old):
    for _ in range(2):
        found = counts_in(old.db)
        assert all(found[view].items() >= counts.items() for view, counts in old.counts.items())
        assert ppa.recommend(db=old.db).best.samples_per_s == pytest.approx(old.rate)
        assert ppa.diagnose(db=old.db).findings
        (row,) = ppa.sql(
            "SELECT max(version) AS n FROM _ppa_schema", write=True, db=old.db
        ).to_pylist()
        assert row["n"] == len(schema.MIGRATIONS)


def test_a_device_profile_and_a_predictor_give_the_same_figures(old):
    assert forecast_from(old.folder) == pytest.approx(old.forecast, rel=1e-4)
