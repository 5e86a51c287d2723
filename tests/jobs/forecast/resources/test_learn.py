"""`ppa learn`, on real ranks."""

import json
import shlex
import signal
import subprocess
import sys
import time

import pytest

import ppa
from conftest import ok
from ppa import machine
from ppa.jobs.forecast.resources import generated_models

approx = pytest.approx


@pytest.mark.slow
@pytest.mark.skipif(machine.usable_cpus() < 2 or sys.platform != "linux", reason="needs two ranks")
def test_collecting_on_real_ranks_resumes_after_ctrl_c(tmp_path):
    command = shlex.split("learn --adapt bundled --method p2p --models 5 --duration 50ms")
    with subprocess.Popen([sys.executable, "-m", "ppa", *command]) as process:
        while process.poll() is None and not (
            (tmp_path / "ppa.duckdb").exists() and len(ppa.sql("FROM bursts"))
        ):
            time.sleep(0.2)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    done = len(ppa.sql("FROM bursts")) // 4
    found = json.loads(ok(*command, "--json"))
    assert (found["models"], found["collected"], found["setting"]["method"]) == (5, 5 - done, "p2p")
    assert [it["status"] for it in ppa.runs()] == ["finished", "interrupted"]
    query = """SELECT burst_ms * amount / 1000 AS bytes FROM bursts
        WHERE resource = 'sent' AND number = 4"""
    gradients = sum(it.nbytes for it in generated_models.generate_model(4)[0].parameters())
    assert ppa.sql(query).to_pylist() == [{"bytes": approx(gradients, rel=0.3)}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 999}, "would share"),
        ({"models": 2}, "at least 4"),
        ({"adapt": "nowhere.json"}, "Make one with `ppa.learn`"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(options, message):
    with pytest.raises(ppa.InputError, match=message):
        ppa.learn(**{"ranks": 1} | options)
