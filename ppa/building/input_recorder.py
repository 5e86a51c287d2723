"""Recording which files users' code opens for each sample of a build."""

import contextlib
import threading
from collections.abc import Iterator

from ppa.building.file_access import FileAccess, data_paths_read, log_python_accesses
from ppa.building.input_table import InputFile
from ppa.building.seccomp import NativeAccessLog
from ppa.sources.file_hashes import FileState, file_status, with_digest

_MAX_REMEMBERED_FILES = 4096
_thread = threading.local()


class InputRecorder:
    """A recorder of the files that users' code opens for each sample of a build.

    `native` also sees what C code and child processes open. It is for ppa's own threads only.
    """

    def __init__(self, native: bool) -> None:
        self._native, self._written = native, set[str]()
        self._recent: dict[FileState, tuple[FileState, int]] = {}
        """By status: the state with its digest, and how often it has been reported."""

    @contextlib.contextmanager
    def watching(self, sample: int, found: list[InputFile]) -> Iterator[None]:
        """Append to `found` the files that the block opens, as inputs of the sample of this id."""
        if self._native and not hasattr(_thread, "accesses"):
            _thread.accesses = NativeAccessLog()
        native = _thread.accesses.take if self._native else list
        native()  # ppa's own, since the last sample
        try:
            with log_python_accesses() as accesses:
                yield
        finally:  # a sample that is rejected has inputs too, and mending one brings it back
            self._record(accesses + native(), sample, found)

    def _record(self, accesses: list[FileAccess], sample: int, found: list[InputFile]) -> None:
        if len(self._recent) > _MAX_REMEMBERED_FILES:
            self._recent.clear()
        for status in map(file_status, data_paths_read(accesses, self._written)):
            state, reports = self._recent.get(status) or (with_digest(status), 0)
            if reports < 2:  # two are enough to show that a file is shared
                self._recent[status] = state, reports + 1
                found.append(InputFile(state, sample))
