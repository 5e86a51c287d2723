"""Training jobs with planted faults: real ones, and records of those that need a GPU."""

import contextlib
import datetime
import gc
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch

import ppa
from ppa import machine
from ppa.jobs.watch.hooks import installer
from ppa.jobs.watch.hooks.jsonl_writer import JsonlWriter
from ppa.results.recorder import record_rows, save_rows
from ppa.results.records import BaseRunRecord
from ppa.results.spool import RowSpool


class Pause(torch.nn.Module):
    """A model that sleeps, like a device whose time does not depend on the machine's load."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.inner = seconds, torch.nn.Linear(4, 1)

    def forward(self, batch):
        time.sleep(self.seconds)
        return self.inner(batch)


class Numbers(torch.utils.data.Dataset):
    """A dataset of batches of eight, which calls `work` once for each batch."""

    def __init__(self, batches, work=lambda: None):
        self.batches, self.work = batches, work

    def __len__(self):
        return 8 * self.batches

    def __getitem__(self, index):
        if index % 8 == 0:
            self.work()
        return torch.full((4,), index / 1000)


def train(
    steps=30, *, load=lambda: None, step_s=0.02, each=lambda step: None, model=None, **loader
):
    model = model or Pause(step_s)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(torch.utils.data.DataLoader(Numbers(steps, load), 8, **loader)):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        each(step)


@contextlib.contextmanager
def hooked(table="_steps", pause_s=30):
    """A watch's hooks alone. The list that it gives has the table's rows once the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"folder": folder, "origin": time.monotonic(), "operators": 0}
        installed, found = installer.install(json.dumps(settings | {"pause_s": pause_s})), []
        try:
            yield found
        finally:
            installed.remove()
        for file in sorted(Path(folder).glob(f"{table}.*")):
            found += [SimpleNamespace(**json.loads(line)) for line in file.read_text().splitlines()]


def statuses(diagnosis):
    return {finding.rule: finding.status for finding in diagnosis.findings}


def fired(diagnosis):
    return {it.rule: it.message for it in diagnosis.findings if it.status == "fired"}


def rows(query, db=None):
    return [tuple(row.values()) for row in ppa.sql(query, db=db).to_pylist()]


def step_row(pid, step, started_s, data_s=0.001, comm_s=0.0, forward_s=0.03, **more):
    seconds = {"data_s": data_s, "forward_s": forward_s, "backward_s": 0.06, "comm_s": comm_s}
    seconds["optimizer_s"] = 0.009
    ends_us = [round(1e6 * end) for end in itertools.accumulate(seconds.values())]
    row = {"pid": pid, "step": step, "train_step": step, "mode": "train", "samples": 32, "gc_s": 0}
    row |= {"new_pass": False, "profiled": False, "workers": 4, "pinned": True, "phases": "dfbcu"}
    row |= {"started_s": started_s, "wall_s": sum(seconds.values()), "ends_us": ends_us}
    return row | seconds | more


def record(
    db,
    *,
    steps=300,
    gpus=1,
    ranks=(0,),
    world_size=None,
    node="a",
    name="job",
    start_s=1.0,
    step=lambda rank, number: {},
    reading=lambda at_s: {},
    clock=lambda at_s: at_s,
    **about,
):
    """Save a healthy job on 8 cores, with changes from `step` and `reading`, and a spare GPU."""
    about = machine.new_run_metadata() | {"host": node, "status": "finished"} | about
    (folder := RowSpool(db).folder / about["run_id"]).mkdir(parents=True)
    (folder / "node").write_text(node)
    streams = {
        it: JsonlWriter(str(folder), f"_{it}") for it in ("nodes", "ranks", "steps", "readings")
    }
    streams["nodes"].add({"cpus": 8, "gpus": [f"GPU-{n}" for n in range(gpus + 1)]})
    for rank in ranks:
        own = {"pid": rank + 1, "step": 0, "rank": rank, "world_size": world_size or len(ranks)}
        streams["ranks"].add(own | {"gpus": list(map(str, range(gpus))), "dataset": name})
        now_s = start_s
        for number in range(steps):
            streams["steps"].add(
                row := step_row(rank + 1, number, clock(now_s), **step(rank, number))
            )
            now_s += row["wall_s"]
    noise = random.Random(0)
    for tick in range(1, int(2 * now_s) + 1):
        healthy = {
            "at_s": clock(tick / 2),
            "seconds": 0.5,
            "cores": [95] + [30] * 7,
            "cpu": 38,
            "busiest_core": 95,
            "io_wait": 1,
            "core_io_wait": 4,
            "steal": 0,
            "disk_read": 1e8,
            "disk_write": 0,
            "memory": 8e9 + noise.gauss(0, 5e7),
            "mapped_files": 1e9,
            "gpu": [noise.uniform(90, 100) for _ in range(gpus)],
            "gpu_memory": [3e10] * gpus,
            "gpu_memory_share": [75] * gpus,
        } | reading(tick / 2)
        streams["readings"].add({k: [*v, 0] if "gpu" in k else v for k, v in healthy.items()})
    (folder / "ended").touch()
    options = json.dumps({"command": name, "interval_s": 0.5, "settings": {}})
    run = BaseRunRecord(kind="watch", name=name, elapsed_s=now_s, options=options, cpus=8, **about)
    save_rows(db, record_rows(run.run_id, run))
    return run.run_id


def run_torchrun(ranks, *command):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*torchrun, *loopback, *command], env=env, capture_output=True, text=True, timeout=280
    )


def until(condition):
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def with_a_straggler():
    import torch.distributed.nn  # first, for the reason in ppa/jobs/ranks/process_group.py

    torch.distributed.init_process_group("gloo")
    late = torch.distributed.get_rank() == 1
    train(40, model=torch.nn.parallel.DistributedDataParallel(Pause(0.08 if late else 0.02)))
    gc.collect()
    torch.distributed.destroy_process_group()


def with_a_slow_loader():
    import torch.distributed.nn

    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    load_s = 0.1 * torch.distributed.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(Pause(0.01))
    train(30, load=lambda: time.sleep(load_s), model=model, num_workers=1)
    del model
    gc.collect()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
