"""Running one rank: joining the process group, within its share of the machine."""

import contextlib
import datetime
import gc
import os
import resource
import sys
from collections.abc import Iterator

import psutil
import torch
import torch.distributed as dist

# Imported later, as DDP would, it keeps the group as a default argument. gloo's threads then
# outlive `destroy_process_group`, and one that wakes while Python exits aborts the process.
import torch.distributed.nn

from ppa import machine
from ppa.errors import InputError
from ppa.jobs.ranks.task import RankTask, ReportFn

COLLECTIVE_TIMEOUT = datetime.timedelta(hours=1)


@contextlib.contextmanager
def _resource_limits(local_ranks: int, on_gpu: bool) -> Iterator[None]:
    """Limit a rank to its share of cores and RAM, so that too much memory raises, not kills."""
    threads, limits = torch.get_num_threads(), resource.getrlimit(resource.RLIMIT_DATA)
    torch.set_num_threads(max(machine.usable_cpus() // local_ranks, 1))
    if psutil.LINUX and not on_gpu and limits[0] == resource.RLIM_INFINITY:
        share = int(0.9 * machine.usable_ram_bytes() / local_ranks)
        most = psutil.Process().memory_info().data + share
        resource.setrlimit(resource.RLIMIT_DATA, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        torch.set_num_threads(threads)


def run_as_rank(task: RankTask, report: ReportFn, init_method: str = "env://") -> None:
    """Run the task as the rank that torchrun's variables name."""
    rank, world, local, here = (
        int(os.environ[it]) for it in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    if dist.is_initialized():
        raise InputError("this process is in a group already. Call ppa before making one.")
    device = torch.device("cuda", local) if task.on_gpu else torch.device("cpu")
    if task.on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if task.on_gpu else "gloo", init_method, COLLECTIVE_TIMEOUT, world, rank
    )
    with _resource_limits(here, task.on_gpu), contextlib.redirect_stdout(sys.stderr):
        task.work(device, report if rank == 0 else lambda *_: None)
    gc.collect()  # the models hold the group too
    dist.destroy_process_group()
