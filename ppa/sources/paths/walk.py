"""Walking a local folder: through links, never round a loop, and past stores and hidden files."""

import mimetypes
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ppa.errors import InputError
from ppa.sources.paths.globs import GlobMatcher, MatchProgress

STORE_MARKER = ".ppa-store"
_JUNK_NAMES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "__pycache__"})
_STORE_INDEX = re.compile(r"index-[0-9a-f]{16}\.arrow")

_Inode = tuple[int, int]


def is_hidden_or_junk(name: str) -> bool:
    """Whether a name is hidden, or is one that a system leaves in folders, as `Thumbs.db` is."""
    return name.startswith((".", "~$")) or name.lower() in _JUNK_NAMES


def is_store(names: Collection[str]) -> bool:
    """Whether a folder with these files is a store. A copy may have lost the hidden marker."""
    return STORE_MARKER in names or (
        "manifest.json" in names and any(map(_STORE_INDEX.fullmatch, names))
    )


def _inode(path: str | Path) -> _Inode:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _folders_above(path: str) -> frozenset[_Inode]:
    parents = {*Path(os.path.abspath(path)).parents, *Path(os.path.realpath(path)).parents}
    return frozenset(map(_inode, parents))


@dataclass
class _OpenFolder:
    """A folder on the walk's stack, with the entries that are still to be looked at."""

    prefix: str
    inode: _Inode
    progress: MatchProgress
    above: frozenset[_Inode]
    """A link to one of these is a loop."""
    entries: Iterator[os.DirEntry[str]]
    found_before: int


class FolderWalk:
    """Iterates over the wanted files below a local folder that a glob matches, sorted."""

    def __init__(self, root: str, matcher: GlobMatcher, is_wanted: Callable[[str], bool]) -> None:
        self._root, self._matcher, self._is_wanted = root, matcher, is_wanted
        self.stores: list[str] = []
        self.passed_over: list[str] = []
        """Links to themselves, pipes and devices: names that stand for no data."""
        self._found = 0
        self._prefix_of: dict[_Inode, str] = {}
        self._without_matches: set[tuple[_Inode, MatchProgress]] = set()

    def __iter__(self) -> Iterator[str]:
        try:
            yield from self._keys()
        except OSError as error:
            raise InputError(
                f"{str(error.filename)[:1000]} can't be listed: {error.strerror}. Check its "
                "permissions and its length."
            ) from None

    def _keys(self) -> Iterator[str]:
        stack = self._enter(self._root, "", self._matcher.start, _folders_above(self._root))
        while stack:
            folder = stack[-1]
            for entry in folder.entries:
                key, hidden = folder.prefix + entry.name, is_hidden_or_junk(entry.name)
                kind = self._kind(entry, key, folder)
                if kind == stat.S_IFDIR:
                    if progress := self._matcher.inside(folder.progress, entry.name, hidden):
                        linked = _folders_above(entry.path) if entry.is_symlink() else ()
                        above = folder.above.union(linked)
                        stack += self._enter(entry.path, f"{key}/", progress, above)
                        break
                elif kind and (found := self._matches(key, entry.name, folder)):
                    if kind != stat.S_IFREG:
                        self.passed_over.append(key)
                        continue
                    self._refuse_second_path(folder)
                    self._matcher.record(found)
                    self._found += 1
                    yield key
            else:
                if stack.pop().found_before == self._found:  # or links could multiply the walk
                    self._without_matches.add((folder.inode, folder.progress))

    def _matches(
        self, key: str, name: str, folder: _OpenFolder
    ) -> list[tuple[int, tuple[int, ...]]]:
        found = self._matcher.matches(folder.progress, name, is_hidden_or_junk(name))
        return found if found and self._is_wanted(key) else []

    def _enter(
        self, path: str, prefix: str, progress: MatchProgress, above: frozenset[_Inode]
    ) -> list[_OpenFolder]:
        """The folder for the stack, or none if it is to be left out."""
        if (inode := _inode(path)) in above or (inode, progress) in self._without_matches:
            return []
        with os.scandir(path) as scan:
            entries = {entry.name: entry for entry in scan}
        if prefix and is_store(entries):
            self.stores.append(prefix)
            return []
        in_order = map(entries.pop, sorted(entries))
        return [_OpenFolder(prefix, inode, progress, above | {inode}, in_order, self._found)]

    def _kind(self, entry: os.DirEntry[str], key: str, folder: _OpenFolder) -> int | None:
        """The `stat` type of an entry or of its target. None for a broken link of no concern."""
        if not entry.is_symlink():
            if entry.is_file():
                return stat.S_IFREG
            return stat.S_IFDIR if entry.is_dir() else stat.S_IFIFO
        try:
            return stat.S_IFMT(entry.stat().st_mode)
        except OSError as error:
            if (target := os.readlink(entry)) in (entry.name, entry.path):
                return stat.S_IFLNK
            hidden = is_hidden_or_junk(entry.name)
            inside = self._matcher.inside(folder.progress, entry.name, hidden)
            may_be_folder = inside and not mimetypes.guess_type(entry.name)[0]
            if may_be_folder or self._matches(key, entry.name, folder):
                raise InputError(
                    f"{entry.path} is a link to {target}, which can't be reached: "
                    f"{error.strerror}. Restore that, or remove the link."
                ) from None
        return None

    def _refuse_second_path(self, folder: _OpenFolder) -> None:
        first = self._prefix_of.setdefault(folder.inode, folder.prefix)
        if first != folder.prefix:
            raise InputError(
                f"{self._root}/{first} and {self._root}/{folder.prefix} are one folder, so its "
                "samples would come twice. Remove the link, or use a glob that leaves it out."
            )
