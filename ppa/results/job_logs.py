"""Reading the logs that a watched job's processes write into the results file's spool.

`RUN/TABLE.WRITER.SEGMENT.jsonl` has a JSON object on each line. The bytes read of each log are
saved with its rows, so none is added twice, whoever is killed when.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from ppa.results.schema import Connection, transaction

NODE_FILE, ENDED_FILE = "node", "ended"
"""Files in a run's folder: one has the node's name, and the other says that nothing will follow."""

_TABLES = "_nodes|_ranks|_steps|_readings|_operators|_alerts|_loader_stacks"
_NAME = re.compile(rf"({_TABLES})\.[\d-]+\.(\d+)\.jsonl")


def log_table_name(file: Path) -> str | None:
    return match[1] if (match := _NAME.fullmatch(file.name)) else None


def read_complete_lines(file: Path, start: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(start)
        data = stream.read()
    return data[: data.rfind(b"\n") + 1]


def _key(file: Path) -> str:
    return f"{file.parent.name}/{file.name}"


def _next_segment(file: Path) -> Path:
    stem, number, _ = file.name.rsplit(".", 2)
    return file.with_name(f"{stem}.{int(number) + 1:06d}.jsonl")


def _insert_lines(connection: Connection, file: Path, lines: bytes) -> None:
    """Insert a log's lines into its table. A line that a power cut has spoilt is left out."""
    table, node = log_table_name(file), (file.parent / NODE_FILE).read_text("utf-8")
    columns = {name: kind for name, kind, *_ in connection.sql(f"DESCRIBE {table}").fetchall()}
    del columns["run_id"], columns["node"]
    connection.execute(
        f"""INSERT INTO {table} BY NAME
        SELECT $run AS run_id, $node AS node, unnest(from_json(line, '{json.dumps(columns)}'))
        FROM unnest(string_split($text, chr(10))) AS lines(line) WHERE json_valid(line)""",
        {"run": file.parent.name, "node": node, "text": lines.decode(errors="replace")},
    )


class JobLogs:
    """Loads the JSON Lines logs of watched jobs from a spool folder into the results file."""

    def __init__(self, spool: Path) -> None:
        self._spool = spool

    def _files(self) -> list[Path]:
        return sorted(filter(log_table_name, self._spool.glob("*/*.jsonl")))

    def _unread(self, connection: Connection) -> Iterator[tuple[Path, int, bytes]]:
        if files := self._files():
            offsets = dict(connection.execute("FROM _streams").fetchall())
            for file in files:
                if lines := read_complete_lines(file, start := offsets.get(_key(file), 0)):
                    yield file, start + len(lines), lines

    def are_ahead_of(self, connection: Connection) -> bool:
        return any(self._unread(connection))

    def replay(self, connection: Connection) -> None:
        for file, end, lines in self._unread(connection):
            with transaction(connection):
                _insert_lines(connection, file, lines)
                connection.execute(
                    "INSERT OR REPLACE INTO _streams VALUES (?, ?)", [_key(file), end]
                )

    def drain(self, connection: Connection) -> None:
        """Insert the new lines, and delete the logs to which nothing more will be written."""
        ended = [mark.parent for mark in self._spool.glob(f"*/{ENDED_FILE}")]
        whole = [it for it in self._files() if it.parent in ended or _next_segment(it).exists()]
        self.replay(connection)  # after that look, so that their last lines are in
        for file in whole:
            file.unlink()
            connection.execute("DELETE FROM _streams WHERE file = ?", [_key(file)])
        for folder in ended:
            if not any(folder.glob("*.jsonl")):
                for file in (*folder.glob("workers.*"), folder / NODE_FILE, folder / ENDED_FILE):
                    file.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    folder.rmdir()
