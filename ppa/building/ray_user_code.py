"""Sending users' own modules to Ray nodes, which may lack them or have older copies."""

import importlib
import importlib.util
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from ppa.pipeline.dependency_scan import is_users_module

PackageSources = dict[str, dict[str, bytes]]
"""By top-level name, the text of each file, by its path from where that name is found."""

_unpacked: list[tempfile.TemporaryDirectory[str]] = []


def collect_user_packages() -> PackageSources:
    """The source of the user's imported modules. A script or a notebook is pickled by value."""
    packages: PackageSources = defaultdict(dict)
    for name, module in list(sys.modules.items()):
        if is_users_module(module) and getattr(module.__spec__, "name", None) == name:
            file, parts = Path(module.__file__ or ""), name.split(".")
            if file.suffix == ".py" and file.is_file():
                depth = len(parts) + (file.stem == "__init__")
                packages[parts[0]]["/".join(file.parts[-depth:])] = file.read_bytes()
    return dict(packages)


def _has_same_copy(name: str, files: dict[str, bytes]) -> bool:
    if not (found := importlib.util.find_spec(name)):
        return False
    root = Path(next(iter(found.submodule_search_locations or [found.origin or ""]))).parent
    return all((root / it).is_file() and (root / it).read_bytes() == files[it] for it in files)


def make_importable(packages: PackageSources) -> None:
    """Unpack them, but prefer a node's identical copy: it may have data files beside it."""
    lacking = {name: files for name, files in packages.items() if not _has_same_copy(name, files)}
    # Ray reuses a driver's workers, which may have imported the code of an earlier build.
    for name in [it for it in sys.modules if it.partition(".")[0] in lacking]:
        del sys.modules[name]
    _unpacked.append(folder := tempfile.TemporaryDirectory(prefix="ppa-code-"))
    for path, text in (item for files in lacking.values() for item in files.items()):
        (file := Path(folder.name, path)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text)
    sys.path.insert(0, folder.name)
    importlib.invalidate_caches()
