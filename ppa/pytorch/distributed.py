"""Which rank this is, and how many share its machine."""

import os
from typing import NamedTuple

import torch

from ppa.errors import InputError, require_int


class RankInfo(NamedTuple):
    """This process's place among those that share the samples."""

    rank: int = 0
    world_size: int = 1


class UnknownRankError(InputError):
    """A launcher has said that there are several ranks, but not yet which one this is."""


def _joined() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _told(*variables: str) -> int | None:
    """The first of these environment variables that holds a number."""
    values = (os.environ.get(name, "").strip() for name in variables)
    return next((int(value) for value in values if value.isdigit()), None)


def _rank_by_launcher(world_size: int) -> int:
    """torchrun sets RANK. Lightning's own launcher sets only LOCAL_RANK and NODE_RANK."""
    if (rank := _told("RANK")) is not None:
        return rank
    local, node = _told("LOCAL_RANK"), _told("NODE_RANK", "GROUP_RANK")
    if local is not None and node is not None and (not node or _told("LOCAL_WORLD_SIZE")):
        return node * (_told("LOCAL_WORLD_SIZE") or 0) + local
    if (rank := _told("SLURM_PROCID", "OMPI_COMM_WORLD_RANK")) is not None:
        return rank
    if local is not None and node is None:
        return local
    raise UnknownRankError(
        f"WORLD_SIZE is {world_size}, but nothing says which rank this is. Set RANK, call "
        "torch.distributed.init_process_group first, or pass rank and world_size."
    )


def resolve_ranks(rank: int | None = None, world_size: int | None = None) -> RankInfo:
    """What is not given comes from the process group, or before there is one from the launcher."""
    launched = _told("WORLD_SIZE") or 1
    if world_size is None:
        world_size = torch.distributed.get_world_size() if _joined() else launched
    world_size = require_int("world_size", world_size)
    if rank is None and world_size > 1 and _joined():
        rank = torch.distributed.get_rank()
    elif rank is None and world_size > 1 and launched > 1:
        rank = _rank_by_launcher(launched)
    elif rank is None:
        rank = (_told("RANK") or 0) if world_size > 1 else 0
    if require_int("rank", rank, least=0) >= world_size:
        raise InputError(f"rank must be below world_size, which is {world_size}, not {rank}.")
    return RankInfo(int(rank), world_size)


def local_world_size() -> int:
    """How many ranks are on this machine: as torchrun says, or else one for each GPU."""
    if ranks := _told("LOCAL_WORLD_SIZE"):
        return ranks
    everywhere = torch.distributed.get_world_size() if _joined() else _told("WORLD_SIZE") or 1
    return min(everywhere, torch.cuda.device_count() or everywhere) if everywhere > 1 else 1
