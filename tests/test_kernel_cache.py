"""Kernels run wherever their cache can't be written or read."""

import errno
import importlib.util
import os
import sys
import tempfile

import numba
import pytest
from numba.core import caching

SOURCE = "from ppa.native import kernel\n@kernel\ndef double(x):\n    return 2 * x\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    (source := tmp_path / "install" / "doubling.py").parent.mkdir()
    source.write_text(SOURCE)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def fresh():
        spec = importlib.util.spec_from_file_location("doubling", source)
        monkeypatch.setitem(
            sys.modules, "doubling", module := importlib.util.module_from_spec(spec)
        )
        spec.loader.exec_module(module)
        assert module.double(4) == 8
        return sum(module.double.stats.cache_hits.values())

    return fresh


@pytest.fixture
def read_only(tmp_path, monkeypatch):
    """Files stand where the folders would be made, which stops root too."""
    (blocked := tmp_path / "install" / "__pycache__").touch()
    monkeypatch.setenv("HOME", str(blocked))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)


def test_a_read_only_install_without_a_home_caches_in_a_temporary_folder(load, read_only):
    assert [load(), load()] == [0, 1]


def test_a_folder_that_others_can_write_to_is_not_used(load, read_only, tmp_path):
    (planted := tmp_path / "tmp" / f"ppa-kernels-{os.getuid()}").mkdir()
    planted.chmod(0o777)
    assert load() == 0
    assert not any(planted.iterdir())


def test_a_full_disk_or_a_torn_cache_only_costs_a_compilation(load, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(caching.IndexDataCacheFile, "_save_data", full)
        assert load() == 0
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(b"")
    assert [load(), load()] == [0, 1]
