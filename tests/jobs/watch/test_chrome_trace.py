"""Exporting a watched job in Chrome's trace format."""

import json
from pathlib import Path

import pytest

import ppa
from conftest import ok
from training_jobs import record


def test_a_chrome_trace_nests_phases_in_steps_and_has_the_counters(tmp_path):
    db = tmp_path / "ppa.duckdb"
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
