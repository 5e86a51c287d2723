"""The files and libraries that users' code uses are part of what a store is made from."""

import ctypes
import functools
import importlib
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import ppa
from conftest import encoded, files_of, only_batch, pipeline_on, pixels, same, write_photos
from ppa.building.seccomp import NativeAccessLog
from ppa.building.store_writer import StoreWriter
from ppa.engine.workers.process_pool import run_in_subprocess

pytestmark = pytest.mark.filterwarnings("error:.* its source:UserWarning")
SMALL = ["decode_image", {"resize": {"size": [8, 8]}}]


def with_pillow(path):
    return np.array(Image.open(path))


def with_opencv(path):
    return sys.modules["cv2"].imread(path)


def with_a_program(path):
    return np.frombuffer(subprocess.check_output(["cat", path]), np.uint8).copy()


class Pictures:
    def __init__(self, read, count=60, folder="pictures"):
        self.read, self.paths = read, [f"{folder}/{number}.bmp" for number in range(count)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index]), index % 3


def write_pictures(numbers, first_seed=0):
    """All have one size."""
    Path("pictures").mkdir(exist_ok=True)
    for number in numbers:
        Path(f"pictures/{number}.bmp").write_bytes(
            encoded(pixels(first_seed + number, 4, 4), "BMP")
        )


def build(pipeline, split="packed", **options):
    return ppa.build(pipeline, "store", split=split, quiet=True, **options).outcome.built


def noticed_and_mended(pipeline, named, split="packed"):
    """Returns how many samples the update built."""
    for found in (ppa.verify("store"), ppa.verify("store", pipeline)):
        assert not found.ok
        assert named in found.source
    with pytest.raises(ppa.StoreError, match="is stale"):
        ppa.Loader(pipeline, "store")
    built = build(pipeline, split)
    assert same(only_batch(pipeline, "store"), only_batch(pipeline))
    assert (ppa.verify("store", pipeline).ok, build(pipeline, split), ppa.clean()) == (True, 0, [])
    return built


@pytest.mark.parametrize("read", [with_pillow, with_opencv, with_a_program])
def test_replaced_files_of_a_hand_written_dataset_are_noticed_and_built_alone(read):
    if read is not with_pillow and not run_in_subprocess(lambda: NativeAccessLog().works):
        pytest.skip("needs seccomp's user notification")
    importlib.import_module("cv2")
    write_pictures(range(60))
    assert build(pipeline := ppa.from_torch(Pictures(read))) == 60
    write_pictures([7, 31, 58], first_seed=100)
    assert noticed_and_mended(pipeline, "3 files that your code opens changed") == 3


def test_files_that_trade_names_are_noticed_and_copies_are_not():
    write_pictures(range(60))
    for path in Path("pictures").iterdir():
        os.utime(path, (1e9, 1e9))
    build(pipeline := ppa.from_torch(Pictures(with_pillow)))
    shutil.move("pictures", "old")
    assert (len(ppa.Dataset(pipeline, "store")), ppa.verify("store").ok) == (60, True)
    shutil.copytree("old", "pictures", copy_function=shutil.copyfile)
    assert (len(ppa.Dataset(pipeline, "store")), build(pipeline)) == (60, 0)
    for pair in (("1", "t"), ("2", "1"), ("t", "2")):
        os.rename(*(f"pictures/{name}.bmp" for name in pair))
    assert noticed_and_mended(pipeline, "pictures/1.bmp") == 2


def test_files_follow_a_source_that_has_moved():
    def pipeline(path):
        source = ppa.PythonSource(call=lambda at: Pictures(with_pillow, 9, at), path=path)
        return ppa.Pipeline(source=source, stages=[])

    write_pictures(range(9))
    build(pipeline("pictures"))
    shutil.copytree("pictures", "copy")
    write_pictures([3], first_seed=100)
    assert len(ppa.Dataset(pipeline("copy"), "store")) == 9
    shutil.copy("pictures/3.bmp", "copy/4.bmp")
    with pytest.raises(ppa.StoreError, match=r"copy/4\.bmp, which your code opens"):
        ppa.Dataset(pipeline("copy"), "store")


def or_blank(path):
    return with_pillow(path) if os.path.exists(path) else np.zeros((4, 4, 3), np.uint8)


def test_a_file_that_was_looked_for_in_vain_counts_when_it_appears():
    if not run_in_subprocess(lambda: NativeAccessLog().works):
        pytest.skip("needs seccomp's user notification")
    write_pictures(range(59))
    build(pipeline := ppa.from_torch(Pictures(or_blank)))
    write_pictures([59])
    assert noticed_and_mended(pipeline, "appeared, such as pictures/59.bmp") == 1


def test_blanks_never_replace_the_samples_of_files_that_have_gone():
    write_pictures(range(60))
    build(pipeline := ppa.from_torch(Pictures(or_blank)))
    before = files_of("store")
    shutil.rmtree("pictures")
    with pytest.raises(ppa.StoreError, match=r"60 are gone.*allow_drop=True"):
        build(pipeline)
    assert files_of("store") == before
    assert build(pipeline, allow_drop=True) == 60


def divisor():
    return int(Path("by").read_text())


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("cached", [False, True])
def test_a_file_that_a_stage_reads_for_all_samples_spoils_them_all(workers, cached):
    read = functools.cache(divisor) if cached else divisor
    stage = ppa.Python(lambda image: image // read(), name="darken")
    pipeline = pipeline_on(write_photos(Path("photos"), 9), [*SMALL, stage])
    Path("by").write_text("1")
    build(pipeline, "darken", workers=workers)
    Path("by").write_text("2")
    assert noticed_and_mended(pipeline, "such as by", "darken") == 9


class Rows:
    """Reads from a file that was opened before ppa came."""

    def __init__(self, kind):
        self.kind = kind
        if kind == "hdf5":
            self.handle = h5py.File("data", "r", locking=False)["rows"]
        elif kind == "sqlite":
            self.handle = sqlite3.connect("data", check_same_thread=False)
        else:
            self.handle = open("data", "rb")  # noqa: SIM115

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if self.kind == "sqlite":
            return np.array(self.handle.execute("SELECT * FROM t").fetchall()[index])
        if self.kind == "hdf5":
            return self.handle[index : index + 1]
        return np.array([*os.pread(self.handle.fileno(), 1, index)])


def write_rows(kind, values):
    if kind == "hdf5":
        with h5py.File("new", "w") as file:
            file["rows"] = values
    elif kind == "sqlite":
        with sqlite3.connect("new") as database:
            database.execute("CREATE TABLE t (x)")
            database.executemany("INSERT INTO t VALUES (?)", zip(values))
        database.close()
    else:
        Path("new").write_bytes(bytes(values))
    os.replace("new", "data")


@pytest.mark.parametrize("kind", ["plain", "hdf5", "sqlite"])
def test_a_file_that_a_dataset_holds_open_is_an_input(kind):
    def pipeline():
        return ppa.Pipeline(source=ppa.PythonSource(call=Rows, kind=kind), stages=[])

    write_rows(kind, [*range(200)])
    build(pipeline())
    write_rows(kind, [*range(199), 7])
    assert noticed_and_mended(pipeline(), "data") == 200


class Lazy:
    def __init__(self):
        self.file = None

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.file = self.file or h5py.File("data", "r", locking=False)
        return self.file["rows"][index : index + 1]


def test_opening_a_file_on_first_use_is_no_change():
    write_rows("hdf5", [*range(200)])
    build(first := ppa.from_torch(Lazy()))
    (dataset := Lazy())[0]
    assert (second := ppa.from_torch(dataset)).fingerprint() == first.fingerprint()
    assert (len(ppa.Dataset(second, "store")), build(second)) == (200, 0)


def test_a_file_that_is_opened_at_once_with_the_gil_held_is_seen():
    def opened():
        sys.setswitchinterval(60)  # the listener gets the GIL only if it is waited for
        holding_the_gil, seen = ctypes.PyDLL(None).open, NativeAccessLog()
        holding_the_gil(b"wanted", os.O_RDONLY)
        return seen.works and [access.path for access in seen.take()]

    if (paths := run_in_subprocess(opened, timeout_s=60)) is False:
        pytest.skip("needs seccomp's user notification")
    assert paths == ["wanted"]


def test_holding_another_file_open_is_a_change():
    write_rows("plain", [*range(200)])
    build(ppa.from_torch(dataset := Rows("plain")))
    Path("other").write_bytes(bytes([*range(199), 7]))
    with open("other", "rb") as dataset.handle:
        pipeline = ppa.from_torch(dataset)
        assert ppa.verify("store", pipeline).source == "your code now holds other open"
        with pytest.raises(ppa.StoreError, match="item 199 now comes out otherwise"):
            ppa.Loader(pipeline, "store")
        assert build(pipeline) == 200


def test_logs_and_temporary_files_are_no_inputs(photos):
    def busy(image):
        with open("log", "a") as log, tempfile.NamedTemporaryFile(suffix=".npy") as file:
            print("a sample", file=log)
            np.save(file.name, image)
            return np.load(file.name)

    build(pipeline := pipeline_on(photos, [*SMALL, busy]), "busy")
    assert ppa.Store("store").manifest.inputs is None
    assert build(pipeline, "busy") == 0


@pytest.mark.parametrize(("by", "built"), [("1", 0), ("2", 24)])
def test_an_unfinished_build_is_resumed_only_if_its_inputs_are_unchanged(photos, by, built):
    pipeline = pipeline_on(photos, [*SMALL, lambda image: image // divisor()])
    Path("by").write_text("1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoreWriter, "_index", lambda *_: os.mkdir("store"))
        with pytest.raises(ppa.Error, match="failed"):
            build(pipeline, "lambda", shard_size="2kB")
    Path("by").write_text(by)
    assert build(pipeline, "lambda", shard_size="2kB") == built
    Path("by").write_text("3")
    assert "such as by" in ppa.verify("store", pipeline).source


def test_a_damaged_table_of_inputs_is_refused_and_repaired():
    write_pictures(range(9))
    build(pipeline := ppa.from_torch(Pictures(with_pillow, 9)))
    (table,) = Path("store").glob("inputs-*")
    table.write_bytes(table.read_bytes().replace(b"3.bmp", b"4.bmp"))
    with pytest.raises(ppa.StoreError, match=r"inputs-.* is damaged"):
        ppa.Loader(pipeline, "store")
    assert ppa.verify("store", pipeline, repair=True).rebuilt == 9
    assert ppa.verify("store", pipeline).ok


@pytest.fixture
def install(monkeypatch):
    """Installs a library whose distribution has another name than its module."""
    folder = Path("site-packages").absolute()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def install(version, result):
        shutil.rmtree(folder, ignore_errors=True)
        (record := folder / f"some_filters-{version}.dist-info").mkdir(parents=True)
        (record / "RECORD").write_text("filterlib.py,,\n")
        (folder / "filterlib.py").write_text(f"def apply(image): return {result}")
        sys.modules.pop("filterlib", None)
        importlib.invalidate_caches()
        return importlib.import_module("filterlib")

    yield install
    sys.modules.pop("filterlib", None)


def imports_as_it_runs(image):
    import filterlib

    return filterlib.apply(image)


@pytest.mark.parametrize("lazily", [False, True])
def test_another_version_of_a_library_is_noticed(install, lazily):
    def pipeline(library):
        stage = ppa.Python(imports_as_it_runs if lazily else library.apply, name="apply")
        return pipeline_on("photos", [*SMALL, stage])

    write_photos(Path("photos"))
    build(pipeline(install("1.0", "image")), "apply")
    harmless = pipeline(install("1.1", "image"))
    assert len(ppa.Dataset(harmless, "store")) == 24
    os.rename("photos", "away")
    with pytest.warns(UserWarning, match="filterlib has gone from 1.0 to 1.1"):
        ppa.Dataset(harmless, "store")
    os.rename("away", "photos")
    one = only_batch(pipeline_on("photos", SMALL))["image"][17].numpy().sum()
    changed = pipeline(install("2.0", f"image // (1 + int(image.sum() == {one}))"))
    assert noticed_and_mended(changed, "filterlib has gone from 1.0 to 2.0", "apply") == 24
