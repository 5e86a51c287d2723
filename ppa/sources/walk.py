"""Finding the files that a path stands for."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ppa.errors import InputError
from ppa.remote.url import Location, Status, Url, is_url
from ppa.sources.heldout import are_purposes as are_purposes
from ppa.sources.heldout import purposes as purposes

_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "__pycache__"})
STORE_MARKER = ".ppa-store"
_NUMBERS = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def root_of(path: str, ask: bool = True) -> Location:
    """The folder that keys are relative to: `path` itself, or the part before its wildcards.

    Without `ask`, no server is asked whether a URL is a single object.
    """
    if is_url(path):
        url = Url(path)
        while url != url.parent and (
            glob.has_magic(url.text[len(url.server) :]) or _NUMBERS.search(url.text)
        ):
            url = url.parent
        return url.parent if ask and url.text == path and url.is_file() else url
    root = Path(path)
    while not os.path.isdir(root) and (
        glob.has_magic(str(root)) or _NUMBERS.search(str(root)) or os.path.isfile(root)
    ):
        root = root.parent
    return root


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def is_store(folder: str | Path) -> bool:
    """One that is built inside its source must not become a class, or a table, of that source."""
    return os.path.exists(f"{folder}/{STORE_MARKER}")


def walk(folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The files below `folder`, relative and sorted. Links are followed, except round a loop."""
    real = os.path.realpath(folder)
    if real in above or (prefix and is_store(folder)):
        return
    names, folders = [], set()
    try:
        with os.scandir(folder) as scan:
            for entry in scan:
                linked = entry.is_symlink()  # os.path's tests survive a link to itself
                if os.path.isdir(entry) if linked else entry.is_dir():
                    folders.add(entry.name)
                elif not (os.path.isfile(entry) if linked else entry.is_file()):
                    continue
                if not is_litter(entry.name):
                    names.append(entry.name)
    except OSError as error:
        raise InputError(
            f"{folder} can't be listed: {error.strerror}. Check its permissions."
        ) from None
    names.sort()
    for name in names:
        if name in folders:
            yield from walk(f"{folder}/{name}", f"{prefix}{name}/", above | {real})
        else:
            yield prefix + name


def _numbered(pattern: str) -> Iterator[str]:
    """Spell out `shard-{00..15}.tar`."""
    if not (found := _NUMBERS.search(pattern)):
        yield pattern
        return
    for number in range(int(found[1]), int(found[2]) + 1):
        yield from _numbered(pattern.replace(found[0], str(number).zfill(len(found[1])), 1))


def _required(root: Location, pattern: str, exists: bool) -> str:
    """Unlike a wildcard's, each of a range's files must exist."""
    if not (exists or glob.has_magic(pattern)):
        raise InputError(f"{root / pattern} does not exist. Restore it, or correct the range.")
    return pattern


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not (parts and pattern):
        return not (parts or pattern)
    if pattern[0] == "**":
        rest = pattern[1:]
        return not rest or _matches(parts, rest) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _in_order(keys: Iterable[str]) -> list[str]:
    wanted = (key for key in keys if not any(map(is_litter, key.split("/"))))
    return sorted(wanted, key=lambda key: key.split("/"))


def find_objects(path: str) -> dict[str, Status]:
    """As `find`, for a URL: the same keys in the same order as for a folder of the same files."""
    root = Url(str(root_of(path)))
    patterns = list(_numbered(path[len(root.text) + 1 :]))
    if patterns[0] and not glob.has_magic(patterns[0]):  # which a server need not be able to list
        found = root.statuses(patterns)
        return {
            key: found[key] for key in _in_order(_required(root, p, p in found) for p in patterns)
        }
    if not (found := root.find()):
        raise InputError(f"{root} does not exist. Correct the source's path, or pass --data PATH.")
    stores = tuple(k.removesuffix(STORE_MARKER) for k in found if k.endswith(f"/{STORE_MARKER}"))
    globs = [(pattern or "**").split("/") for pattern in patterns]
    keys = (key for key in found if any(_matches(key.split("/"), it) for it in globs))
    return {key: found[key] for key in _in_order(keys) if not key.startswith(stores)}


def pattern_of(path: str) -> str:
    if isinstance(root := root_of(path), Url):
        return path[len(root.text) + 1 :]
    pattern = "" if root == Path(path) else str(Path(path).relative_to(root))
    return glob.escape(pattern) if os.path.isfile(path) else pattern


def find(path: str) -> Iterator[str]:
    """The files of a folder, a glob or a single path, relative to `root_of(path)`."""
    if is_url(path):
        return iter(find_objects(path))
    root, pattern = Path(str(root_of(path))), pattern_of(path)
    if not os.path.isdir(root):
        raise InputError(f"{root} does not exist. Correct the source's path, or pass --data PATH.")
    if not pattern:
        return walk(str(root))
    keys = (
        key
        for spelt in (_required(root, it, os.path.exists(root / it)) for it in _numbered(pattern))
        for key in glob.iglob(spelt, root_dir=root, recursive=True)
        if os.path.isfile(root / key)
    )
    return iter(_in_order(keys))


def containers(path: str, endings: tuple[str, ...]) -> list[str]:
    """The files that each hold many samples."""
    names = [name for name in find(path) if name.lower().endswith(endings)]
    if not names:
        raise InputError(
            f"{path} holds no file that ends in {', '.join(endings)}. "
            "Correct the source's path, or pass --data PATH."
        )
    if not pattern_of(path) and len(found := purposes(names)) > 1:
        raise InputError(
            f"{path} holds files for {' and '.join(sorted(found))}, which would be mixed. "
            "Name one's folder, or a glob such as **/train*."
        )
    return names
