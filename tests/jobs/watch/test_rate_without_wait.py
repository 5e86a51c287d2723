"""The measured rate with no wait, and the loader's profile, from a job to its summary."""

import json
import random
import sys
from pathlib import Path

import pytest

import ppa
from conftest import ROOT, ok
from ppa.jobs.throughput import job_throughput
from ppa.jobs.timeline import JobTimeline, NodeTimeline, step_records
from training_jobs import fired, record, rows, run_torchrun, step_row

approx = pytest.approx
TIMED = {n for start in (10, 30, 50) for n in range(start, start + 4)}


def judged(step, **more):
    return ppa.diagnose(record(Path("ppa.duckdb").absolute(), steps=81, step=step, **more))


def crowded(_, number):
    """Batches of 32 take 400 ms while the workers have the cores, and 100 ms while they rest."""
    if number in TIMED:
        return {"pause": "timed", "forward_s": 0.031 + 0.002 * (-1) ** number}
    if number - 1 in TIMED:
        return {"pause": "untimed", "data_s": 9}
    return {"data_s": 0.2, "forward_s": 0.131}


def test_the_timed_steps_give_the_target_and_no_step_after_a_pause_is_a_stall():
    job = judged(crowded)
    assert (job.pace.samples_per_s, job.pace.data_share) == approx((80, 0.5))
    assert job.pace.target == approx(320)
    assert job.pace.interval_without_input_wait == approx((316.55, 323.49), abs=0.02)
    assert "step_outlier" not in fired(job)
    assert "320 with no wait (measured, 317–323)" in " ".join(ok("diagnose").split())


def test_without_a_pause_the_rate_is_called_predicted():
    job = judged(lambda *_: {"data_s": 0.2, "forward_s": 0.131})
    assert (job.pace.target, job.pace.interval_without_input_wait) == (approx(160), None)
    ppa.sql("UPDATE _ranks SET no_pause_reason = 'it rained'", write=True)
    assert "(predicted). The rate with no wait is not measured: it rained." in " ".join(
        ok("diagnose").split()
    )


def test_rare_work_and_updates_count_as_often_as_they_happen():
    """Of 76 steady steps, 18 update in 100 ms, 57 don't, in 91 ms, and one saves for 7.5 s."""

    def step(_, number):
        found = {"data_s": 0.2, "forward_s": 7.431 if number == 4 else 0.131}
        if number > 76:
            found = {"data_s": 0, "forward_s": 0.031, "pause": "timed"}
        found["optimizer_s"] = 0.009 * (number % 4 == 0 or number == 78)
        return found | {"wall_s": 0.06 + sum(it for key, it in found.items() if key != "pause")}

    expected_s = (18 * 0.1 + 57 * 0.091 + 7.5) / 76
    assert judged(step).pace.step_s_without_input_wait == approx(expected_s)


def test_ranks_in_step_go_at_the_pace_of_the_slowest():
    def step(rank, number):
        found = crowded(rank, number)
        slower = {"forward_s": found.get("forward_s", 0.03) + 0.05, "comm_s": 0.01}
        return found | (slower if rank else {"comm_s": 0.06})

    pace = judged(step, ranks=(0, 1)).pace
    assert (pace.target, bool(pace.interval_without_input_wait)) == (approx(400), True)


def test_intervals_hold_about_nine_times_in_ten():
    draws, held = random.Random(0), 0
    for _ in range(200):
        steps = [step_row(1, n, n, **crowded(0, n)) for n in range(60)]
        for it in steps:
            it |= {"rank": 0, "steady": not it.get("pause")}
            if it.get("pause") == "timed":
                it["wall_s"] = 0.001 + draws.gauss(0.1, 0.01)
        records = step_records(lambda name, steps=steps: [it.get(name) for it in steps])
        node = NodeTimeline("a", 1, [0], False, [], None)
        low, high = job_throughput(JobTimeline(records, [node], 60)).interval_without_input_wait
        held += low <= 320 <= high
    assert 172 <= held <= 196


SCRIPT = """
import time, torch

class Rows(torch.utils.data.Dataset):
    def __init__(self, trains):
        self.trains = trains
    def __len__(self):
        return 40 if self.trains else 20
    def __getitem__(self, index):
        if self.trains:
            time.sleep(0.05)
        else:
            time.sleep(0.05)
        return torch.rand(4)

if __name__ == "__main__":
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn"}
    for batch in torch.utils.data.DataLoader(Rows(True), **spawned):
        model(batch).sum().backward()
        optimizer.step()
    for batch in torch.utils.data.DataLoader(Rows(False)):
        model(batch)
"""


@pytest.mark.slow
def test_an_unchanged_script_with_spawned_workers_is_told_its_rate_and_its_line(capsys):
    Path("train.py").write_text(SCRIPT)
    ppa.watch([sys.executable, "train.py"])
    named = "time goes to: Rows.__getitem__ at train.py:11"
    ok("report", "-o", "job.html")
    for text in (capsys.readouterr().err, ok("diagnose"), Path("job.html").read_text()):
        assert "(measured, " in " ".join(text.split())
        assert named in " ".join(text.split())
    profile = json.loads(ok("diagnose", "--json"))["loader_profile"]
    assert [(it["mode"], it["line"]) for it in profile if it["share"] > 0.5] == [
        ("train", 11),
        ("eval", 13),
    ]
    assert not Path("ppa.duckdb.spool").exists()


@pytest.mark.slow
def test_ranks_pause_together_though_only_one_has_a_slow_loader():
    script = [str(ROOT / "tests/training_jobs.py"), "with_a_slow_loader"]
    with ppa.watch(quiet=True) as watching:
        assert run_torchrun(2, *script).returncode == 0
    timed = rows("SELECT list(step ORDER BY step) FROM steps WHERE pause = 'timed' GROUP BY rank")
    assert timed == [([5, 6, 12, 13, 26, 27],)] * 2
    assert watching.diagnosis.pace.interval_without_input_wait
