"""A write that fails is one clear error, loses nothing, and leaves nothing in the way."""

import contextlib
import json
import os
import resource
import shutil
import sys
from pathlib import Path

import duckdb
import pytest

import ppa
from conftest import ROOT, files_of, with_small_tmpfs
from devices import constant_time_profile
from planted import plant
from ppa.jobs.watch.hooks.jsonl_writer import JsonlWriter
from ppa.progress import Progress
from ppa.results.recorder import RunWriter
from ppa.results.spool import RowSpool
from ppa.sources.demo.folder import write_demo
from training_jobs import record, rows

RELEASED = ROOT / "tests" / "fixtures" / "0.1" / "results.duckdb"


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def save_run(db, name):
    RunWriter(db, "forecast").save(name, {"padding": "x" * 30_000})


def names(db):
    return [name for (name,) in rows("SELECT name FROM runs ORDER BY started_at", db)]


@pytest.mark.parametrize("size", [0, 5_000, 13_000, 100_000, 300_000])
def test_a_results_file_that_could_not_be_made_leaves_nothing(tmp_path, size):
    db = tmp_path / "ppa.duckdb"
    said = "ppa.duckdb can't be written: File too large. Make room"
    with pytest.raises(ppa.Error, match=said), files_limited_to(size):
        save_run(db, "first")
    assert os.listdir() == []
    save_run(db, "second")
    assert names(db) == ["second"]


@pytest.mark.parametrize("size", [0, 1_000, 20_000])
@pytest.mark.parametrize("migrated", [False, True])
def test_a_failed_save_or_migration_loses_no_earlier_run(tmp_path, size, migrated):
    db = Path(shutil.copyfile(RELEASED, tmp_path / "ppa.duckdb"))
    before = names(db)
    if migrated:
        ppa.sql("SELECT 1", write=True)
    with pytest.raises(ppa.Error, match="can't be written"), files_limited_to(size):
        save_run(db, "first")
    assert names(db) == before
    save_run(db, "second")
    assert names(db) == [*before, "second"]


_ON_A_DISK_THAT_FILLS = """
import os, shutil, sys, ppa
from pathlib import Path
from ppa.results.recorder import RunWriter
db, filler, saved = Path(sys.argv[1], "ppa.duckdb"), Path(sys.argv[1], "filler"), []
for room in (0, 8, 40, 200, 700, 1500, 4000, 0, 8, 40, 300, 600):
    filler.write_bytes(bytes(shutil.disk_usage(db.parent).free - 1024 * room))
    try:
        RunWriter(db, "forecast").save(name := str(len(saved)), {"padding": "x" * 20_000})
        saved.append(name)
    except ppa.Error as error:
        print(error)
    filler.unlink()
RunWriter(db, "forecast").save("last", {})
found = ppa.sql("SELECT name FROM runs ORDER BY started_at", db=db)["name"].to_pylist()
assert found == [*saved, "last"], (found, saved)
assert os.listdir(db.parent) == [db.name], os.listdir(db.parent)
"""


def test_on_a_disk_that_fills_each_save_is_kept_or_reported(tmp_path):
    done = with_small_tmpfs(tmp_path, "24m", sys.executable, "-c", _ON_A_DISK_THAT_FILLS, tmp_path)
    assert done.returncode == 0, done.stderr
    (said,) = set(done.stdout.splitlines())
    assert "No space left on device. Make room" in said


def test_a_database_with_nothing_in_it_is_a_new_results_file(tmp_path):
    duckdb.connect(db := tmp_path / "ppa.duckdb").close()
    with pytest.raises(ppa.InputError, match="holds no results yet"):
        names(db)
    save_run(db, "first")
    assert names(db) == ["first"]


def test_a_failed_write_to_the_spool_leaves_no_entry(tmp_path):
    save_run(db := tmp_path / "ppa.duckdb", "first")
    with duckdb.connect(db, read_only=True):
        with pytest.raises(ppa.Error, match="Make room"), files_limited_to(100):
            save_run(db, "second")
        assert os.listdir(RowSpool(db).folder) == []
        save_run(db, "third")
    assert names(db) == ["first", "third"]


def test_a_torn_row_of_a_watched_job_does_not_spoil_the_next(tmp_path):
    stream = JsonlWriter(str(tmp_path), "_alerts")
    with pytest.raises(OSError, match="too large"), files_limited_to(10):
        stream.add({"message": "lost"})
    stream.add({"message": "kept"})
    stream.close()
    texts = [path.read_text() for path in sorted(tmp_path.iterdir())]
    assert texts == ['{"message"', '{"message":"kept"}\n']


def _report():
    plant(Path("ppa.duckdb").resolve(), rounds=2)
    return lambda: ppa.report(out="out/report.html")


def _export(kind):
    record(Path("ppa.duckdb").resolve(), steps=20)
    return lambda: ppa.export(out="out/runs", format=kind)


def _trace():
    events = [
        {"ph": "X", "cat": "cpu_op", "name": name, "ts": 10 * n, "dur": 9, "pid": 1, "tid": 1}
        for n, name in enumerate(["ProfilerStep#1", "ProfilerStep#2"])
    ]
    Path("trace.json").write_text(json.dumps(events))
    ppa.sql("SELECT 1", write=True)
    return lambda: ppa.trace("trace.json", db="ppa.duckdb")


OUTPUTS = {
    "report": _report,
    "export": lambda: _export("parquet"),
    "chrome trace": lambda: _export("chrome"),
    "trace": _trace,
    "device profile": lambda: lambda: constant_time_profile(1, 1).write(Path("out/device.json")),
    "demo": lambda: lambda: write_demo("images", Path("out"), False, Progress()),
}


@pytest.mark.parametrize("output", OUTPUTS)
def test_an_output_that_failed_is_written_at_the_next_try(output):
    write = OUTPUTS[output]()
    os.mkdir("out")
    with pytest.raises(ppa.Error, match="can't be written: File too large"), files_limited_to(50):
        write()
    assert os.listdir("out") == []
    write()
    assert os.listdir("out") or names("ppa.duckdb") == ["trace.json"]
    if output == "report":  # the one that replaces an earlier output, which a failure must leave
        before = files_of("out")
        with pytest.raises(ppa.Error, match="can't be written"), files_limited_to(50):
            write()
        assert files_of("out") == before
