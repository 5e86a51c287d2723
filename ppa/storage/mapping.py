"""A file or an object, as memory."""

import pyarrow as pa

from ppa.storage.locations import Location, storage_path


def memory_map(path: Location) -> pa.Buffer:
    return storage_path(path).memory_map()
