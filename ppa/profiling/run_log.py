"""The saved record of a profile's run, kept true from its start to its end, however it ends."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ppa import machine
from ppa.pipeline.pipeline import Pipeline
from ppa.profiling.options import ProfileOptions
from ppa.results.recorder import ProfileWriter
from ppa.results.records import ProfileRunRecord, TableRecord

_LAST_PATIENCE_S = 2.0


class ProfileRunLog:
    """Saves a profile's run with its status and elapsed time. Its `recorder` saves the rest."""

    def __init__(self, db: Path, kind: str, pipeline: Pipeline, options: ProfileOptions) -> None:
        self._started = time.monotonic()
        self._about = ProfileRunRecord(
            kind=kind,
            name=pipeline.name,
            status="running",
            elapsed_s=0.0,
            spec=json.dumps(pipeline.to_dict()),
            spec_path=pipeline.spec_path,
            data_path=pipeline.data_path,
            fingerprint=pipeline.fingerprint(),
            options=json.dumps(asdict(options)),
            source_samples=0,
            sampled=0,
            bad_samples=0,
            outputs_per_sample=1.0,
            same_disk=True,
            cpus_limit=options.cpus,
            disk_limit=options.disk_bytes_per_s,
            cpus=options.cores,
            **machine.new_run_metadata(),
        )
        self.recorder = ProfileWriter(db, self._about.run_id)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    @contextlib.contextmanager
    def running(self, *records: TableRecord, **known: Any) -> Iterator[None]:
        """Save the run with what is now `known` of it, and at the end with how it ended."""
        self._about = replace(self._about, elapsed_s=self.elapsed_s, **known)
        status: Any = "failed"
        try:
            self.recorder.save(self._about, *records)
            yield
            status = "finished"
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        finally:
            ended = replace(self._about, status=status, elapsed_s=self.elapsed_s)
            self.recorder.save(ended, patience_s=_LAST_PATIENCE_S)
