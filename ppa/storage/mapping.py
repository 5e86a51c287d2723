"""A file or an object, as memory."""

import os
from pathlib import Path

import pyarrow as pa

from ppa.storage.locations import Location, Url, descriptor_path


def memory_map(path: Location) -> pa.Buffer:
    """The file, or a copy of the object, mapped."""
    if isinstance(path, Url):
        with path.download() as copy:
            return memory_map(Path(descriptor_path(copy)))
    with pa.memory_map(os.fsencode(path)) as file:
        return file.read_buffer()
