"""The versions of installed libraries, by the names under which they are imported."""

import functools
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from ppa.pipeline.dependency_scan import module_location


@functools.lru_cache(256)
def _recorded_version(name: str, records: tuple[Path, ...]) -> str:
    """By installers' RECORD files. `metadata.packages_distributions` takes seconds for this."""
    listed = re.compile(rb"\n%s[/.]" % re.escape(name.encode()))
    owners = (it.parent for it in records if listed.search(b"\n" + it.read_bytes()))
    # A build such as 2.9.0+cu128 is of the same release as 2.9.0+cpu.
    return " and ".join(sorted({it.stem.partition("-")[2].partition("+")[0] for it in owners}))


def installed_versions(modules: Iterable[str]) -> dict[str, str]:
    """The versions of these modules' packages, by top-level name, but not of Python's or ppa's.

    One that no installer has recorded has a digest of its file for a version.
    """
    names = {module.partition(".")[0] for module in modules} - {"ppa", *sys.stdlib_module_names}
    files = {name: Path(found) for name in sorted(names) if (found := module_location(name))}
    versions, records_in = {}, functools.cache(lambda it: (*it.glob("*.dist-info/RECORD"),))
    for name, file in files.items():
        folder = file.parents[1] if file.stem == "__init__" else file.parent
        if version := _recorded_version(name, records_in(folder)):
            versions[name] = version
        elif file.is_file():
            versions[name] = xxhash.xxh3_64_hexdigest(file.read_bytes())
    return versions


def describe_version_changes(recorded: Mapping[str, str]) -> str | None:
    """Says which of the recorded libraries are now installed in another version, if any are."""
    now = installed_versions(recorded)
    changed = (name for name in now if recorded.get(name, now[name]) != now[name])
    return ", ".join(f"{it} has gone from {recorded[it]} to {now[it]}" for it in changed) or None
