"""A lock on a prefix of an object store, which has no locks of its own.

Whoever wants a turn writes a claim and then lists the claims. The turn is theirs if they see no
other, which two can't both do. A holder keeps rewriting its claim, so one that stays the same for
long is a dead holder's. No clocks are compared.
"""

import contextlib
import hashlib
import os
import platform
import random
import threading
import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

import psutil

from ppa.errors import Error

if TYPE_CHECKING:
    from ppa.storage.url import ObjectStatus, Url

CLAIMS_FOLDER = ".ppa-claims"
RENEW_S, EXPIRY_S = 4.0, 40.0


def _machine_id() -> str:
    """An id that is equal for processes that see the same process ids."""
    marks = [platform.node()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        marks += [file.read(), os.readlink("/proc/self/ns/pid")]
    return hashlib.blake2b(repr(marks).encode(), digest_size=8).hexdigest()


def _has_ended(claim: str) -> bool:
    machine, _, process = claim.rpartition("-")[0].partition("-")
    return machine == _machine_id() and not psutil.pid_exists(int(process))


class ObjectLease:
    """The `FolderLock` of a prefix at a URL: a claim object that its holder keeps renewing."""

    def __init__(self, folder: "Url") -> None:
        self._folder, self._claims = folder, folder / CLAIMS_FOLDER
        self._own = self._claims / f"{_machine_id()}-{os.getpid()}-{uuid.uuid4().hex}"
        self._seen: dict[str, tuple[ObjectStatus, float]] = {}
        self._renewed = False
        """Whether another's claim has been seen to change."""

    def _live_claims(self) -> list[str]:
        """List others' claims that may be alive, and remove the dead ones."""
        alive = []
        for name, status in self._claims.find().items():
            was, since = self._seen.get(name, (status, time.monotonic()))
            self._seen[name] = status, since if was == status else time.monotonic()
            self._renewed |= was != status
            if name == self._own.name:
                continue
            if _has_ended(name) or time.monotonic() - self._seen[name][1] > EXPIRY_S:
                (self._claims / name).unlink()
            else:
                alive.append(name)
        return alive

    def _acquire(self, wait: bool) -> bool:
        while wait or not self._renewed:
            if not self._live_claims():
                self._own.write_bytes(uuid.uuid4().bytes)
                if not self._live_claims():
                    return True
                self._own.unlink()
            time.sleep(random.SystemRandom().uniform(0.1, RENEW_S / 4))
        return False

    def _renew(self, ended: threading.Event) -> None:
        while not ended.wait(RENEW_S):
            with contextlib.suppress(Error, OSError):  # `confirm` tells if that mattered
                if not self._own.exists():
                    return
                self._own.write_bytes(uuid.uuid4().bytes)

    @contextlib.contextmanager
    def held(self, *, wait: bool) -> Iterator[bool]:
        """Without `wait`, it still waits long enough to tell if the holder is alive."""
        if not self._acquire(wait):
            yield False
            return
        ended = threading.Event()
        (renewer := threading.Thread(target=self._renew, args=(ended,), daemon=True)).start()
        try:
            yield True
        finally:
            ended.set()
            renewer.join(RENEW_S)
            with contextlib.suppress(Error):  # then it expires
                self._own.unlink()

    def confirm(self) -> None:
        if self._own.name not in (claims := self._claims.find()) or len(claims) > 1:
            time.sleep(RENEW_S / 2)  # one who has only asked for a turn withdraws at once
            if list(self._claims.find()) != [self._own.name]:
                raise Error(
                    f"another builder has taken over {self._folder}, since this one was out of "
                    "touch. Build again, which keeps the shards that are finished."
                )
