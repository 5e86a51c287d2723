"""Noticing a new file in a folder that a stream lists, which only another pass would read."""

import contextlib
import os
import sys

import pyarrow as pa
import pyarrow.compute as pc

from ppa.building.file_access import PROBED, FileAccess
from ppa.building.input_recorder import InputRecorder
from ppa.building.input_table import InputFile, iter_files
from ppa.sources.file_hashes import ABSENT, FileChange, FileState, compare_with_disk, hash_text


def _pattern_state(pattern: str) -> FileState:
    """An input for a pattern like `*.txt`: a path that is absent, with a digest of the matches."""
    (folder, ending), names = os.path.split(pattern), list[str]()
    with contextlib.suppress(OSError):
        names = sorted(it for it in os.listdir(folder or ".") if it[0] != ".")
    matches = (it for it in names if os.path.splitext(it)[1] == ending[1:])
    return FileState(pattern, ABSENT, digest=hash_text("/".join(matches)))


class StreamInputRecorder(InputRecorder):
    """An `InputRecorder` that also covers the working folder and those on Python's path.

    Logs and checkpoints appear in those, so only names with an ending that the stream reads count.
    """

    def __init__(self) -> None:
        super().__init__(native=True)
        self._listed, self._patterns = set[str](), set[str]()

    def _record(self, accesses: list[FileAccess], sample: int, found: list[InputFile]) -> None:
        first = len(found)
        super()._record(accesses, sample, found)
        opened = {os.path.abspath(it.path) for it in accesses if it.flags != PROBED}
        self._listed |= opened.intersection(map(os.path.abspath, (".", *sys.path)))
        for state, _ in found[first:]:
            folder, ending = os.path.dirname(state.path), os.path.splitext(state.path)[1]
            is_listed = state.size >= 0 and os.path.abspath(folder) in self._listed
            if is_listed and (pattern := os.path.join(folder, f"*{ending}")) not in self._patterns:
                self._patterns.add(pattern)
                found.append(InputFile(_pattern_state(pattern)))


def folder_change(table: pa.Table) -> str | None:
    """A change in a folder that a stream has listed, or a file that it has looked for in vain."""
    for state, _ in iter_files(table.filter(pc.less(table["size"], 0))):
        if not state.exists and state.digest and _pattern_state(state.path) != state:
            return f"other files now match {state.path}, which the stream reads"
        if (change := compare_with_disk(state)[0]) is FileChange.APPEARED:
            return f"{state.path}, which the stream looks for, has appeared"
        if change is not FileChange.SAME:
            return f"{state.path}, which the stream lists, has other files"
    return None
