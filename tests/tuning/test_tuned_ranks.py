"""Real ranks over gloo, whose timeout is shorter than a build. Folders stand for file systems."""

import contextlib
import io
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import ppa
from ppa.tuning import ranks
from ppa.tuning.decisions import read_decisions, save_decision
from ppa.tuning.stores import TunedStore
from slow_rows import Rows, numbers_in, tuned, tuned_rows
from training_jobs import until

pytestmark = pytest.mark.slow

TIMEOUT_S, ALL = 5, list(range(24))


@pytest.fixture(autouse=True)
def _two_file_systems(tmp_path_factory, tmp_path, monkeypatch):
    """Both have the decision, so that nothing is profiled, and only `ready` has the store."""
    shutil.copytree(tuned_rows(tmp_path_factory.getbasetemp()), tmp_path, dirs_exist_ok=True)
    shutil.copytree("store", "ready")
    shutil.rmtree(Path("store").rename("unbuilt") / "Rows-1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def before_each_build(monkeypatch, act):
    def build(*arguments, real=TunedStore.build):
        with open("builds", "a") as file:
            file.write("x")
        act()
        real(*arguments)

    monkeypatch.setattr(TunedStore, "build", build)


def join_group(rank, world_size, method=None):
    method, timeout = method or f"file://{os.getcwd()}/group", timedelta(seconds=TIMEOUT_S)
    dist.init_process_group("gloo", method, timeout, world_size, rank)


def run_ranks(world_size, work, joins=True):
    """What `work(rank)` returns and prints in each process, or None for one that was killed."""

    def main(rank):
        torch.set_num_threads(1)
        if joins:
            join_group(rank, world_size)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            result = work(rank)
        Path(f"rank{rank}").write_bytes(pickle.dumps((result, printed.getvalue())))

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=main, args=(rank,)) for rank in range(world_size)]
    for process in processes:
        process.start()
    try:
        until(lambda: not any(process.is_alive() for process in processes))
    finally:
        for process in processes:
            process.kill()
    assert {process.exitcode for process in processes} <= {0, -signal.SIGKILL}
    files = [Path(f"rank{rank}") for rank in range(world_size)]
    return zip(
        *(pickle.loads(it.read_bytes()) if it.exists() else (None, None) for it in files),
        strict=True,
    )


def sharded(rank, world_size):
    return DataLoader(rows := Rows("rows"), 8, sampler=DistributedSampler(rows, world_size, rank))


def test_one_rank_builds_for_its_file_system_and_all_are_sharded_as_the_original(monkeypatch):
    before_each_build(monkeypatch, lambda: time.sleep(1.5 * TIMEOUT_S))

    def work(rank):
        torch.manual_seed(7 + rank)
        store, original = "unbuilt" if rank else "ready", sharded(rank, 3)
        train = tuned(original, store)
        dist.barrier()
        whole = tuned(Rows("rows"), store, quiet=True)
        dist.barrier()
        expected = [int(index) for _, indices in original for index in indices]
        return type(train), numbers_in(train) == expected, train.seed, numbers_in(whole)

    results, printed = run_ranks(3, work)
    assert Path("builds").read_text() == "x"
    assert [len(text.splitlines()) for text in printed] == [3, 0, 0]
    for kind, is_same, seed, whole in results:
        assert (issubclass(kind, ppa.Loader), is_same, seed, sorted(whole)) == (True, True, 7, ALL)
    assert len({tuple(whole) for *_, whole in results}) == 3


def test_all_ranks_keep_their_dataloader_if_one_does():
    (decision,) = read_decisions(Path("unbuilt"))
    save_decision(Path("unbuilt"), decision.changed(keeps_original=True, store=None))

    def work(rank):
        return tuned(original := sharded(rank, 2), "unbuilt" if rank else "ready") is original

    kept, printed = run_ranks(2, work)
    assert kept == (True, True)
    assert "another rank keeps its own" in printed[0]


def test_accelerate_shards_it_once_although_each_rank_has_its_own_seed():
    accelerate = pytest.importorskip("accelerate")

    def work(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="2")
        torch.manual_seed(7 + rank)
        loaders = tuned(Rows("rows"), "ready"), tuned(Rows("rows"), "ready")
        return list(map(numbers_in, accelerate.Accelerator(cpu=True).prepare(*loaders)))

    shares, _ = run_ranks(2, work)
    for first, second in zip(*shares, strict=True):
        assert (len(first), sorted(first + second)) == (12, ALL)
    assert shares[0][0] != shares[0][1]


def test_when_the_builder_dies_another_takes_over_and_nobody_waits_for_it(monkeypatch):
    monkeypatch.setattr(ranks, "_SILENCE_S", (TIMEOUT_S, TIMEOUT_S))

    def die_if_first():
        if Path("builds").read_text() == "x":
            os.kill(os.getpid(), signal.SIGKILL)

    before_each_build(monkeypatch, die_if_first)
    results, _ = run_ranks(
        3, lambda rank: sorted(numbers_in(tuned(Rows("rows"), "unbuilt" if rank else "ready")))
    )
    assert (results.count(None), results.count(ALL)) == (1, 2)
    assert Path("builds").read_text() == "xx"


def test_a_rank_that_comes_after_the_others_have_gone_on_builds_nothing(monkeypatch):
    before_each_build(monkeypatch, lambda: None)

    def work(rank):
        if rank:
            until(Path("gone on").exists)
        loader = tuned(sharded(rank, 2), "unbuilt" if rank else "ready")
        Path("gone on").touch()
        return isinstance(loader, ppa.Loader) and numbers_in(loader)

    (first, second), _ = run_ranks(2, work)
    assert (sorted(first + second), Path("builds").exists()) == (ALL, False)


def test_ranks_wait_for_each_other_before_they_have_a_process_group(monkeypatch):
    before_each_build(monkeypatch, lambda: time.sleep(1.5 * TIMEOUT_S))
    listener = socket.create_server(("127.0.0.1", 0))
    port, held = listener.getsockname()[1], []

    def work(rank):
        os.environ.update(
            RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        if not rank:  # the server that ppa and torch then share, but on loopback alone
            options = {"multi_tenant": True, "master_listen_fd": os.dup(listener.fileno())}
            held.append(dist.TCPStore("127.0.0.1", port, is_master=True, **options))
        loader = tuned(sharded(rank, 2), "unbuilt" if rank else "ready")
        join_group(rank, 2, "env://")
        dist.barrier()
        return isinstance(loader, ppa.Loader) and numbers_in(loader)

    with listener:
        (first, second), _ = run_ranks(2, work, joins=False)
    assert (sorted(first + second), Path("builds").read_text()) == (ALL, "x")


class Share(IterableDataset):
    def __init__(self, me, among):
        self.me, self.among = me, among

    def __iter__(self):
        return iter(range(self.me, 24, self.among))


def test_ranks_whose_streams_hold_their_shares_keep_their_dataloaders(monkeypatch):
    monkeypatch.setattr("ppa.tuning.stand_in.FRAMEWORKS", ("torch",))
    monkeypatch.setattr("ppa.tuning.decisions.LoaderGain.is_enough", True)

    def work(rank):
        return torch.cat(list(tuned(DataLoader(Share(rank, 2), 4), f"node{rank}"))).tolist()

    results, printed = run_ranks(2, work)
    assert list(results) == [torch.cat(list(DataLoader(Share(it, 2), 4))).tolist() for it in (0, 1)]
    assert "Kept your DataLoader, since ppa can't take it: the ranks have different" in printed[0]


def test_a_loader_shards_a_streams_stores_only_if_the_ranks_have_the_same():
    def loaded(stream, store, **options):
        pipeline = ppa.from_torch(DataLoader(stream, 4), quiet=True)
        ppa.build(pipeline, store, split="packed", workers=1, quiet=True)
        try:
            return torch.cat(list(ppa.Loader(pipeline, store, workers=0, **options))).tolist()
        except ppa.InputError as error:
            return str(error)

    def work(rank):
        whole, share = loaded(Share(0, 1), f"whole{rank}"), (Share(rank, 2), f"share{rank}")
        return whole, loaded(*share, world_size=1), loaded(*share)

    results, _ = run_ranks(2, work)
    whole, own, again = zip(*results, strict=True)
    assert sorted(whole[0] + whole[1]) == sorted(own[0] + own[1]) == ALL
    assert any("the ranks have different streams" in it for it in again)
