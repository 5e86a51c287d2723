import contextlib
import os

import pytest

from ppa.engine.workers import worker_main
from ppa.engine.workers.process_pool import run_in_subprocess, start_workers


def answers(method, count):
    def make():
        known_at_the_start = worker_main.worker_id
        return lambda _: lambda: (known_at_the_start, os.getpid())

    with contextlib.closing(start_workers(count, make, method)) as workers:
        return list(workers.map(range(count), ahead=count))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_knows_its_place_before_its_first_task(method):
    places, pids = zip(*answers(method, 2), strict=True)
    assert places == ((0, 2), (1, 2))
    assert len({*pids, os.getpid()}) == 3
    assert worker_main.worker_id is None


def test_inline_workers_run_in_the_callers_process_and_have_no_place():
    assert answers("inline", 2) == [(None, os.getpid())] * 2
    assert run_in_subprocess(os.getpid, "inline") == os.getpid()
