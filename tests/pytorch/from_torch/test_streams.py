"""An `IterableDataset` of the user's own, through a store."""

import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    ChainDataset,
    DataLoader,
    IterableDataset,
    default_collate,
    get_worker_info,
)
from torchvision import transforms

import ppa
from conftest import assert_identical, only_batch, pixels, same, with_small_tmpfs, write_photos


class Numbers(IterableDataset):
    """What a function yields."""

    def __init__(self, make):
        self._make = [make]

    def __iter__(self):
        return iter(self._make[0]())


class Lines(IterableDataset):
    """The numbers in a file, divided among workers. It logs each line that it reads."""

    def __iter__(self):
        info = get_worker_info()
        lines = Path("numbers.txt").read_text().split()
        for line in lines[info.id :: info.num_workers] if info else lines:
            with open("reads.log", "a") as log:
                log.write(".")
            yield {"x": np.full(2, int(line), np.float32), "name": line}


def write_numbers(numbers):
    Path("numbers.txt").write_text(" ".join(map(str, numbers)))


def lines_read():
    count = len(Path("reads.log").read_text())
    Path("reads.log").write_text("")
    return count


def built(stream, folder="store", count=None, **options):
    pipeline = ppa.from_torch(stream, count=count, quiet=True)
    ppa.build(pipeline, folder, **{"split": "packed", "quiet": True} | options)
    return pipeline


def test_one_pass_gives_a_length_a_shuffle_and_resuming():
    write_numbers(range(1500))
    theirs = DataLoader(Lines(), batch_size=400)
    pipeline = ppa.from_torch(theirs)
    assert lines_read() < 100
    with pytest.raises(ppa.InputError, match="Build a store in one pass"):
        ppa.Loader(pipeline)
    ppa.build(pipeline, "store", split="packed")
    assert 1500 <= lines_read() < 2500
    assert ppa.build(pipeline, "store", split="packed").outcome.built == 0
    ours, shuffled = (
        list(ppa.Loader(pipeline, "store")),
        ppa.Loader(pipeline, "store", shuffle=True),
    )
    first, state = next(batches := iter(shuffled)), shuffled.state_dict()
    resumed = ppa.Loader(pipeline, "store", shuffle=True)
    resumed.load_state_dict(state)
    assert (len(shuffled), len(shuffled.dataset)) == (4, 1500)
    assert same(rest := list(resumed), list(batches))
    assert sorted(int(it) for batch in (first, *rest) for it in batch["name"]) == [*range(1500)]
    assert first["x"].max() > 1400
    assert lines_read() == 0
    assert_identical(ours, list(theirs))


@pytest.mark.slow
def test_a_workers_stream_is_stored_whole_and_its_changes_lose_nothing():
    write_numbers(range(30))
    pipeline = built(DataLoader(Lines(), batch_size=4, num_workers=2))
    assert only_batch(ppa.from_torch(Lines()), "store")["name"] == [*map(str, range(30))]
    write_numbers(range(33))
    with pytest.raises(ppa.StoreError, match=r"numbers\.txt, which your code opens, has changed"):
        ppa.Loader(pipeline, "store")
    ppa.build(pipeline, "store", split="packed")
    assert len(only_batch(pipeline, "store")["name"]) == 33
    write_numbers(range(20, 53))
    with pytest.raises(ppa.StoreError, match="would drop 20 of its 33 samples"):
        ppa.build(pipeline, "store", split="packed")
    assert len(only_batch(pipeline, "store", verify=False)["name"]) == 33
    assert not list(Path("store").glob("*.partial"))


@pytest.mark.slow
def test_a_stream_of_one_ranks_share_is_refused_by_the_others():
    def of_rank(rank):
        share = list(range(rank, 20, 2))
        return Numbers(lambda: share)

    built(of_rank(0))
    with pytest.raises(ppa.StoreError, match="stale"):
        ppa.Loader(ppa.from_torch(of_rank(1)), "store")
    with pytest.raises(ppa.StoreError, match="stale"):
        built(of_rank(1))


@pytest.mark.slow
def test_a_stream_that_gives_a_lone_worker_only_a_part_is_refused():
    halves = Numbers(lambda: [range(5), range(5, 10)][get_worker_info().id])
    with pytest.raises(ppa.InputError, match="gives one worker only a part"):
        built(DataLoader(halves, num_workers=2))


class Pictures(IterableDataset):
    def __init__(self, transform):
        self.prepare = transform

    def __iter__(self):
        for number in np.random.default_rng().permutation(12).tolist():
            yield self.prepare(Image.fromarray(pixels(number, 20, 24))), number


@pytest.mark.slow
def test_a_random_transform_stays_online_and_draws_alike_at_any_split_and_order():
    steps = [transforms.Resize(16), transforms.RandomCrop(8), transforms.ToTensor()]
    pipeline = built(Pictures(transforms.Compose(steps)))
    assert pipeline.origin.swapped == ("Resize", "RandomCrop", "ToTensor")
    ppa.build(pipeline, "resized", split="resize")

    def epochs(store):
        loader = ppa.Loader(pipeline, store, batch_size=12)
        return [images[labels.argsort()] for _ in range(2) for images, labels in loader]

    first, second = epochs("store")
    assert not torch.equal(first, second)
    assert same([first, second], epochs("resized"))


class Photos(IterableDataset):
    def __init__(self, paths, skips):
        self.paths, self.skips = paths, skips
        self.transform = transforms.Compose([transforms.CenterCrop(8), transforms.PILToTensor()])

    def __iter__(self):
        for number, path in enumerate(self.paths):
            try:
                image = Image.open(path).convert("L" if path.stem == "grey" else "RGB")
            except OSError:
                if not self.skips:
                    raise
                continue
            yield self.transform(image), number


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.slow
def test_the_files_that_a_stream_opens_are_packed_as_they_are(skips):
    paths = sorted(write_photos(Path("photos"), 20).glob("*/*"))
    if skips:
        paths[18].write_bytes(b"no image")
    theirs = DataLoader(Photos(paths, skips), batch_size=8)
    assert_identical(list(ppa.Loader(built(theirs), "store")), list(theirs))
    assert paths[3].read_bytes() in next(Path("store").glob("shard*.arrow")).read_bytes()
    paths[19] = paths[19].rename("grey.jpg")
    with pytest.raises(ppa.InputError, match=r"opens an image otherwise.*swap=False"):
        built(theirs, "other")


class Reseeded(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).random(20))


class Counting(IterableDataset):
    """What a function makes of a generator, whose seed is the number of passes so far."""

    def __init__(self, counter, make):
        self._counter, self._make = counter, [make]
        setattr(self, counter, 0)

    def __iter__(self):
        yield from self._make[0](np.random.default_rng(getattr(self, self._counter)))
        vars(self)[self._counter] += 1


class SharedEpoch(IterableDataset):
    def __init__(self, shared):
        self.shared = shared

    def set_epoch(self, epoch):
        if torch.is_tensor(self.shared):
            self.shared.fill_(epoch)
        else:
            self.shared.value = epoch

    def __iter__(self):
        epoch = self.shared.item() if torch.is_tensor(self.shared) else self.shared.value
        return iter(np.random.default_rng(epoch).permutation(20).tolist())


@pytest.mark.parametrize(
    "stream",
    [
        Numbers(lambda: (n + (torch.rand(()).item() < 0.03) / 2 for n in range(20))),
        Numbers(lambda: (n + np.random.default_rng().random() for n in range(20))),
        Numbers(lambda: (n + (random.random() if n > 1500 else 0.0) for n in range(1600))),
        Numbers(lambda: (n + random.random() * (n == 2999) for n in range(3000))),
        Numbers(lambda: (n for n in range(40) for _ in range(random.randint(1, 2)))),
        Reseeded(),
        ChainDataset([Reseeded(), Reseeded()]),
        Counting("passes", lambda generator: generator.random(20)),
    ],
    ids=["rarely", "unseeded", "late", "once", "repeats", "by epoch", "inner epoch", "by pass"],
)
@pytest.mark.slow
def test_random_values_are_not_frozen_unasked(stream):
    with pytest.raises(ppa.InputError, match=r"the stream is random.*allow_frozen=True"):
        built(stream)
    assert os.listdir("store") == [".ppa-store"]
    assert len(ppa.Loader(built(stream, allow_frozen=True), "store", batch_size=3000)) == 1


def two_files():
    files = [range(20), range(20, 40)]
    np.random.shuffle(files)  # noqa: NPY002
    return itertools.chain(*files)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Numbers(two_files),
        lambda: Counting("epoch", lambda generator: generator.permutation(20).tolist()),
        lambda: SharedEpoch(multiprocessing.Value("i", 0)),
        lambda: SharedEpoch(torch.tensor(0).share_memory_()),
    ],
    ids=["two files", "own counter", "shared value", "shared tensor"],
)
@pytest.mark.slow
def test_a_stream_that_shuffles_is_shuffled_and_left_in_its_epoch(make):
    loader = ppa.Loader(built(DataLoader(stream := make(), batch_size=40)), "store")
    first, second = (batch.tolist() for _ in range(2) for batch in loader)
    assert first != second
    assert sorted(first) == sorted(make())
    if isinstance(stream, SharedEpoch):
        assert list(stream) == list(make())


def test_an_endless_stream_needs_a_count():
    endless = Numbers(lambda: itertools.cycle(range(7)))
    with pytest.raises(ppa.InputError, match=r"keeps repeating its 7 samples\. Pass count=N"):
        built(endless)
    assert only_batch(built(endless, count=9), "store").tolist() == [*range(7), 0, 1]


def test_batches_that_a_stream_yields_come_back_as_they_were():
    stream = Numbers(lambda: ((np.arange(n), ["a"] * n) for n in (3, 3, 2)))
    theirs = DataLoader(stream, batch_size=None)
    assert_identical(list(ppa.Loader(built(theirs), "store")), list(theirs))
    assert_identical(list(ppa.Loader(store="store")), list(theirs))


def test_a_collate_function_gets_the_streams_own_samples():
    stream = Numbers(lambda: ({"ids": [*range(n)], "more": {"n": n}} for n in range(5)))
    theirs = DataLoader(stream, batch_size=2, drop_last=True, collate_fn=tuple)
    assert_identical(list(ppa.Loader(built(theirs), "store")), list(theirs))


@pytest.mark.slow
def test_a_sample_of_other_keys_is_an_error_unless_the_stream_runs_whole():
    stream = Numbers(lambda: ({"a": n} | ({"b": n} if n == 20 else {}) for n in range(21)))
    theirs = DataLoader(stream, batch_size=30, collate_fn=list)
    with pytest.raises(ppa.InputError, match=r"\('a', 'b'\).*whole=True"):
        built(theirs)
    ppa.build(pipeline := ppa.from_torch(theirs, whole=True), "store", split="packed")
    assert list(ppa.Loader(pipeline, "store")) == list(theirs)


def test_a_failing_stream_shows_its_own_traceback():
    with pytest.raises(ppa.InputError, match=r"(?s)reading the stream failed.*ZeroDivisionError"):
        built(Numbers(lambda: (1 / n for n in range(40, -1, -1))))


PRELUDE = """
import itertools, os, sys, time, torch, ppa
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, make): self.make = [make]
    def __iter__(self): return iter(self.make[0]())
def built(make, folder="store"):
    ppa.build(pipeline := ppa.from_torch(Stream(make)), folder, split="packed")
    return ppa.Loader(pipeline, folder, shuffle=False)
"""


def script(text):
    Path("script.py").write_text(PRELUDE + text)
    return [sys.executable, "script.py"]


def test_a_generator_is_not_used_up_and_a_pipe_is_refused():
    write_numbers(f"{n}\n" for n in range(50))
    with open("numbers.txt") as lines:
        once = (int(line) for line in lines)
        stored = only_batch(built(Numbers(lambda: once)), "store")
        assert stored.tolist() == list(once) == [*range(50)]
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(bytes(range(250)))
    piped = Numbers(lambda: iter(lambda: os.read(reading, 1), b""))
    with pytest.raises(ppa.InputError, match="it is used up by reading"):
        built(piped, "piped", allow_frozen=True)
    os.close(reading)


@pytest.mark.slow
def test_an_unknown_endless_stream_leaves_half_of_the_disk():
    os.mkdir("small")
    text = 'built(lambda: (torch.full((9999,), n) for n in itertools.count()), "small/store")'
    done = with_small_tmpfs("small", "16m", *script(text))
    assert "the stream has not ended after 112 samples" in done.stderr


@pytest.mark.slow
def test_a_killed_pass_leaves_no_store_and_the_next_build_removes_its_copy():
    stalling = Numbers(lambda: (time.sleep(99 * (n == 40)) or n for n in range(50)))
    (job := multiprocessing.get_context("fork").Process(target=built, args=[stalling])).start()
    while job.is_alive() and not list(Path("store").glob("*.partial")):
        time.sleep(0.05)
    workers = psutil.Process(job.pid).children()
    job.kill()
    job.join()
    assert job.exitcode == -signal.SIGKILL
    psutil.wait_procs(workers, 5)  # which hold the folder's lock until they have gone too
    assert [it.what for it in ppa.clean("store")] == ["half written"]
    pipeline = ppa.from_torch(Numbers(lambda: range(50)))
    with pytest.raises(ppa.StoreError, match="not a finished store"):
        ppa.Loader(pipeline, "store")
    ppa.build(pipeline, "store", split="packed")
    assert (len(only_batch(pipeline, "store")), ppa.clean("store")) == (50, [])


@pytest.mark.slow
def test_two_ranks_build_one_whole_store_and_share_its_samples():
    write_numbers(range(20))
    text = """
from torch.distributed import get_rank, get_world_size, init_process_group
init_process_group("gloo", init_method=f"file://{os.getcwd()}/group", rank=int(os.environ["RANK"]),
                   world_size=2)
loader = built(lambda: map(int, open("numbers.txt").read().split()[get_rank() :: get_world_size()]))
print(*torch.cat(list(loader)).tolist())
torch.distributed.barrier()
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    shared = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = script(text)
    jobs = [subprocess.Popen(command, env=shared | {"RANK": it}, **pipes) for it in "01"]
    printed, said = zip(*(job.communicate(timeout=120) for job in jobs), strict=True)
    assert [len(it.split()) for it in printed] == [10, 10], said
    assert sorted(map(int, " ".join(printed).split())) == [*range(20)]
    assert sum("is up to date" in it for it in said) == 1


@pytest.mark.slow
def test_a_profile_times_the_stream_itself_and_reads_only_its_start():
    def slow():
        for number in itertools.count():
            time.sleep(0.001)
            yield np.full(4, number)

    pipeline = ppa.from_torch(DataLoader(Numbers(slow), batch_size=8), count=10**9)
    run = ppa.profile(pipeline, budget="2s", workers="1", cache="warm", quiet=True)
    advice = ppa.recommend(run, dataset_size=10**4)
    assert run.about.source_samples == 10**9
    assert (advice.baseline.split, advice.best.split) == ("original", "packed")
    assert max(it.samples_per_s for it in run.trials if it.split == "original") < 1200
    assert "none" not in {it.split for it in run.trials}


def test_numbers_that_are_named_like_a_rank_and_a_world_size_stay_as_they_are():
    class LowRank(IterableDataset):
        def __init__(self):
            self.rank, self.num_procs, self.steps = 3, 4, multiprocessing.Value("i", 0)

        def __iter__(self):
            return (torch.ones(self.rank) * it for it in range(self.num_procs))

    built(DataLoader(LowRank(), 4), workers=1)
    theirs = DataLoader(LowRank(), 4)  # with another lock
    assert_identical(list(ppa.Loader(ppa.from_torch(theirs), "store")), list(theirs))


def shuffled_share():
    share = list(range(int(os.environ["OWN_NAME_FOR_THE_RANK"]), 40, 2))
    return random.sample(share, len(share))


@pytest.mark.slow
def test_a_shuffled_share_that_nothing_else_shows_is_refused_by_the_other_ranks(monkeypatch):
    monkeypatch.setenv("OWN_NAME_FOR_THE_RANK", "0")
    pipeline = built(Numbers(shuffled_share))
    assert sorted(only_batch(pipeline, "store").tolist()) == sorted(shuffled_share())
    monkeypatch.setenv("OWN_NAME_FOR_THE_RANK", "1")
    with pytest.raises(ppa.StoreError, match="now starts with other samples"):
        ppa.Loader(pipeline, "store")


def without_nones(samples):
    return default_collate([it for it in samples if it is not None])


@pytest.mark.parametrize(
    "sample",
    [lambda n: None if n == 18 else n, lambda n: (n, np.full(2, n)) if n % 3 else None],
    ids=["late", "early"],
)
def test_a_sample_that_is_none_reaches_the_collate_function(sample):
    theirs = DataLoader(Numbers(lambda: map(sample, range(22))), 4, collate_fn=without_nones)
    assert_identical(list(ppa.Loader(built(theirs), "store", workers=0)), list(theirs))


def test_a_late_none_among_samples_with_fields_is_an_error_unless_the_stream_runs_whole():
    stream = Numbers(lambda: (None if n == 18 else {"n": n} for n in range(22)))
    theirs = DataLoader(stream, 4, collate_fn=list)
    with pytest.raises(ppa.InputError, match=r"a sample is None.*whole=True"):
        built(theirs)
    ppa.build(pipeline := ppa.from_torch(theirs, whole=True), "store", split="packed", workers=1)
    assert list(ppa.Loader(pipeline, "store", workers=0)) == list(theirs)


class AsksAboutItsResult(IterableDataset):
    def __init__(self, first, drops):
        self.transform, self.first, self.drops = transforms.PILToTensor(), first, drops

    def __iter__(self):
        for number in range(20):
            image = self.transform(Image.fromarray(pixels(number, 4, 4)))
            is_asked = number >= self.first
            is_tensor = is_asked and isinstance(image, torch.Tensor)
            if is_tensor or not (is_asked and self.drops):
                yield image, number + 100 * (is_tensor and number == 19)


@pytest.mark.parametrize("drops", [False, True])
def test_a_stream_that_asks_what_its_result_is_gets_the_real_one_or_is_refused(drops):
    theirs = DataLoader(AsksAboutItsResult(3, drops), 20)
    assert_identical(list(ppa.Loader(built(theirs, workers=1), "store")), list(theirs))
    with pytest.raises(ppa.InputError, match="does not hand on its transform's result"):
        built(AsksAboutItsResult(19, drops), "late")


@pytest.mark.parametrize("folder", ["parts", "."])
@pytest.mark.slow
def test_a_new_or_lost_file_in_a_folder_that_the_stream_lists_makes_the_store_stale(folder):
    def write(number):
        Path(folder, f"{number}.txt").write_text(" ".join(map(str, range(number, number + 20))))

    def read():
        paths = sorted(Path(folder).glob("*.txt"))
        return (int(word) for path in paths for word in path.read_text().split())

    os.makedirs(folder, exist_ok=True)
    for number in (100, 200, 300):
        write(number)
    pipeline = built(theirs := DataLoader(Numbers(read), 99))
    Path("training.log").touch()
    assert_identical(list(ppa.Loader(pipeline, "store")), list(theirs))
    for change in (lambda: write(400), Path(folder, "200.txt").unlink):
        change()
        with pytest.raises(ppa.StoreError, match="is stale"):
            ppa.Loader(pipeline, "store")
        built(theirs, allow_drop=True)
        assert_identical(list(ppa.Loader(pipeline, "store")), list(theirs))
