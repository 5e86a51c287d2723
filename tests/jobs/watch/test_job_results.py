"""Watched jobs in the results file: the join, the spool, merging and export."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppa
from conftest import ok
from planted import plant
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


def node(db, rank, step_s=5, **more):
    def step(_, number):
        return {"comm_s": 0.01, "forward_s": step_s + random.Random(number).random()}

    return record(db, ranks=[rank], world_size=2, node=f"n{rank}", step=step, steps=200, **more)


def test_merging_corrects_offset_and_drift(db):
    first = node(db, 0, started_at="2030-01-01T00:00:00")
    second = node(db, 1, started_at="2030-01-01T00:01:00", clock=lambda s: 3 + s * (1 + 1e-4))
    run = ppa.merge(second, first).run_id
    own = f"run_id = '{run}'"
    gaps = f"SELECT max(started_s) - min(started_s) FROM steps WHERE {own} GROUP BY step"
    assert max(rows(gaps))[0] < 0.001
    offsets = rows(f"SELECT clock_offset_s FROM nodes WHERE {own} ORDER BY node")
    assert offsets == [(0,), (approx(63, abs=0.01),)]
    assert rows(f"SELECT count(DISTINCT node) FROM system_samples WHERE {own}") == [(2,)]


def test_runs_that_are_not_one_job_are_not_merged(db):
    first, profile = node(db, 0), plant(db, rounds=1).run_id
    for other, message in [
        (node(db, 0), "both have rank 0"),
        (node(db, 1, step_s=6), "do not keep time"),
        (record(db), "world sizes differ"),
        (profile, "needs a watched job"),
    ]:
        with pytest.raises(ppa.InputError, match=message):
            ppa.merge(first, other)
    assert len(ppa.runs()) == 5
    with pytest.raises(ppa.InputError, match="needs a profile"):
        ppa.recommend(first)


def test_a_job_moves_to_another_results_file_whole(db):
    run = record(db, status="running")
    ppa.export("out", run)
    for _ in range(2):
        ppa.import_("out", db="other.duckdb")
    moved, own = (ppa.diagnose(db=it).to_dict() | {"commands": []} for it in ("other.duckdb", db))
    assert (moved["steps"], moved["findings"]) == (own["steps"], own["findings"])


def test_a_chrome_trace_nests_phases_in_steps_and_has_the_counters(db):
    record(db, steps=20, ranks=(0, 1), step=lambda _, n: {"comm_s": 0.0012345678 * (n + 1)})
    ok("export", "--format", "chrome", "-o", "trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    spans = [it for it in events if it["ph"] == "X"]
    assert len(spans) == 2 * 20 * 6
    for step, *phases in zip(*[iter(spans)] * 6, strict=True):
        edges = [step["ts"], *(t for it in phases for t in (it["ts"], it["ts"] + it["dur"]))]
        assert [it["name"] for it in phases] == ["data", "forward", "backward", "comm", "optimizer"]
        assert edges == sorted(edges)
        assert edges[-1] == step["ts"] + step["dur"]
    assert {"core.7", "gpu.0", "memory"} <= {it["name"] for it in events if it["ph"] == "C"}
    with pytest.raises(ppa.InputError, match="exists already"):
        ppa.export("trace.json", format="chrome")
