"""Finds this process's rank and world size, from torch.distributed or the launcher's variables."""

import os
from typing import NamedTuple

import torch

from ppa.errors import InputError, require_int


class RankInfo(NamedTuple):
    """This process's rank, and the number of ranks that share the samples."""

    rank: int = 0
    world_size: int = 1


class UnknownRankError(InputError):
    """A launcher has said that there are several ranks, but not yet which one this is."""


def _in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _env_int(*variables: str) -> int | None:
    """The first of these environment variables that holds a number."""
    values = (os.environ.get(name, "").strip() for name in variables)
    return next((int(value) for value in values if value.isdigit()), None)


def _world_size() -> int:
    in_group = _in_process_group()
    return torch.distributed.get_world_size() if in_group else _env_int("WORLD_SIZE") or 1


def _rank_by_launcher() -> int:
    """The rank by the environment. Lightning's launcher sets only LOCAL_RANK and NODE_RANK."""
    if (rank := _env_int("RANK")) is not None:
        return rank
    if (world_size := _world_size()) == 1:
        return 0
    local, node = _env_int("LOCAL_RANK"), _env_int("NODE_RANK", "GROUP_RANK")
    if local is not None and node is not None and (not node or _env_int("LOCAL_WORLD_SIZE")):
        return node * (_env_int("LOCAL_WORLD_SIZE") or 0) + local
    if (rank := _env_int("SLURM_PROCID", "OMPI_COMM_WORLD_RANK")) is not None:
        return rank
    if local is not None and node is None:
        return local
    raise UnknownRankError(
        f"WORLD_SIZE is {world_size}, but nothing says which rank this is. Set RANK, call "
        "torch.distributed.init_process_group first, or pass rank and world_size."
    )


def resolve_ranks(rank: int | None = None, world_size: int | None = None) -> RankInfo:
    """The rank and world size: as given, else the process group's, else the launcher's."""
    world_size = require_int("world_size", _world_size() if world_size is None else world_size)
    if rank is None and world_size > 1:
        rank = torch.distributed.get_rank() if _in_process_group() else _rank_by_launcher()
    elif rank is None:
        rank = 0
    if require_int("rank", rank, least=0) >= world_size:
        raise InputError(f"rank must be below world_size, which is {world_size}, not {rank}.")
    return RankInfo(int(rank), world_size)


def local_world_size() -> int:
    """How many ranks are on this machine: as torchrun says, or else one for each GPU."""
    if ranks := _env_int("LOCAL_WORLD_SIZE"):
        return ranks
    everywhere = _world_size()
    return min(everywhere, torch.cuda.device_count() or everywhere) if everywhere > 1 else 1
