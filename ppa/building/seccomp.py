"""Logging the files that native code opens, such as `cv2.imread`, which audit hooks don't see.

A seccomp filter makes Linux report each `open` and `stat` of one thread, and of the threads and
programs that it starts. A listening thread notes the path and lets the call go on. That needs no
privileges, but it can't be undone, so it is only for ppa's own threads. See seccomp_unotify(2).
"""

import ctypes
import os
import platform
import re
import select
import struct
import sys
import threading
from typing import NamedTuple

import numpy as np
from numba import types

from ppa.building.file_access import PROBED, FileAccess
from ppa.native import kernel
from ppa.store.packed import Int64Array
from ppa.store.values import ByteArray


class _SyscallNumbers(NamedTuple):
    """The numbers by which Linux knows one processor type and its system calls."""

    audit_arch: int
    seccomp: int
    ioctl: int
    process_vm_readv: int
    watched: dict[int, tuple[int, int]]
    """By each call's number, which arguments are its path and its flags; −1 if it only probes."""


_OPEN, _OPENAT, _STAT, _STATAT = (0, 1), (1, 2), (0, -1), (1, -1)
# open, stat, lstat and access; then openat, newfstatat, faccessat, faccessat2 and statx
_X86_64 = {2: _OPEN, 4: _STAT, 6: _STAT, 21: _STAT}
_X86_64 |= {257: _OPENAT, 262: _STATAT, 269: _STATAT, 439: _STATAT, 332: _STATAT}
_AARCH64 = {56: _OPENAT, 79: _STATAT, 48: _STATAT, 439: _STATAT, 291: _STATAT}
_SYSCALL_NUMBERS = {
    "x86_64": _SyscallNumbers(0xC000003E, 317, 16, 310, _X86_64),
    "aarch64": _SyscallNumbers(0xC00000B7, 277, 29, 270, _AARCH64),
}
_OLDEST_LINUX = (5, 8)
"""The first that lets a reported call go on, and tells the listener when all threads end."""
_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_FILTER_FLAGS = 8 | 4  # NEW_LISTENER, and SPEC_ALLOW, without which some kernels slow the thread
_LOAD, _JUMP_IF_EQUAL, _RETURN, _ALLOW, _NOTIFY = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
_RECEIVE, _SEND, _CONTINUE, _CWD = 0xC0502100, 0xC0182101, 1, -100
_POLLIN, _PATH_MAX, _LOG_BYTES = select.POLLIN, 4096, 2**23
_STARTING, _WAITING, _NO_FILTER = -3, -2, -1
"""What the listener is handed while there is no descriptor to listen on."""

_LONG = types.int64
_syscall = types.ExternalFunction("syscall", _LONG(*[_LONG] * 7))
_poll = types.ExternalFunction("poll", types.int32(_LONG, _LONG, types.int32))


@kernel
def _listen(
    handed: Int64Array,
    calls: Int64Array,
    watched: Int64Array,
    words: Int64Array,
    path: ByteArray,
    log: ByteArray,
) -> None:
    """Append each call's flags and path to the ring `log`, until no watched thread is left.

    It needs no GIL, which the thread that waits for it may hold. So it starts before there is a
    filter, and gets that one's descriptor in `handed[0]`. `words[0]` counts the bytes logged, and
    the other words are the structures that the system calls take.
    """
    if handed[0] == _STARTING:
        handed[0] = _WAITING
    while handed[0] == _WAITING:
        _poll(0, 0, 1)
    listener, ioctl, read_memory = handed[0], calls[0], calls[1]
    polled, request, reply, pieces = words[1:2], words[2:12], words[12:15], words[15:19]
    while listener >= 0:
        polled[0] = listener | _POLLIN << 32
        if _poll(polled.ctypes.data, 1, -1) < 1:
            continue
        if not polled[0] >> 48 & _POLLIN:
            return
        for word in range(len(request)):
            request[word] = 0
        if _syscall(ioctl, listener, _RECEIVE, request.ctypes.data, 0, 0, 0) < 0:
            continue
        thread, number, arguments = request[1] & 0xFFFFFFFF, request[2] & 0xFFFFFFFF, request[4:]
        for row in range(len(watched)):
            if watched[row, 0] != number:
                continue
            where, flags = watched[row, 1], watched[row, 2]
            pieces[0], pieces[2] = path.ctypes.data, arguments[where]
            pieces[1] = pieces[3] = _PATH_MAX
            own = pieces.ctypes.data
            size = _syscall(read_memory, thread, own, 1, own + 16, 1, 0)
            in_cwd = where == 0 or np.int32(arguments[0]) == _CWD
            if size > 0 and path[0] and (in_cwd or path[0] == ord("/")):
                end, value = words[0], PROBED if flags < 0 else arguments[flags]
                for byte in range(4):
                    log[(end + byte) % len(log)] = value >> 8 * byte & 255
                length = 0
                while length < size and path[length]:
                    log[(end + 4 + length) % len(log)] = path[length]
                    length += 1
                log[(end + 4 + length) % len(log)] = 0
                words[0] = end + length + 5
        reply[0], reply[1], reply[2] = request[0], 0, _CONTINUE << 32
        _syscall(ioctl, listener, _SEND, reply.ctypes.data, 0, 0, 0)


@kernel
def _hand_over(handed: Int64Array, seccomp: int, program: ByteArray) -> None:
    """Set the filter and tell the listener, with no Python between that could open a file."""
    if handed[0] == _WAITING:
        flags, address = _FILTER_FLAGS, program.ctypes.data
        handed[0] = _syscall(seccomp, _SET_MODE_FILTER, flags, address, 0, 0, 0)


def _install_filter(abi: _SyscallNumbers, handed: Int64Array) -> None:
    """`handed[0]` gets the descriptor to listen on, or −1 where a sandbox allows no filter."""
    count = len(abi.watched)
    steps = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, count + 1, abi.audit_arch), (_LOAD, 0, 0, 0)]
    steps += [(_JUMP_IF_EQUAL, count - n, 0, call) for n, call in enumerate(abi.watched)]
    steps += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, libc = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None)
    libc.prctl(*map(ctypes.c_long, (_NO_NEW_PRIVS, 1, 0, 0, 0)))
    _hand_over(handed, abi.seccomp, np.frombuffer(program, np.uint8).copy())


def _syscall_numbers() -> _SyscallNumbers | None:
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    is_new_enough = sys.platform == "linux" and release >= _OLDEST_LINUX
    return _SYSCALL_NUMBERS.get(platform.machine()) if is_new_enough else None


def load_listener() -> None:
    """Load the kernels now, so that each forked worker need not."""
    if _syscall_numbers():
        words, data = np.full(19, _NO_FILTER), np.zeros(1, np.uint8)  # so both return at once
        _listen(words, words, words.reshape(-1, 1), words, data, data)
        _hand_over(words, 0, data)


class NativeAccessLog:
    """A log of the paths that the creating thread opens from now on, if `works` is true."""

    def __init__(self) -> None:
        self._words, self._log = np.zeros(19, np.int64), np.empty(_LOG_BYTES, np.uint8)
        self._taken, self.works = 0, False
        if not (abi := _syscall_numbers()):
            return
        calls, path = np.array([abi.ioctl, abi.process_vm_readv]), np.empty(_PATH_MAX, np.uint8)
        watched = np.array([(number, *places) for number, places in abi.watched.items()])
        arguments = calls, watched, self._words, path, self._log
        load_listener()  # which opens files, and so must come before the filter
        handed = np.array([_STARTING])

        def listen() -> None:
            _listen(handed, *arguments)
            if handed[0] >= 0:
                os.close(handed[0])

        listener = threading.Thread(target=listen, name="ppa-opens", daemon=True)
        listener.start()  # before the filter, which it would inherit
        try:
            while handed[0] == _STARTING and listener.is_alive():
                listener.join(0.001)
            _install_filter(abi, handed)
        finally:
            handed[0] = max(handed[0], _NO_FILTER)
        self.works = bool(handed[0] >= 0)

    def take(self) -> list[FileAccess]:
        """The accesses since the last call."""
        first, self._taken = self._taken, int(self._words[0])
        if self._taken - first > _LOG_BYTES:
            return []
        start, end = first % _LOG_BYTES, self._taken % _LOG_BYTES
        pieces = [self._log[start:end]] if start <= end else [self._log[start:], self._log[:end]]
        entries = re.findall(rb"(.{4})([^\0]*)\0", b"".join(it.data for it in pieces), re.DOTALL)
        return [
            FileAccess(os.fsdecode(path), int.from_bytes(flags, "little", signed=True))
            for flags, path in entries
        ]
