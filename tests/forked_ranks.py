"""Runs scripts as the ranks of real jobs, forked from one process that has the frameworks imported.

Importing them takes several times as long as such a job. Each line of the input describes a job,
and is answered with its ranks' exit statuses.
"""

import functools
import gc
import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

import accelerate  # noqa: F401
import lightning  # noqa: F401
import pytest  # noqa: F401
import torch
import torch.distributed as dist
import transformers.trainer  # noqa: F401
from torch.optim.optimizer import register_optimizer_step_post_hook

import ppa
import ppa.pytorch.from_torch.convert
import ppa.pytorch.loader
from ppa.tuning import timing


def record_training(rank, kill_at):
    """Log each batch's labels, each optimiser step and each checkpoint. Die at a given batch."""
    log, losses = Path(f"rank{rank}.log").open("w", buffering=1), []  # noqa: SIM115
    cross_entropy, save = torch.nn.functional.cross_entropy, torch.save

    def logged_loss(logits, labels):
        if len(losses) == kill_at:
            if dist.is_initialized():
                dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        losses.append(print(labels.tolist(), file=log))
        return cross_entropy(logits, labels)

    def logged_save(*arguments, **options):
        print('"saved"', file=log)
        save(*arguments, **options)

    torch.nn.functional.cross_entropy, torch.save = logged_loss, logged_save
    register_optimizer_step_post_hook(lambda *_: print('"step"', file=log))


def run_rank(rank, folder, ranks, kill_at, tunes):
    os.chdir(folder)
    output = os.open(f"rank{rank}.out", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1), os.dup2(output, 2)
    signal.alarm(240)
    os.environ |= {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
    if ranks > 1:  # as torchrun would, but they meet through a file
        os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
        os.environ |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
        dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=ranks)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    record_training(rank, kill_at)
    if tunes:  # on so little data it would keep the DataLoader, after many rounds of timing
        timing.LoaderGain.is_enough, timing._MOST_ROUNDS = True, 2
        ppa.tune = functools.partial(ppa.tune, budget="1s")
    else:
        ppa.tune = lambda given, store: ppa.Loader(ppa.from_torch(given, quiet=True), workers=0)
    runpy.run_path("train.py", run_name="__main__")
    if ranks > 1:
        dist.barrier()


def fork_rank(rank, job):
    if child := os.fork():
        return child
    try:
        run_rank(rank, **job)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    gc.freeze()
    for job in map(json.loads, sys.stdin):
        Path(job["folder"], "meeting").unlink(missing_ok=True)
        children = [fork_rank(rank, job) for rank in range(job["ranks"])]
        print([os.waitstatus_to_exitcode(os.waitpid(it, 0)[1]) for it in children], flush=True)
