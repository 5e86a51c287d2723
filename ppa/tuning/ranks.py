"""Having a job's ranks wait for each other in `tune`, without a collective that could time out.

They leave notes in torch.distributed's key-value store. A rank waits for every other that is in the
same call and shows signs of life, and only briefly for one that has not begun it, since a script
may call `tune` on some ranks alone. One that comes after the others have gone on is late: it must
not keep them waiting in their next collective, so it neither profiles nor builds.
"""

import contextlib
import datetime
import functools
import itertools
import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from ppa.pytorch.distributed import UnknownRankError, local_world_size, resolve_ranks

_BEAT_S, _POLL_S = 1.0, 0.1
_ARRIVAL_S, _BRIEF_ARRIVAL_S = 30.0, 2.0
"""How long others may take to begin: if the ranks share the samples, and if each has its own."""
_SILENCE_S = (15.0, 120.0)
"""A rank that is silent for the group's timeout, within these bounds, is taken for dead."""
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_calls = defaultdict[str, Iterator[int]](itertools.count)


class RankChoice(NamedTuple):
    """What one rank has come to, and on which all should agree."""

    keeps_original: bool
    seed: int


def is_first_rank() -> bool:
    with contextlib.suppress(UnknownRankError):
        return resolve_ranks().rank == 0
    return os.environ.get("NODE_RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0"


def has_several_nodes() -> bool:
    """Whether the launcher's variables show more than one machine."""
    variables, world_size = os.environ, os.environ.get("WORLD_SIZE", "1")
    if variables.get("SLURM_STEP_NUM_NODES", "1") != "1":
        return True
    starts_ranks = "NODE_RANK" in variables and "LOCAL_RANK" not in variables
    return world_size.isdigit() and int(world_size) > (1 if starts_ranks else local_world_size())


@functools.cache  # which keeps the server that `init_process_group` will then share
def _launchers_store(host: str, port: int, is_server: bool) -> Any:
    timeout = datetime.timedelta(seconds=2 * _ARRIVAL_S)
    return dist.TCPStore(  # type: ignore[attr-defined]
        host, port, is_master=is_server, timeout=timeout, multi_tenant=True
    )


def _key_value_store() -> Any:
    """The process group's store, or before there is one, the store at which the ranks will meet."""
    if not dist.is_available():
        return None
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store() if dist.get_world_size() > 1 else None
    if not all(map(os.environ.get, _LAUNCHER_VARIABLES)) or resolve_ranks().world_size == 1:
        return None
    is_server = is_first_rank() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    with contextlib.suppress(RuntimeError, ValueError):
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return _launchers_store(host, port, is_server)
    return None


class RankMeeting:
    """One call of `tune` on the ranks of a job."""

    def __init__(self, store: Any, name: str, is_sharded: bool) -> None:
        """Calls are paired by their dataset's `name`, and by how many there have been for it."""
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"ppa.tune/{restarts}/{name}/{next(_calls[name])}"
        self._store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        self._rank, self._world_size = resolve_ranks()
        timeout_s = store.timeout.total_seconds()
        arrival_s = min(_ARRIVAL_S if is_sharded else _BRIEF_ARRIVAL_S, timeout_s / 2)
        self._arrival_deadline = time.monotonic() + arrival_s
        self._silence_s = sorted((*_SILENCE_S, timeout_s))[1]
        self._beats: dict[int, tuple[int, float]] = {}
        self._choices: dict[int, RankChoice] = {}
        self._store.add(f"beats/{self._rank}", 1)
        self.is_late: bool = self._store.check(["closed"])

    @classmethod
    def join(cls, name: str, is_sharded: bool) -> "RankMeeting | None":
        """None for a single process, and where the ranks have no way to reach each other yet."""
        store = _key_value_store()
        return None if store is None else cls(store, name, is_sharded)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Show signs of life during the block. If that raises, the others stop waiting at once."""
        ended = threading.Event()

        def beat() -> None:
            with contextlib.suppress(RuntimeError):
                while not ended.wait(_BEAT_S):
                    self._store.add(f"beats/{self._rank}", 1)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self._store.set(f"choice/{self._rank}", "null")
            raise
        finally:
            ended.set()

    def has_other_mark(self, own: str) -> bool:
        """Wait for the other ranks' marks of what they load, and say whether any differs."""
        with contextlib.suppress(RuntimeError):
            self._store.set(f"mark/{self._rank}", own)
            self._wait_for(range(self._world_size), self._arrival_deadline, for_marks=True)
            keys = (f"mark/{rank}" for rank in range(self._world_size))
            return any(
                self._store.get(it).decode() != own for it in keys if self._store.check([it])
            )
        return False

    def agree(self, own: RankChoice) -> RankChoice:
        """Wait for the others. All keep the original if one does, and take the first's seed."""
        if not self.is_late:
            self._choices[self._rank] = own
        with contextlib.suppress(RuntimeError):  # the store has gone, as the next collective says
            self._store.set(f"choice/{self._rank}", json.dumps(None if self.is_late else own))
            absent = self._wait_for(range(self._world_size), self._arrival_deadline)
            self._store.set("closed", "")
            self._wait_for(absent, 0)  # one that has just begun may not have seen it closed
        choices = self._choices or {self._rank: own}
        keeps_original = any(it.keeps_original for it in choices.values())
        return RankChoice(keeps_original, choices[min(choices)].seed)

    def _wait_for(
        self, ranks: range | list[int], arrival_deadline: float, for_marks: bool = False
    ) -> list[int]:
        """Wait while one of these is at work or may yet begin, and give those that never began."""
        while True:
            absent, working = list[int](), list[int]()
            for rank in ranks:
                if for_marks and self._store.check([f"mark/{rank}"]):
                    continue
                if self._store.check([f"choice/{rank}"]):
                    if choice := json.loads(self._store.get(f"choice/{rank}")):
                        self._choices[rank] = RankChoice(*choice)
                elif not (beats := self._store.add(f"beats/{rank}", 0)):
                    absent.append(rank)
                elif self._is_alive(rank, beats):
                    working.append(rank)
            may_begin = absent and not self.is_late and time.monotonic() < arrival_deadline
            if not (working or may_begin):
                return absent
            ranks = absent + working
            time.sleep(_POLL_S * (1 + len(ranks) / 16))  # every rank asks the one server

    def _is_alive(self, rank: int, beats: int) -> bool:
        if self._beats.get(rank, (0, 0.0))[0] != beats:
            self._beats[rank] = beats, time.monotonic()
        return time.monotonic() - self._beats[rank][1] < self._silence_s
