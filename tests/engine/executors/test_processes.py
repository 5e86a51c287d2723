import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import ppa
from conftest import STAGES, epoch_of, pipeline_on, same, with_small_tmpfs

OTHERS = set()
"""What was running before the test, such as the session's servers."""


def workers():
    """`multiprocessing` keeps two helpers of its own for as long as this process lives."""
    helpers = {
        it
        for it in set(psutil.Process().children()) - OTHERS
        if "multiprocessing" in " ".join(it.cmdline())
    }
    return list(set(psutil.Process().children(recursive=True)) - helpers - OTHERS)


def shared_buffers():
    gc.collect()
    return [
        area for area in psutil.Process().memory_maps(grouped=False) if "ppa-batch" in area.path
    ]


@pytest.fixture(autouse=True)
def _nothing_is_left():
    gc.collect()
    OTHERS.update(psutil.Process().children())
    threads = threading.active_count()
    yield
    assert (shared_buffers(), workers(), threading.active_count()) == ([], [], threads)


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_every_start_method_runs_closures_and_gives_the_bits_of_threads(photos, start_method):
    gain = np.float32(2)
    pipeline = pipeline_on(photos, [*STAGES, lambda image: image * gain])
    threads = ppa.Loader(pipeline, batch_size=5, executor="threads")
    with ppa.Loader(pipeline, batch_size=5, start_method=start_method) as processes:
        assert processes.executor == "processes"
        assert all(same(list(processes), list(threads)) for _ in range(2))


@pytest.mark.slow
def test_batches_are_shared_without_a_copy_and_never_overwritten(pipeline, store):
    loader = ppa.Loader(pipeline, store, batch_size=4, executor="processes", workers=2)
    address = next(iter(loader))["image"]
    ranges = [[int(end, 16) for end in area.addr.split("-")] for area in shared_buffers()]
    assert any(low <= address.data_ptr() < high for low, high in ranges)
    kept = [(batch["image"][1:], batch["image"][1:].clone()) for _ in range(30) for batch in loader]
    assert all(same(*pair) for pair in kept)
    assert len(shared_buffers()) < 60


def test_buffers_that_are_let_go_are_used_again(pipeline, store):
    loader = ppa.Loader(pipeline, store, batch_size=4, executor="processes", workers=1)
    assert len({batch["image"].data_ptr() for _ in range(20) for batch in loader}) < 8


def test_leaving_a_loop_early_ends_the_workers(pipeline, store):
    loader = ppa.Loader(pipeline, store, batch_size=1, executor="processes", workers=2)
    for _ in loader:
        assert len(workers()) == 2
        break
    assert workers() == []
    assert len(epoch_of(loader)) == 24


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_worker_raises_even_while_another_is_stuck(photos, tmp_path, victim):
    def stage(image):
        while (tmp_path / "stall").exists():
            time.sleep(0.1)
        return image

    batches = iter(
        ppa.Loader(pipeline_on(photos, ["decode_image", stage]), batch_size=1, workers=2)
    )
    next(batches)
    (tmp_path / "stall").touch()
    threading.Timer(0.3, sorted(workers(), key=lambda it: it.pid)[victim].kill).start()
    with pytest.raises(ppa.Error, match="worker process was ended by SIGKILL"):
        list(batches)


TRAINING = """
import ppa, sys, time
pipeline = ppa.Pipeline(source={"path": sys.argv[1]}, stages=["decode_image", lambda x: x])
for batch in ppa.Loader(pipeline, batch_size=1, workers=2, start_method=sys.argv[2]):
    print(flush=True)
    while True:
        time.sleep(0.05)  # a signal that comes just before a sleep is only acted on after it
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "start_method"),
    [(signal.SIGINT, "fork"), (signal.SIGKILL, "fork"), (signal.SIGKILL, "forkserver")],
)
def test_no_worker_outlives_a_script_without_a_main_guard(photos, tmp_path, ending, start_method):
    (tmp_path / "train.py").write_text(TRAINING)
    command = [sys.executable, "train.py", photos, start_method]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True) as script:
        try:
            assert script.stdout.readline() == b"\n"
            (os.killpg if ending == signal.SIGINT else os.kill)(script.pid, ending)
            errors = script.communicate(timeout=60)[1]  # which waits for all who hold the pipes
        finally:
            script.kill()
    assert errors.count(b"Traceback") == (ending == signal.SIGINT)


INTERRUPTED_AS_THEY_START = """
import os, ppa, signal, sys
def unmasked(image):
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return image
pipeline = ppa.Pipeline(source={"path": sys.argv[1]}, stages=["decode_image", unmasked])
os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGINT))
print(unmasked(len(list(ppa.Loader(pipeline, batch_size=1, workers=2, start_method="fork")))))
"""


@pytest.mark.slow
def test_ctrl_c_does_not_reach_a_worker_as_it_starts(photos):
    command = [sys.executable, "-c", INTERRUPTED_AS_THEY_START, photos]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("24\n", "")


SMALL_SHM = """
import ppa, sys
from torchvision import datasets, transforms
compose = transforms.Compose([transforms.Resize((300, 300)), transforms.ToTensor()])
pipeline = ppa.from_torch(datasets.ImageFolder(sys.argv[1], compose))
print(len(next(iter(ppa.Loader(pipeline, executor="processes")))[0]))
run = ppa.profile(pipeline, budget="2s", splits="none")
print(*(finding.message for finding in run.findings if finding.rule == "shared_memory"))
"""


@pytest.mark.slow
def test_a_small_dev_shm_is_no_limit_for_ppa_and_is_named_for_torch(photos):
    done = with_small_tmpfs("/dev/shm", "1m", sys.executable, "-c", SMALL_SHM, photos)
    assert done.stdout.startswith("24\ntorch's DataLoader was not timed"), done.stderr
