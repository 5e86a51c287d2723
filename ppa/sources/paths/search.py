"""Listing the files of a source's path, which is a folder, a glob, a file or a URL."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from ppa.errors import InputError
from ppa.sources.paths import held_out
from ppa.sources.paths.globs import GlobMatcher, MatchProgress, escape, is_pattern
from ppa.sources.paths.walk import FolderWalk, is_hidden_or_junk, is_store
from ppa.storage.locations import Location, is_url
from ppa.storage.url import ObjectStatus, Url

MAX_OBJECTS_BY_NAME = 1_000_000
_FIRST_ASKED = 16

IsWanted = Callable[[str], bool]


def root_of(path: str, ask: bool = True) -> Location:
    """The folder that keys are relative to: `path` itself, or the part before its wildcards.

    Without `ask`, no server is asked whether a URL is a single object.
    """
    if is_url(path):
        url = Url(path)
        while url != url.parent and _is_in_pattern(url.text.split("/", 3)[3], path):
            url = url.parent
        return url.parent if ask and url.text == path and url.is_file() else url
    root = Path(path)
    while not os.path.isdir(root) and (_is_in_pattern(str(root), path) or os.path.isfile(root)):
        root = root.parent
    return root


def _is_in_pattern(start: str, path: str) -> bool:
    """Whether the start of a path is a pattern, or ends within a list such as `{a/b,c}`."""
    return is_pattern(start) or (start.count("{") > start.count("}") and is_pattern(path))


def pattern_of(path: str) -> str:
    """The part of `path` below `root_of(path)`. It is empty for a folder."""
    if isinstance(root := root_of(path), Url):
        return path[len(root.text) + 1 :]
    pattern = "" if root == Path(path) else str(Path(path).relative_to(root))
    return escape(pattern) if os.path.isfile(path) else pattern


class FileSearch:
    """Iterates over the wanted files of a folder, glob or single path, locally or at a URL.

    They are sorted, and relative to `root`. A URL gives the same keys as a folder of its files.
    A broken link is an error if its name is wanted, or if it may have led to a folder.
    """

    def __init__(self, path: str, is_wanted: IsWanted | None = None) -> None:
        self.path, self.root, self.pattern = path, root_of(path), pattern_of(path)
        self.matcher = GlobMatcher(self.pattern)
        self._is_wanted = is_wanted or (lambda key: True)
        self._has_unwanted = False
        self.statuses: dict[str, ObjectStatus] = {}
        """At a URL, those of the objects that have been found."""
        self.stores: list[str] = []
        """The stores that were passed over, each with a slash at its end."""
        self.passed_over: list[str] = []
        """Names that stand for no data, such as pipes."""

    def __iter__(self) -> Iterator[str]:
        found = False
        for key in self._objects(self.root) if isinstance(self.root, Url) else self._files():
            found = True
            yield key
        first, *others = self.matcher.patterns
        is_plain_glob = not (others or first.ranges)
        if not found and (self._has_unwanted or is_plain_glob):
            return  # the caller says what it was looking for
        if missing := self.matcher.missing():
            raise self._missing_name_error(missing)

    def _missing_name_error(self, name: str) -> InputError:
        return InputError(
            f"{self.root / name} does not exist, or has no samples. Restore it, or correct the "
            "range or list in the source's path."
        )

    def _missing_root_error(self) -> InputError:
        return InputError(
            f"{self.root} does not exist. Correct the source's path, or pass --data PATH."
        )

    def _accepts(self, key: str) -> bool:
        self._has_unwanted |= not (wanted := self._is_wanted(key))
        return wanted

    def _files(self) -> Iterator[str]:
        if not os.path.isdir(root := str(self.root)):
            raise self._missing_root_error()
        if os.path.isfile(self.path):  # whose folder need not be listed
            self.matcher.record([(0, ())])
            return filter(self._accepts, [os.path.basename(self.path)])
        walk = FolderWalk(root, self.matcher, self._accepts)
        self.stores, self.passed_over = walk.stores, walk.passed_over
        return iter(walk)

    def _objects(self, root: Url) -> Iterator[str]:
        listed = self._objects_by_name(root) or root.find()
        if not listed:
            raise self._missing_root_error()
        names_in = defaultdict[str, list[str]](list)
        for key in listed:
            names_in[key[: key.rfind("/") + 1]].append(key.rpartition("/")[2])
        self.stores = [prefix for prefix, names in names_in.items() if prefix and is_store(names)]
        stores = tuple(self.stores)

        @functools.lru_cache(1)
        def progress_in(folder: str) -> MatchProgress:
            progress = self.matcher.start
            for name in folder.split("/") if folder else ():
                progress = self.matcher.inside(progress, name, is_hidden_or_junk(name))
            return progress

        for key in sorted(listed, key=lambda key: key.split("/")):
            folder, _, name = key.rpartition("/")
            found = self.matcher.matches(progress_in(folder), name, is_hidden_or_junk(name))
            if found and not key.startswith(stores) and self._accepts(key):
                self.matcher.record(found)
                self.statuses[key] = listed[key]
                yield key

    def _objects_by_name(self, root: Url) -> dict[str, ObjectStatus]:
        """Ask for the objects that a path without wildcards names, which needs no right to list.

        The result is empty if the path has wildcards, or names folders.
        """
        patterns = self.matcher.patterns
        if any(it.is_wild for it in patterns):
            return {}
        if sum(it.count for it in patterns) > MAX_OBJECTS_BY_NAME:
            raise InputError(
                f"{self.path} names over {MAX_OBJECTS_BY_NAME:,} objects. Correct the range, or "
                "use a wildcard."
            )
        names = (name for it in patterns for name in it.expansions())
        found: dict[str, ObjectStatus] = {}
        # In growing batches, so that a range which is far too long is soon found out.
        while batch := list(itertools.islice(names, _FIRST_ASKED + 8 * len(found))):
            found |= root.statuses(batch)
            if gone := next((name for name in batch if name not in found), None):
                if _has_objects(root / gone):
                    return {}
                raise self._missing_name_error(gone)
        return found


def _has_objects(folder: Url) -> bool:
    try:
        return bool(folder.find())
    except InputError:  # one may be allowed to read, but not to list
        return False


def mixed_parts_error(root: Location, names: list[str], remedy: str) -> InputError:
    """The error for a source that holds both training and held-out data."""
    beside = " beside other samples" if len(names) == 1 else ""
    return InputError(
        f"{root} holds {' and '.join(names[:6])}{beside}, so training and held-out data would be "
        f"mixed. {remedy}"
    )


def find_containers(
    path: str, endings: tuple[str, ...], is_wanted: IsWanted | None = None
) -> list[str]:
    """Find the files that each hold many samples, such as tables. Refuses mixed parts."""
    search = FileSearch(
        path, lambda name: name.lower().endswith(endings) and (not is_wanted or is_wanted(name))
    )
    if not (names := list(search)):
        raise InputError(
            f"{path} holds no file that ends in {', '.join(endings)}. "
            "Correct the source's path, or pass --data PATH."
        )
    if mixed := held_out.mixed_containers(names, held_out.purposes_named(search.pattern)):
        raise mixed_parts_error(
            search.root,
            mixed,
            "Name one part's file or folder, or a glob such as **/train*. To take several, name "
            "each, as in {train,val}*.",
        )
    return names
