"""The versions of installed libraries, by the names under which they are imported."""

import contextlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash


def _file_of(name: str) -> Path | None:
    """A top-level module's file, or a namespace package's folder. Nothing is imported."""
    with contextlib.suppress(ImportError, ValueError):
        if name.isidentifier() and (found := importlib.util.find_spec(name)):
            places = [found.origin] if found.has_location else found.submodule_search_locations
            return next((Path(place) for place in places or () if place), None)
    return None


def _installed_in(folder: Path, names: list[str]) -> dict[str, str]:
    """`metadata.packages_distributions` tells the same, but takes seconds in a large folder."""
    found = defaultdict(list)
    for record in sorted(folder.glob("*.dist-info/RECORD")):
        listed = b"\n" + record.read_bytes()
        # A build such as 2.9.0+cu128 is of the same release as 2.9.0+cpu.
        version = record.parent.stem.partition("-")[2].partition("+")[0]
        for name in names:
            if any(f"\n{name}{end}".encode() in listed for end in "/."):
                found[name].append(version)
    return {name: " and ".join(sorted(set(versions))) for name, versions in found.items()}


def installed_versions(modules: Iterable[str]) -> dict[str, str]:
    """By top-level name, for those that are installed and not Python's or ppa's own.

    One that no installer has recorded has a digest of its file for a version.
    """
    names = {module.partition(".")[0] for module in modules} - {"ppa", *sys.stdlib_module_names}
    files = {name: file for name in sorted(names) if (file := _file_of(name))}
    by_folder = defaultdict(list)
    for name, file in files.items():
        by_folder[file.parents[1] if file.stem == "__init__" else file.parent].append(name)
    versions: dict[str, str] = {}
    for folder, own in by_folder.items():
        versions |= _installed_in(folder, own)
    for name, file in files.items():
        if name not in versions and file.is_file():
            versions[name] = xxhash.xxh3_64_hexdigest(file.read_bytes())
    return dict(sorted(versions.items()))


def describe_version_changes(recorded: Mapping[str, str]) -> str | None:
    """Words for those that are now installed in another version, if any are."""
    changes = [
        f"{name} has gone from {recorded[name]} to {version}"
        for name, version in installed_versions(recorded).items()
        if recorded.get(name, version) != version
    ]
    return ", ".join(changes) or None
