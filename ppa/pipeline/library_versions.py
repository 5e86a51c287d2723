"""The versions of installed libraries, by the names under which they are imported."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from ppa.pipeline.dependency_scan import module_location


def _installed_in(folder: Path, names: list[str]) -> dict[str, str]:
    """Versions by the RECORD files. `metadata.packages_distributions` takes seconds for this."""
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
    """The versions of these modules' packages, by top-level name, but not of Python's or ppa's.

    One that no installer has recorded has a digest of its file for a version.
    """
    names = {module.partition(".")[0] for module in modules} - {"ppa", *sys.stdlib_module_names}
    files = {name: Path(found) for name in sorted(names) if (found := module_location(name))}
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
    """Says which of the recorded libraries are now installed in another version, if any are."""
    now = installed_versions(recorded)
    changed = (name for name in now if recorded.get(name, now[name]) != now[name])
    return ", ".join(f"{it} has gone from {recorded[it]} to {now[it]}" for it in changed) or None
