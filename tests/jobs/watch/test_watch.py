"""`ppa watch` around real processes."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import psutil
import pytest

import ppa
from conftest import ROOT, ok, run_ppa, write_photos
from training_jobs import fired, rows, train, until

WATCH = [sys.executable, "-m", "ppa", "watch"]
SCRIPT = """
import os, sys, time, torch
from torchvision import datasets, transforms as T

def photos():
    return datasets.ImageFolder("photos", T.Compose([T.Resize((32, 32)), T.ToTensor()]))

if __name__ == "__main__":
    model = torch.nn.Conv2d(3, 1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    loader = torch.utils.data.DataLoader(photos(), 8)
    while not os.path.exists("enough"):
        for images, _ in loader:
            model(images).sum().backward()
            optimizer.step()
    print("trained")
"""
FAKE_NVML = """
from types import SimpleNamespace as Row
class NVMLError(Exception): pass
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 3
def nvmlDeviceGetHandleByIndex(index):
    if index == 1: raise NVMLError  # as one that a cgroup hides
    return index
def nvmlDeviceGetUUID(handle): return f"GPU-{handle}"
def nvmlDeviceGetMemoryInfo(handle): return Row(used=10, total=40)
def nvmlDeviceGetUtilizationRates(handle):
    if handle: raise NVMLError
    return Row(gpu=83)
"""


def watcher_of(pid):
    def found():
        children = psutil.Process(pid).children()
        return next((it for it in children if "ppa.jobs.watch.watcher" in it.cmdline()), None)

    return until(found)


def row_count(table):
    return Path("ppa.duckdb").exists() and rows(f"SELECT count(*) FROM {table}")[0][0]


@pytest.mark.slow
def test_a_new_users_job_is_told_live_that_it_waits_and_the_commands_that_follow_run(tmp_path):
    write_photos(tmp_path / "photos", 80)
    Path("train.py").write_text(SCRIPT)
    Path("mine.py").write_text("def mine(job): return len(job.steps) > 5, 'Many.', 'Stop.'")
    flags = "--patience 1s --operators 2 --rule mine.py:mine --json-out job.json"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*WATCH, *flags.split(), "--", sys.executable, "train.py"], **pipes
    ) as job:
        try:
            until(lambda: row_count("alerts WHERE rule = 'input_bound'") and row_count("operators"))
            until(lambda: row_count("alerts WHERE rule = 'mine'"))
            assert ppa.diagnose().about.status == "running"
        finally:
            Path("enough").touch()
        printed, told = job.communicate()
    assert (job.returncode, printed) == (0, "trained\n")
    assert told.index("ppa: input_bound") < told.index("Time by phase") < told.index("System use")
    summary = json.loads(Path("job.json").read_text())
    assert (summary["status"], summary["exit_status"]) == ("finished", 0)
    assert any("conv" in it["operator"] for it in summary["operators"])
    assert {"cpu", "memory", "disk_read", "network_in"} <= {
        it["metric"] for it in summary["system"]
    }
    assert ("mine", "fired") in rows("SELECT rule, status FROM findings")
    assert rows("SELECT count(*) = max(step) + 1, count(*) % 10 FROM steps") == [(True, 0)]
    assert rows("SELECT step FROM steps WHERE NOT steady ORDER BY 1") == [(0,), (10,), (11,), (12,)]
    assert not Path("ppa.duckdb.spool").exists()

    profile, recommend = (shlex.split(it)[1:] for it in summary["commands"])
    assert profile == ["profile", "train.py:photos"]
    ok(*profile, "--budget", "5s", "--splits", "none")
    assert json.loads(ok(*recommend, "--json"))["best"]["samples_per_s"] > 0


def test_input_output_status_and_a_sitecustomize_pass_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    code = "import sys; print(input(), sys.argv[1:], 'torch' in sys.modules); sys.exit(7)"
    arguments = ["env", f"X={tmp_path}", "sh", "-c", 'PYTHONPATH="$PYTHONPATH:$X" exec "$@"', "-"]
    job = [*arguments, sys.executable, "-c", code, "--db", "--api-key", "hunter22"]
    done = run_ppa("watch", *job, input="typed")
    assert done.stdout == "customised\ntyped ['--db', '--api-key', 'hunter22'] False\n"
    assert (done.returncode, "No PyTorch step was seen" in done.stderr) == (7, True)
    assert rows("SELECT status, contains(options, 'hunter22') FROM runs") == [("failed", False)]
    assert rows("SELECT DISTINCT status FROM findings") == [("not_applicable",)]


COUNTS = """
import os, select, signal, sys
def say(word):
    os.write(1, word.encode() + os.linesep.encode())  # print can't be called from within itself
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: say(signal.Signals(number).name))
say("ready")
while not select.select([sys.stdin], [], [], 0.05)[0]:
    pass  # a signal that comes just before a wait is only acted on after it
signal.signal(signal.SIGTERM, signal.SIG_DFL)
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.slow
def test_each_signal_reaches_the_job_once_and_its_death_is_the_commands():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*WATCH, "--quiet", "--", sys.executable, "-c", COUNTS]
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        assert job.stdout.readline() == "ready\n"
        for send in (os.kill, os.killpg):
            for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):
                send(job.pid, number)
                assert job.stdout.readline() == f"{number.name}\n"
                time.sleep(0.6)
        assert job.communicate()[0] == ""
    assert job.returncode == -signal.SIGTERM
    assert rows("SELECT status FROM runs") == [("interrupted",)]


@pytest.mark.slow
def test_steps_survive_the_jobs_crash_even_inside_a_with_block():
    code = """import os, ppa, training_jobs
with ppa.watch():
    training_jobs.train(each=lambda step: step == 20 and os.kill(os.getpid(), 9))"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "tests", ROOT)))}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == -9
    until(lambda: row_count("findings"))
    assert rows("SELECT status, (SELECT count(*) FROM steps) FROM runs") == [("failed", 20)]


def test_the_job_outlasts_a_killed_watcher_and_a_held_results_file_loses_nothing(capsys):
    path = os.environ.get("PYTHONPATH")
    with ppa.watch() as watching:
        watcher_of(os.getpid()).kill()
        held = duckdb.connect("ppa.duckdb", read_only=True)
        train(12, step_s=0)
    held.close()
    assert "the watcher ended early" in capsys.readouterr().err
    assert (os.environ.get("PYTHONPATH"), "PPA_WATCH" in os.environ) == (path, False)
    assert ppa.diagnose(watching.run_id).pace.steps == 11
    for write in (False, True, False):
        assert ppa.sql("SELECT count(*) AS n FROM steps", write=write).to_pylist() == [{"n": 12}]


def test_gpus_are_read_through_nvml(tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text(FAKE_NVML)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with ppa.watch(interval="50ms", quiet=True):
        until(lambda: row_count("system_samples"))
    found = dict(rows("SELECT DISTINCT metric, value FROM system_samples WHERE metric ^@ 'gpu'"))
    memory = {f"gpu_memory{it}.{n}": v for it, v in (("", 10), ("_share", 25)) for n in range(2)}
    assert found == {"gpu.0": 83} | memory
    assert row_count("system_samples WHERE metric ^@ 'core.'")


@pytest.mark.slow
def test_two_nodes_under_torchrun_merge_on_one_clock_and_name_their_straggler():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
    script = [str(Path(__file__).parents[2] / "training_jobs.py"), "with_a_straggler"]
    torchrun = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run"]
    jobs = [
        subprocess.Popen(
            [
                *WATCH,
                "--quiet",
                "--node",
                f"n{n}",
                "--db",
                f"n{n}.duckdb",
                "--",
                *torchrun,
                "--nnodes=2",
                f"--node-rank={n}",
                *meeting,
                *script,
            ]
        )
        for n in range(2)
    ]
    assert [job.wait(280) for job in jobs] == [0, 0]
    assert "It lacks 1 rank" in ok("diagnose", "--db", "n1.duckdb")
    ppa.sql(
        "UPDATE _runs SET started_at = started_at + INTERVAL 1 HOUR", write=True, db="n1.duckdb"
    )

    run = json.loads(ok("merge", "n1.duckdb", "n0.duckdb", "--json"))["run"]
    offsets = rows(f"SELECT node, clock_offset_s FROM nodes WHERE run_id = '{run}' ORDER BY 1")
    assert offsets == [("n0", 0), ("n1", pytest.approx(3600, abs=0.05))]
    diagnosis = ppa.diagnose()
    assert (diagnosis.run_id, diagnosis.pace.steps) == (run, 39)
    assert "Rank 1 on n1 keeps the others waiting" in fired(diagnosis)["load_balancing"]
    assert "forward phase" in fired(diagnosis)["load_balancing"]


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("train.py", {}, "Put python before it"),
        ("touch ran", {"interval": "1ms"}, "`interval` must be 50ms"),
        ("touch ran", {"settings": "input_bound.share=1"}, "is not known"),
        ("touch ran", {"db": "no/such/file"}, "Name another `db`"),
    ],
)
def test_bad_input_is_refused_before_the_job_starts(command, options, message, tmp_path):
    with pytest.raises(ppa.InputError, match=message):
        ppa.watch(command, **options)
    assert list(tmp_path.iterdir()) == []


def test_a_summary_file_that_cant_be_written_is_refused_before_the_job_starts(tmp_path):
    done = run_ppa("watch", "--json-out", "no/such/file", "touch", "ran")
    assert (done.returncode, "can't be written" in done.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []
