"""Each method of `StoragePath` does the same for a local folder and for a prefix on S3."""

import pytest

import ppa
from ppa.storage import lease, url
from ppa.storage.locations import parse_location, storage_path


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    root = tmp_path if request.param == "local" else request.getfixturevalue("s3").url
    (path := storage_path(root) / "a" / "b").mkdir(parents=True, exist_ok=True)
    return path


def test_every_way_of_reading_gives_the_files_bytes(folder, monkeypatch):
    monkeypatch.setattr(url, "REQUEST_BYTES", 4)
    (path := folder / "file").write_bytes(b"0123456789")
    assert (path.read_range(2, 3), path.read_range(2, 0)) == (b"234", b"")
    assert b"".join(map(bytes, path.read_chunks())) == b"0123456789"
    assert path.memory_map().to_pybytes() == b"0123456789"
    with path.local_file() as local:
        assert local.read_bytes() == b"0123456789"
    bytes_at = folder.map_reads(lambda offset: path.read_range(offset, 1), [9, 0], large=False)
    assert list(bytes_at) == [b"9", b"0"]


def test_a_staged_file_appears_only_when_it_is_committed(folder):
    with folder.staging_file("file.partial") as staged:
        staged.write(b"abc")
        assert not (folder / "file").exists()
        (folder / "file").commit(staged)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"file": b"abc"}


def test_files_and_folders_are_measured_and_removed(folder):
    for path in (folder / "one", folder / "two", kept := folder.parent / "b2"):
        path.write_bytes(b"abc")
    assert (folder.total_bytes(), kept.total_bytes()) == (6, 3)
    (folder / "one").remove_all()
    assert [path.name for path in folder.iterdir()] == ["two"]
    folder.remove_all()
    assert list(folder.parent.iterdir()) == [kept]


def test_a_folders_lock_has_one_holder(folder, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.2)
    with (lock := (folder / "marker").lock()).held(wait=True):
        with (folder / "marker").lock().held(wait=False) as acquired:
            assert not acquired
        lock.confirm()
    with (folder / "marker").lock().held(wait=False) as acquired:
        assert acquired


def test_any_other_scheme_of_fsspecs_is_read():
    (path := storage_path("memory://ppa-test/file")).write_bytes(b"abc")
    assert (path.read_range(1, 2), path.parent.total_bytes()) == (b"bc", 3)
    path.remove_all()


@pytest.mark.parametrize("text", ["s3://key:secret@bucket/a", "https://host/a?token=1"])
def test_a_url_with_credentials_is_refused(text):
    with pytest.raises(ppa.InputError, match="has credentials or a query"):
        parse_location(text)
