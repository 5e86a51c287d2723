"""Watched jobs in the results file: the join of steps and readings, the spool, and export."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppa
from ppa.jobs.watch.hooks import jsonl_writer
from ppa.results.spool import RowSpool
from training_jobs import record, rows, step_row

approx = pytest.approx


@pytest.fixture
def db(tmp_path):
    return tmp_path / "ppa.duckdb"


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_the_join_weighs_each_phase_by_its_overlap(tmp_path_factory, seed):
    db, draw = tmp_path_factory.mktemp("join") / "ppa.duckdb", random.Random(seed).uniform
    run = record(
        db, steps=12, step=lambda *_: {"data_s": draw(0, 1.7)}, reading=lambda s: {"cpu": s}
    )
    spans = rows("SELECT step, phase, started_s, ended_s FROM phases", db)
    ticks = [tick for (tick,) in rows("SELECT at_s FROM system_samples WHERE metric = 'cpu'", db)]
    shared = {
        (tick, step, phase): seconds
        for tick in ticks
        for step, phase, start, end in spans
        if (seconds := min(end, tick) - max(start, tick - 0.5)) > 0
    }
    found = rows("SELECT at_s, step, phase, overlap_s FROM sample_phases", db)
    assert {row[:3]: row[3] for row in found} == approx(shared)

    own = [(tick, seconds) for (tick, step, _), seconds in shared.items() if step == 5]
    mean = sum(tick * seconds for tick, seconds in own) / sum(seconds for _, seconds in own)
    assert rows("SELECT value FROM step_system WHERE step = 5 AND metric = 'cpu'", db) == [
        (approx(mean),)
    ]
    waited = sum(it for (tick, _, phase), it in shared.items() if phase == "data" and 2 < tick <= 4)
    during = dict(rows(f"SELECT phase, share FROM phases_during('{run}', 2, 4)", db))
    assert during["data"] == approx(waited / 2)


def test_a_running_jobs_rows_are_added_once_whenever_they_are_read(db, monkeypatch):
    run = record(db, steps=1, status="running")
    (folder := RowSpool(db).folder / run).mkdir(parents=True)
    (folder / "node").write_text("a")
    monkeypatch.setattr(jsonl_writer, "SEGMENT_BYTES", 1000)
    writer, choose = jsonl_writer.JsonlWriter(str(folder), "_steps"), random.Random(0).choice
    for number in range(1, 12):
        writer.add(step_row(1, number, number))
        counted = ppa.sql("SELECT count(*) AS n FROM steps", write=choose([False, True]))
        assert counted.to_pylist() == [{"n": number + 1}]
    with max(folder.glob("_steps.*")).open("ab") as file:
        file.write(b'\0\0\0\n{"pid": 1, "st')  # as after a power cut
    ppa.sql("SELECT 1", write=True)
    assert (len(list(folder.glob("_steps.*"))), rows("SELECT count(*) FROM steps")) == (1, [(12,)])


def test_a_restarted_ranks_steps_are_numbered_on(db):
    run = record(db, steps=5)
    for table, more in (("_ranks", ""), ("_steps", ", started_s + 9 AS started_s")):
        ppa.sql(f"INSERT INTO {table} SELECT * REPLACE (0 AS pid{more}) FROM {table}", write=True)
    assert rows("SELECT list(step ORDER BY started_s) FROM steps") == [(list(range(10)),)]
    assert ppa.diagnose(run).pace.steps == 8


def test_a_job_moves_to_another_results_file_whole(db):
    run = record(db, status="running")
    ppa.export("out", run)
    for _ in range(2):
        ppa.import_("out", db="other.duckdb")
    moved, own = (ppa.diagnose(db=it).to_dict() | {"commands": []} for it in ("other.duckdb", db))
    assert (moved["steps"], moved["findings"]) == (own["steps"], own["findings"])
