"""Noting which files users' code opens for each sample."""

import contextlib
import threading
from collections.abc import Iterator

from ppa.engine.building.file_access import Access, inputs_among, python_accesses
from ppa.engine.building.file_states import FileState, status_of, with_digest
from ppa.engine.building.inputs import Input
from ppa.engine.building.syscalls import NativeAccesses

_REMEMBERED = 4096
_thread = threading.local()


class InputWatcher:
    """A recorder of the files that users' code opens for each sample of a build.

    `native` also sees what C code and child processes open. It is for ppa's own threads only.
    """

    def __init__(self, native: bool) -> None:
        self._native, self._written = native, set[str]()
        self._recent: dict[FileState, tuple[FileState, int]] = {}
        """By status: the state with its digest, and how often it has been reported."""

    @contextlib.contextmanager
    def watching(self, sample: int, found: list[Input]) -> Iterator[None]:
        """Append to `found` the files that the block opens, as inputs of the sample of this id."""
        if self._native and not hasattr(_thread, "accesses"):
            _thread.accesses = NativeAccesses()
        native = _thread.accesses.take if self._native else list
        native()  # ppa's own, since the last sample
        try:
            with python_accesses() as accesses:
                yield
        finally:  # a sample that is rejected has inputs too, and mending one brings it back
            self._note(accesses + native(), sample, found)

    def _note(self, accesses: list[Access], sample: int, found: list[Input]) -> None:
        if len(self._recent) > _REMEMBERED:
            self._recent.clear()
        for status in map(status_of, inputs_among(accesses, self._written)):
            state, reports = self._recent.get(status) or (with_digest(status), 0)
            if reports < 2:  # two are enough to show that a file is shared
                self._recent[status] = state, reports + 1
                found.append(Input(state, sample))
