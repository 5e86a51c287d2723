"""Forwarding signals to a watched job, so that it can't tell that it has a parent in between."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

_FORWARDED = [signal.Signals[f"SIG{it}"] for it in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2")]
_GRACE_S = 0.1


def _start_witness() -> subprocess.Popen[bytes]:
    """Start a process in our process group that ends at a forwarded signal, or when we do."""
    names = " ".join(it.name.removeprefix("SIG") for it in _FORWARDED)
    command = ["/bin/sh", "-c", f"trap exit {names}; read line"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def forwarding_signals(jobs: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    """Forward signals to the jobs during the block, so that they get each one exactly once.

    A terminal or a scheduler signals the whole group, job included, and a second signal would cut
    its checkpoint short. So one is passed on only if the witness was spared.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    witnesses = [_start_witness()]

    def pass_on(number: int, _: Any) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            witnesses[-1].wait(_GRACE_S)
        if to_group := witnesses[-1].returncode is not None:
            witnesses.append(_start_witness())
        for job in jobs:
            with contextlib.suppress(ProcessLookupError):
                if not (to_group and os.getpgid(job.pid) == os.getpgrp()):
                    job.send_signal(number)

    heeded = [it for it in _FORWARDED if signal.getsignal(it) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for witness in witnesses:
            witness.kill()
            witness.communicate()
