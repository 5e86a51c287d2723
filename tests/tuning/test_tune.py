import gc
import multiprocessing
import os
import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import ppa
from conftest import ROOT, files_of, same, write_photos
from ppa.results.run import find_run
from ppa.store.manifest import Manifest
from ppa.tuning import stand_in
from ppa.tuning.decisions import read_decisions, save_decision
from ppa.tuning.stores import TunedStore, room_in
from slow_rows import InlineRows, Rows, StreamedRows, numbers_in, tuned, tuned_rows, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def _as_a_new_process():
    stand_in._loaders_seeded.clear()


@pytest.fixture
def first_run(tmp_path_factory):
    return tuned_rows(tmp_path_factory.getbasetemp())


@pytest.fixture
def second_run(first_run, tmp_path):
    shutil.copytree(first_run, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def profile_again(second_run, monkeypatch):
    """Stands for a new profile of the same rows, and gives the first run's, which is quicker."""
    profile = Mock(return_value=find_run(Path("store/ppa.duckdb").absolute()))
    monkeypatch.setattr("ppa.tuning.choice.run_profile", profile)
    return profile


def profiles():
    return len(ppa.runs(db="store/ppa.duckdb"))


def stores():
    return sorted(path.parent.name for path in Path("store").glob("*/manifest.json"))


def run(dataset, capsys, **options):
    """What a script would load and print. Its loader is then let go, as at the script's end."""
    numbers = sorted(numbers_in(tuned(dataset, **options)))
    gc.collect()
    printed = capsys.readouterr()
    assert all("%" in line for line in printed.err.splitlines())  # of progress, and no notes
    _, did, _ = printed.out.splitlines()
    return numbers, did


def test_a_first_run_leaves_only_the_documented_files(first_run):
    assert sorted(os.listdir(first_run)) == ["rows", "store"]
    expected = [".ppa-store", "Rows-1", "ppa.duckdb", "tune.json"]
    assert sorted(os.listdir(first_run / "store")) == expected


def test_a_second_run_reuses_the_store_and_prints_three_lines(second_run, capsys):
    before, state = files_of("store/Rows-1"), torch.get_rng_state()
    loader = tuned(Rows("rows"))
    assert torch.equal(torch.get_rng_state(), state)
    slow, did, gain = capsys.readouterr().out.splitlines()
    assert re.fullmatch(
        r"ppa: Slow: .*the dataset's own code \d+%.* of a sample's CPU time\..*", slow
    )
    assert did.startswith("ppa: Reused store/Rows-1 (")
    assert re.fullmatch(r"ppa: Gain: [\d.]+×, measured .* your DataLoader with 0 workers\.", gain)
    assert (profiles(), files_of("store/Rows-1")) == (1, before)

    first, second = list(loader), list(loader)
    assert sorted(numbers_in(first)) == sorted(numbers_in(second)) == list(range(24))
    assert numbers_in(first) != numbers_in(second)
    assert len({float(row[0] % 1) for rows, _ in first + second for row in rows}) > 40
    original = next(iter(DataLoader(Rows("rows"), 8)))
    assert [(it.dtype, it.shape) for it in first[0]] == [(it.dtype, it.shape) for it in original]


@pytest.mark.slow
def test_the_scripts_seed_decides_the_batches_unless_one_is_passed(second_run, capsys):
    def epoch(script_seed, **options):
        with torch.random.fork_rng():
            torch.manual_seed(script_seed)
            return list(tuned(Rows("rows"), quiet=True, **options))

    assert same(epoch(1), epoch(2, seed=1))
    assert not same(epoch(1), epoch(2))
    assert capsys.readouterr() == ("", "")


def test_loaders_differ_as_dataloaders_do_and_take_the_seed_of_a_state(second_run):
    def make(**options):
        return tuned(Rows("rows"), quiet=True, **options)

    with torch.random.fork_rng():
        torch.manual_seed(5)
        first, second = make(), make()
        unseeded = []
        for _ in range(2):  # as two runs of a script without a seed
            torch.seed()
            stand_in._loaders_seeded.clear()
            unseeded.append(make())
    epochs = [list(it) for it in (first, second, *unseeded)]
    assert len({tuple(numbers_in(it)) for it in epochs}) == 4
    assert len({float(row[0]) for it in epochs for rows, _ in it for row in rows}) > 90

    next(batches := iter(first))
    second.load_state_dict(state := first.state_dict())
    assert same(list(second), list(batches))
    with pytest.raises(ppa.InputError, match="saved with seed=5"):
        make(seed=6).load_state_dict(state)


def test_new_and_changed_rows_are_built_without_a_new_profile(second_run, capsys):
    np.save("rows/000.npy", np.full(4, 99, np.float32))
    numbers, did = run(Rows(write_rows("rows", 4, first=24)), capsys)
    assert numbers == [*range(1, 28), 99]
    assert re.match("ppa: (Updated|Rebuilt) store/Rows-1", did)
    assert (profiles(), stores()) == (1, ["Rows-1"])


def test_a_store_with_a_sample_that_the_source_has_lost_is_kept(second_run, capsys):
    before = files_of("store/Rows-1")
    Path("rows/000.npy").replace("rows/100.npy")
    numbers, did = run(Rows("rows"), capsys)
    assert (numbers, stores()) == (list(range(24)), ["Rows-1", "Rows-2"])
    assert "store/Rows-1 stays" in did
    assert files_of("store/Rows-1") == before


@pytest.mark.slow
def test_a_store_that_is_being_read_is_not_rebuilt_for_another_dataset(second_run):
    train = tuned(Rows("rows"), quiet=True)
    val = tuned(Rows(write_rows("val", first=100)), quiet=True)
    assert stores() == ["Rows-1", "Rows-2"]
    assert sorted(numbers_in(train)) == list(range(24))
    assert sorted(numbers_in(val)) == list(range(100, 124))


@pytest.mark.slow
def test_two_datasets_that_take_turns_stop_rebuilding_each_others_store(second_run, capsys):
    write_rows("val", first=100)
    runs = [run(Rows(folder), capsys) for folder in ("val", "rows", "val")]
    assert [numbers[0] for numbers, _ in runs] == [100, 0, 100]
    assert [did.split()[1] for _, did in runs] == ["Rebuilt", "Built", "Reused"]


@pytest.mark.slow
def test_a_sample_that_cant_be_built_leaves_the_error_to_the_loop_and_is_tried_again(
    second_run, capsys, monkeypatch
):
    write_rows("rows", 24, first=24)
    Path("rows/046.npy").write_text("damaged")
    with torch.random.fork_rng():
        loader = tuned(Rows("rows"), loading={"shuffle": False})
    assert re.search("No store could be built: .*46", capsys.readouterr().out)
    with pytest.raises((ppa.SampleError, ValueError)):
        list(loader)
    del loader
    gc.collect()
    assert run(Rows(write_rows("rows", 1, first=46)), capsys)[0] == list(range(48))
    assert stores() == ["Rows-1"]


@pytest.mark.slow
def test_changed_offline_code_rebuilds_the_store_and_spares_other_files(
    profile_again, capsys, monkeypatch
):
    Path("store/Rows-1/notes.txt").write_text("mine")
    read = Rows.read
    monkeypatch.setattr(Rows, "read", lambda self, index: read(self, index) + 100)
    numbers, did = run(Rows("rows"), capsys)
    assert (numbers, stores()) == (list(range(100, 124)), ["Rows-1"])
    profile_again.assert_called_once()
    assert did.startswith("ppa: Rebuilt")
    assert Path("store/Rows-1/notes.txt").read_text() == "mine"


def test_the_loader_goes_on_without_its_store_once_the_dataset_changes(second_run):
    loader = tuned(dataset := Rows("rows"), quiet=True)
    assert loader.pin_memory is False
    dataset.paths.reverse()
    with pytest.warns(UserWarning, match="goes on without it"):
        assert all(row[0] // 1 == 23 - n for it in loader for row, n in zip(*it, strict=True))


def test_only_a_change_that_matters_is_decided_again(second_run):
    (decision,) = read_decisions(Path("store"))
    was = decision.conditions

    def holds(**changes):
        return decision.is_for(decision.dataset, was.model_copy(update=changes))

    assert holds(batch_size=16)
    assert holds(ram_bytes=was.ram_bytes - 2**20)
    assert not holds(batch_size=64)
    assert not holds(num_workers=4)
    assert not holds(cores=2 * was.cores)


@pytest.mark.slow
def test_the_original_is_returned_and_remembered_if_its_own_workers_are_faster(capsys):
    original = DataLoader(InlineRows(write_rows("rows", 480)), 2, num_workers=8)
    for _ in range(2):
        assert tuned(original) is original
        _, did, gain = capsys.readouterr().out.splitlines()
        assert re.match("ppa: Kept your DataLoader, since nothing is (surely )?10% faster", did)
        assert gain.endswith("your DataLoader with 8 workers.")
        assert (profiles(), stores()) == (1, [])


@pytest.mark.slow
def test_no_store_is_built_or_kept_beyond_storage(profile_again, capsys):
    numbers, did = run(Rows("rows"), capsys, storage="100B")
    assert (numbers, stores()) == (list(range(24)), [])
    assert "There is no room for a faster store" in did


def test_room_is_what_the_disk_and_the_other_stores_leave(second_run, monkeypatch):
    (store,) = TunedStore.all_in(folder := Path("store"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert room_in(folder, None) == 800_000
    assert room_in(folder, 500_000) == 500_000 - store.total_bytes
    assert room_in(folder, 500_000, replaced=store) == 500_000


@pytest.mark.parametrize("change", ["room for a faster store", "damaged decisions"])
def test_it_decides_again_and_keeps_the_original_if_that_fails(
    change, second_run, capsys, monkeypatch
):
    (decision,) = read_decisions(Path("store"))
    save_decision(Path("store"), decision.changed(wanted_bytes=1000))
    if change == "damaged decisions":
        Path("store/tune.json").write_text('[{"dataset"')
    monkeypatch.setattr("ppa.tuning.choice.run_profile", lambda *_: 1 / 0)
    assert tuned(original := DataLoader(Rows("rows"), 8)) is original
    assert "since tuning failed: ZeroDivisionError" in capsys.readouterr().out
    assert stores() == ["Rows-1"]


def test_the_original_is_kept_if_the_folder_would_have_to_change_and_cant(second_run, capsys):
    Path("store/.ppa-store").unlink()
    Path("store/.ppa-store").mkdir()  # which not even root can lock
    assert tuned(original := DataLoader(Rows("rows"), 1)) is original
    assert "store can't be written: Is a directory." in capsys.readouterr().out


@pytest.mark.slow
def test_a_stream_is_stored_once_and_has_a_length(capsys, monkeypatch):
    write_rows("rows")
    for action in ("Built", "Reused"):
        loader = tuned(DataLoader(StreamedRows("rows"), 8))
        assert f"ppa: {action} store/StreamedRows-1" in capsys.readouterr().out
        assert (len(loader), sorted(numbers_in(loader))) == (3, list(range(24)))

    refuse = Mock(side_effect=ppa.InputError("the stream is random."))
    monkeypatch.setattr(TunedStore, "build", refuse)
    shutil.rmtree("store/StreamedRows-1")
    original = DataLoader(StreamedRows("rows"), 8)
    for _ in range(2):
        assert tuned(original) is original
        assert "No store could be built: the stream is random." in capsys.readouterr().out
    assert refuse.call_count == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr("ppa.tuning.stand_in.FRAMEWORKS", ())  # which other tests import
    assert tuned(original) is original
    assert "so pass world_size" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_that_is_killed_while_it_builds_goes_on_from_there(second_run, capsys):
    (decision,) = read_decisions(Path("store"))
    small_shards = replace(decision.strategy, shard_bytes=64)
    shutil.rmtree("store/Rows-1")
    save_decision(Path("store"), decision.changed(strategy=small_shards))
    write_rows("rows", 24, first=24)

    def killed():
        Manifest.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        tuned(Rows("rows"))

    (process := multiprocessing.get_context("fork").Process(target=killed)).start()
    process.join()
    assert (process.exitcode, stores()) == (-signal.SIGKILL, [])
    (scratch := Path("store/.ppa-scratch-killed")).mkdir()
    (scratch / ".ppa-scratch").touch()
    shards = {it: it.stat().st_mtime_ns for it in Path("store").glob("*/shard-*.arrow")}
    assert len(shards) > 1
    assert run(Rows("rows"), capsys)[0] == list(range(48))
    assert (profiles(), stores()) == (1, ["Rows-1"])
    assert {it: it.stat().st_mtime_ns for it in shards} == shards
    assert not scratch.exists()


class OwnLoop(DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__())


def test_a_dataloader_that_ppa_cant_take_is_returned_unless_options_need_ppa(capsys):
    original = OwnLoop(Rows(write_rows("rows")))
    assert tuned(original, device="cpu", seed=3) is original
    _, did, _ = capsys.readouterr().out.splitlines()
    assert did.startswith("ppa: Kept your DataLoader, since ppa can't take it: OwnLoop has")
    assert os.listdir() == ["rows"]
    with pytest.raises(ppa.InputError, match="no batches with channels_last"):
        tuned(original, channels_last=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": "photos/cache"}, "take it for a class"),
        ({"store": "."}, "files that are not a store's"),
        ({"store": "s3://bucket/store"}, "must be a local folder"),
        ({"storage": "much"}, "storage takes a number with a unit"),
        ({"budget": "-1s"}, "budget must be above zero"),
        ({"sead": 1}, 'Did you mean "seed"'),
        ({"workers": -1}, "workers must be a whole number"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(options, message):
    dataset = Subset(
        ImageFolder(write_photos(Path("photos"), 3), lambda image: image.width), [0, 1]
    )
    with pytest.raises(ppa.InputError, match=message):
        tuned(dataset, **options)
    assert (os.listdir(), len(os.listdir("photos"))) == (["photos"], 3)


def test_a_dataset_in_place_of_a_dataloader_is_refused():
    with pytest.raises(ppa.InputError, match="takes a DataLoader, not a Rows"):
        ppa.tune(Rows(write_rows("rows")))


@pytest.mark.slow
def test_the_manuals_example_runs(capsys):
    write_photos(Path("photos"), 40)
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/speed-up.md").read_text(), re.S)[
        1
    ]
    exec(code.replace('store="store"', 'store="store", budget="2s"'), scope := {})
    assert (scope["images"].shape, scope["labels"].dtype) == ((8, 3, 224, 224), torch.int64)
    assert len(capsys.readouterr().out.splitlines()) == 3
