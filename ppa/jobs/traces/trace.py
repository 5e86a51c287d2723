"""Importing a job's trace files into the results file, as one run."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from ppa import machine
from ppa.errors import InputError
from ppa.jobs.traces.analysis import TraceAnalysis, analyse_trace, limit_memory
from ppa.jobs.traces.events import TraceFile
from ppa.jobs.traces.replay import ReplayScenario
from ppa.jobs.watch.diagnosis import NO_WAIT_SCENARIO, UNCHANGED_SCENARIO
from ppa.progress import Progress
from ppa.results import database
from ppa.results.recorder import record_rows, save_rows
from ppa.results.records import BaseRunRecord
from ppa.results.schema import Connection, transaction
from ppa.results.spool import upsert_rows
from ppa.tabular import Row

_ENDINGS = (".json", ".json.gz")
_BY_RANK = ("_traces", "_kernels", "_overheads", "_replays")
_BY_PROCESS = ("_ranks", "_steps", "_operators")
_TIME_COLUMNS = ("started_s", "at_s")


@dataclass(frozen=True)
class TraceOptions:
    """The parsed options of `ppa trace`: the batch size, and the what-if changes to replay."""

    batch_size: int | None
    loader_rate: float | None
    kernel_speedup: float | None
    comm_speedup: float | None
    fuse: tuple[str, ...]

    def scenarios(self, file: TraceFile) -> dict[str, ReplayScenario]:
        changes: dict[str, Row] = {}
        if rate := self.loader_rate:
            if not file.batch_size:
                raise InputError(f"{file.path} does not show a batch's size. Give --batch-size.")
            changes[f"a loader of {rate:g} samples/s"] = {"batch_us": 1e6 * file.batch_size / rate}
        if factor := self.kernel_speedup:
            changes[f"kernels {factor:g} times as fast"] = {"kernel_speedup": factor}
        if factor := self.comm_speedup:
            changes[f"communication {factor:g} times as fast"] = {"comm_speedup": factor}
        if self.fuse:
            changes[f"{', '.join(self.fuse)} fused"] = {"fused": frozenset(self.fuse)}
        if len(changes) > 1:
            changes["all of those"] = {k: v for each in changes.values() for k, v in each.items()}
        always: dict[str, Row] = {UNCHANGED_SCENARIO: {}, NO_WAIT_SCENARIO: {"batch_us": 0}}
        return {name: ReplayScenario(**change) for name, change in (always | changes).items()}


def _trace_paths(paths: Sequence[Path]) -> list[Path]:
    found = []
    for path in paths:
        inside = sorted(it for it in path.glob("*") if it.name.endswith(_ENDINGS))
        if path.is_dir() and not inside:
            raise InputError(f"{path} holds no .json or .json.gz file. Name the traces.")
        found += inside or [path]
    if not found:
        raise InputError("name a file from torch.profiler, as in `ppa trace trace.json`.")
    return found


def _files_by_rank(files: list[TraceFile]) -> dict[int, TraceFile]:
    ranks: dict[int, TraceFile] = {}
    for place, file in enumerate(files):
        other = ranks.setdefault(place if file.rank is None else file.rank, file)
        if other is not file or file.world_size != files[0].world_size:
            raise InputError(
                f"{(files[0] if other is file else other).path} and {file.path} are not two ranks "
                "of one job. Give them to `ppa trace` one at a time."
            )
    return dict(sorted(ranks.items()))


def _save(connection: Connection, run: str, rank: int, it: TraceAnalysis, shift_us: float) -> None:
    gpus, file = ["traced"] if it.tables["_readings"] else [], it.file
    tables: dict[str, list[Row]] = it.tables | {
        "_nodes": [{"cpus": None, "gpus": gpus}],
        "_ranks": [{"step": 0, "rank": rank, "world_size": file.world_size or 1, "gpus": gpus}],
        "_steps": [step | {"samples": file.batch_size} for step in it.tables["_steps"]],
    }
    for table, rows in tables.items():
        owner: Row = {"rank": rank} if table in _BY_RANK else {"node": f"rank {rank}"}
        owner |= {"run_id": run, "pid": rank} if table in _BY_PROCESS else {"run_id": run}
        moved = [
            row | owner | {key: row[key] + shift_us / 1e6 for key in _TIME_COLUMNS if key in row}
            for row in rows
        ]
        if moved:
            new = connection.from_arrow(pa.Table.from_pylist(moved))
            new.query("new", f"INSERT INTO {table} BY NAME FROM new")
    connection.execute(
        """INSERT INTO _events BY NAME SELECT ? AS run_id, ? AS rank, * REPLACE (at_us + ? AS at_us)
        FROM read_parquet(?)""",
        [run, rank, shift_us, str(file.table)],
    )


def import_traces(
    paths: Sequence[Path], options: TraceOptions, settings: object, db: Path, progress: Progress
) -> str:
    """Analyse one trace for each rank, save them as a run, and return its id."""
    paths, here = _trace_paths(paths), machine.new_run_metadata()
    save_rows(db, [])  # refuses an unusable file before any work is done
    with tempfile.TemporaryDirectory(prefix="ppa-trace-") as scratch:
        progress.begin("Reading", 2 * len(paths))
        files, analyses = [], {}
        for number, path in enumerate(paths):
            file = TraceFile.read(path, Path(scratch, f"{number}.parquet"))
            files.append(replace(file, batch_size=options.batch_size or file.batch_size))
            progress.advance(1)
        for rank, file in _files_by_rank(files).items():
            analyses[rank] = analyse_trace(file, options.scenarios(file))
            progress.advance(1)
        starts = {rank: it.file.origin_us + it.start_us for rank, it in analyses.items()}
        shifts = {n: starts[n] - min(starts.values()) - it.start_us for n, it in analyses.items()}
        saved = {"command": " ".join(map(str, paths)), "interval_s": 0, "settings": settings}
        elapsed_s = max(it.end_us + shifts[rank] for rank, it in analyses.items()) / 1e6
        here |= {"name": paths[0].name, "cpus": machine.usable_cpus(), "options": json.dumps(saved)}
        record = BaseRunRecord(kind="trace", status="finished", elapsed_s=elapsed_s, **here)
        with database.open_for_writing(db) as connection:
            limit_memory(connection)
            with transaction(connection):
                upsert_rows(connection, record_rows(record.run_id, record))
                for rank, analysis in analyses.items():
                    _save(connection, record.run_id, rank, analysis, shifts[rank])
    return record.run_id
