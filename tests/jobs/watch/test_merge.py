"""Merging the runs of a job's nodes."""

import random

import pytest

import ppa
from planted import plant
from training_jobs import record, rows

approx = pytest.approx


@pytest.fixture
def db(tmp_path):
    return tmp_path / "ppa.duckdb"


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
