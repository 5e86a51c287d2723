"""The work that a group of ranks is given, and how many ranks the machine has room for."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ppa import machine
from ppa.errors import InputError
from ppa.tabular import Row
from ppa.units import format_count

UPDATE_METHODS = ("allreduce", "p2p")

ReportFn = Callable[[str, Row], None]
"""Takes a message's kind and its row. Only rank 0's messages are passed on."""


class RankTask(NamedTuple):
    """A function for every rank of a group to run, with the number of ranks and their device."""

    work: Callable[[Any, ReportFn], None]
    """Each rank calls it with its torch device, once the group has met."""
    ranks: int
    on_gpu: bool
    to_save_memory: str
    """What to advise if the kernel kills a rank."""


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_secondary_rank() -> bool:
    """Whether torchrun started this process as a rank that neither saves nor prints."""
    return under_torchrun() and int(os.environ["RANK"]) > 0


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def rank_capacity() -> dict[str, Any]:
    """How many ranks can each have a GPU or a core of their own, and whether they get GPUs."""
    gpus = gpu_count()
    most = gpus or machine.usable_cpus()
    if under_torchrun():
        if (here := int(os.environ["LOCAL_WORLD_SIZE"])) > most:
            raise InputError(
                f"{here} ranks would share {format_count(most, 'GPU' if gpus else 'core')}, which "
                f"says nothing of scaling. Pass torchrun --nproc-per-node {most}."
            )
        most = int(os.environ["WORLD_SIZE"])
    return {"most_ranks": most, "on_gpu": bool(gpus)}


def device_name(device: Any) -> str:
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else machine.cpu_model()
