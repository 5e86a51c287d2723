"""The results file: its views, its lock and spool, and its migrations."""

import contextlib
import shutil
import subprocess
import sys
from dataclasses import replace

import duckdb
import pytest
import scipy.stats

import ppa
from planted import plant
from ppa.profiling.options import ProfileOptions
from ppa.profiling.run_log import ProfileRunLog
from ppa.results import database, schema

PUBLIC = {
    "runs": "run_id, kind, name, started_at, cpu_model, cpus, versions",
    "stages": "run_id, stage, kind, random, cpu_us, bytes_out",
    "trials": "run_id, strategy_id, split, codec, workers, executor, shard_bytes, shuffle, "
    "batch_size, cache, cpus_limit, disk_limit, emulated, samples_per_s, disk_bytes",
    "strategies": "run_id, strategy_id, split, codec, workers, executor, cache, samples_per_s, "
    "low, high, bytes_per_sample, build_s, storage_per_s, decode_per_s, augment_per_s",
    "findings": "run_id, rule, status, message, remedy",
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("original") / "ppa.duckdb", rounds=2)


@pytest.fixture
def run(original, tmp_path):
    shutil.copy(original.db, db := tmp_path / "ppa.duckdb")
    return replace(original, db=db)


def count(view):
    return ppa.sql(f"SELECT count(*) AS n FROM {view}")["n"][0].as_py()


@contextlib.contextmanager
def held_by_another_process(path):
    code = "import duckdb, sys; c = duckdb.connect(sys.argv[1], True); print(flush=True); input()"
    command = [sys.executable, "-c", code, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        try:
            yield
        finally:
            holder.communicate(b"\n")


def test_every_public_column_can_be_selected_unquoted(run):
    views = ppa.sql("SELECT view_name FROM duckdb_views() WHERE NOT internal")["view_name"]
    with database.open_for_reading(run.db) as connection:
        for view in [name for name in views.to_pylist() if not name.startswith("_")]:
            columns = connection.sql(f"FROM {view}").to_arrow_table().column_names
            assert connection.sql(f"SELECT {', '.join(columns)} FROM {view}").columns == columns
            assert view not in PUBLIC or set(PUBLIC[view].split(", ")) <= set(columns)
    assert set(PUBLIC) <= set(views.to_pylist())


def test_the_views_intervals_are_pythons(run):
    row = next(r for r in run.strategies if (r["strategy_id"], r["cache"]) == ("resize/w2", "warm"))
    best = ppa.recommend(run).best
    assert (row["low"], row["high"]) == pytest.approx((best.low, best.high), rel=1e-5)


def test_the_views_table_of_students_t_is_scipys(run):
    margins = ppa.sql("SELECT _margin(n, sqrt(n)) AS t FROM range(2, 200) AS counts(n) ORDER BY n")
    expected = scipy.stats.t.ppf(0.95, range(1, 199))
    assert margins["t"].to_pylist() == pytest.approx(expected, rel=0.002)


def test_a_held_lock_loses_no_trial(run, pipeline, tmp_path):
    options = ProfileOptions.of(pipeline, budget="1s", batch_size=4, seed=0)
    with held_by_another_process(run.db):
        log = ProfileRunLog(run.db, "profile", pipeline, options)
        with log.running(*run.stages, *run.splits, *run.trials, source_samples=9, sampled=9):
            assert log.read().trials == run.trials
        assert count("trials") == 2 * len(run.trials)
        assert ppa.recommend().run.run_id == log.read().run_id != run.run_id
    ppa.sql("SELECT 1", write=True)
    assert [path.name for path in tmp_path.iterdir()] == ["ppa.duckdb"]
    assert count("trials") == 2 * len(run.trials)


def test_an_older_file_is_read_unchanged_and_migrated_by_a_writer(run, monkeypatch):
    later = (*schema.MIGRATIONS, "ALTER TABLE _runs ADD COLUMN note TEXT DEFAULT 'new'")
    monkeypatch.setattr(schema, "MIGRATIONS", later)
    before = run.db.read_bytes()
    assert ppa.sql("SELECT note FROM runs").to_pylist() == [{"note": "new"}]
    assert run.db.read_bytes() == before
    ppa.sql("SELECT 1", write=True)
    assert count("trials") == len(run.trials)
    monkeypatch.setattr(schema, "MIGRATIONS", later[:-1])
    with pytest.raises(ppa.InputError, match=r"newer release.*Upgrade ppa"):
        ppa.runs()


def test_a_migration_that_fails_leaves_the_file_as_it_was(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, "DELETE FROM _trials; FROM nil"))
        with pytest.raises(duckdb.Error):
            ppa.sql("SELECT 1", write=True)
    assert count("trials") == len(run.trials)


def test_a_file_that_is_not_ours_is_refused_and_untouched(tmp_path):
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    duckdb.connect(tmp_path / "other.duckdb").execute("CREATE TABLE t (x INT)").close()
    for path in (tmp_path / "notes.csv", tmp_path / "other.duckdb"):
        before = path.read_bytes()
        with pytest.raises(ppa.InputError, match="not a ppa results file"):
            plant(path)
        assert path.read_bytes() == before


def test_the_environment_names_the_file(run, monkeypatch):
    monkeypatch.setenv("PPA_DB", "elsewhere.duckdb")
    with pytest.raises(ppa.InputError, match=r"elsewhere.duckdb holds no results yet"):
        ppa.runs()


@pytest.mark.parametrize("read_only", [False, True])
def test_a_connection_of_the_same_process_counts_as_a_holder(run, read_only):
    other = database.open_for_reading if not read_only else database.open_for_writing
    held = duckdb.connect(f"duckdb:{run.db}", read_only=read_only)
    with held, pytest.raises(database.DatabaseBusyError), other(run.db, patience_s=0):
        pass
