"""Moving runs between results files with `ppa export` and `ppa import`."""

import json
import os
import shutil
from dataclasses import replace

import pyarrow.parquet
import pytest

import ppa
from conftest import ok
from planted import plant
from ppa.results import schema

VIEWS = ["runs", "stages", "splits", "trials", "probes", "findings"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    db = tmp_path_factory.mktemp("original") / "ppa.duckdb"
    return [plant(db, rounds=2, name=name) for name in ["=1+1", "'; drop table _runs; --"]]


@pytest.fixture
def runs(original, tmp_path):
    shutil.copy(original[0].db, db := tmp_path / "ppa.duckdb")
    return [replace(run, db=db) for run in original]


def contents(db):
    return {view: ppa.sql(f"FROM {view} ORDER BY ALL", db=db).to_pylist() for view in VIEWS}


def test_exported_runs_are_parquet_and_arrive_whole(runs):
    ok("export", "-o", "it's [here]")
    with open("it's [here]/trials.parquet", "rb") as file:
        assert len(pyarrow.parquet.read_table(file)) == 2 * len(runs[0].trials)
    printed = json.loads(ok("import", "it's [here]", "--db", "team.duckdb", "--json"))
    assert sorted(printed["runs"]) == sorted(run.run_id for run in runs)
    assert contents("team.duckdb") == contents("ppa.duckdb")
    assert ppa.recommend(db="team.duckdb").best.strategy == ppa.recommend().best.strategy


def test_a_team_pools_machines_and_importing_twice_adds_nothing(runs, tmp_path):
    theirs = plant(tmp_path / "team.duckdb", rounds=1, host="node7")
    ppa.export("one", runs[0])
    assert ppa.import_("one", db=theirs.db).runs == [runs[0].run_id]
    again = ppa.import_("one", "ppa.duckdb", db=theirs.db)
    assert (again.runs, set(again.skipped)) == ([runs[1].run_id], {runs[0].run_id})
    assert len(ppa.sql("FROM trials", db=theirs.db)) == len(theirs.trials) + 2 * len(runs[0].trials)
    assert "node7" in ok("compare", runs[0].run_id, theirs.run_id, "--db", theirs.db)


def test_a_run_that_was_copied_while_running_is_brought_up_to_date(runs):
    ppa.import_("ppa.duckdb", db="team.duckdb")
    early = "DELETE FROM _trials WHERE trial > 3; UPDATE _runs SET status = 'running'"
    ppa.sql(early, write=True, db="team.duckdb")
    ppa.import_("ppa.duckdb", db="team.duckdb")
    assert contents("team.duckdb") == contents("ppa.duckdb")


def test_another_run_with_the_same_id_is_refused_and_nothing_is_added(runs):
    ppa.export("second", runs[1])
    ppa.import_("second", db="team.duckdb")
    ppa.sql("UPDATE _runs SET started_at = '2020-01-01'", write=True, db="team.duckdb")
    before = contents("team.duckdb")
    with pytest.raises(ppa.InputError, match="another run with the id"):
        ppa.import_("ppa.duckdb", db="team.duckdb")
    assert contents("team.duckdb") == before


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_damaged_export_is_refused_by_name(runs, damage):
    ppa.export("out")
    damage("out/trials.parquet")
    with pytest.raises(ppa.InputError, match=r"trials.parquet can't be read"):
        ppa.import_("out", db="team.duckdb")
    assert not os.path.exists("team.duckdb")


def test_an_older_export_is_migrated_and_a_newer_one_refused(runs, monkeypatch):
    ppa.export("old")
    with monkeypatch.context() as patch:
        later = "ALTER TABLE _runs ADD COLUMN note TEXT; UPDATE _runs SET note = upper(kind)"
        patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, later))
        ppa.import_("old", db="team.duckdb")
        assert ppa.sql("FROM runs", db="team.duckdb")["note"].to_pylist() == ["PROFILE"] * 2
        ppa.export("new", db="team.duckdb")
    with pytest.raises(ppa.InputError, match="newer release"):
        ppa.import_("new")
