"""Opening Parquet and Arrow files, and reading only the columns that are wanted."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as parquet

from ppa.storage.locations import storage_path


def open_parquet(path: str, footer: parquet.FileMetaData | None = None) -> parquet.ParquetFile:
    """Open a Parquet file. `footer` saves parsing that again, which is slow with many groups."""
    location = storage_path(path)
    file = location.open("rb", 0) if location.is_remote else path
    return parquet.ParquetFile(
        file, metadata=footer, pre_buffer=False, page_checksum_verification=True
    )


def _is_file_format(data: pa.Buffer) -> bool:
    """Hugging Face saves Arrow's stream format, and Feather its file format."""
    return bool(data[:6].to_pybytes() == b"ARROW1")


def arrow_schema(data: pa.Buffer) -> pa.Schema:
    return (pa.ipc.open_file if _is_file_format(data) else pa.ipc.open_stream)(data).schema


def read_arrow(data: pa.Buffer, columns: Sequence[str]) -> pa.Table:
    """Read these columns of an Arrow file. They point into `data` unless it is compressed."""
    wanted = [n for n, name in enumerate(arrow_schema(data).names) if name in columns]
    options = pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
    if _is_file_format(data):
        return pa.ipc.open_file(data, options=options).read_all()
    stream = pa.BufferReader(data)
    table = pa.ipc.open_stream(stream, options=options).read_all()
    # Arrow stops at the first end marker, and does not miss one that is lacking.
    if stream.tell() < data.size:
        raise pa.ArrowInvalid("more follows the end of its stream, as if files had been joined")
    is_legacy = data[:4].to_pybytes() != b"\xff\xff\xff\xff"  # before 0.15, with another marker
    if data[-8:].to_pybytes() != b"\xff\xff\xff\xff\0\0\0\0" and not is_legacy:
        raise pa.ArrowInvalid("its stream has no end marker, so it may have been cut short")
    return table
