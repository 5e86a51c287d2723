"""Running the offline stages on all cores, in order and in bounded memory."""

import contextlib
import functools
import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from ppa.building.input_recorder import InputRecorder
from ppa.building.input_table import InputFile
from ppa.building.seccomp import load_listener
from ppa.engine.batcher import TaskResult
from ppa.engine.engine import Engine, EngineOptions, PlanRun
from ppa.engine.python_step import Seeding
from ppa.engine.readers.base import ReadRequest
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.engine.video import Serialize, ValueSerializer, excerpt_lengths
from ppa.engine.workers.activity import ThreadActivity
from ppa.engine.workers.inline_pool import INLINE
from ppa.engine.workers.process_pool import start_workers
from ppa.engine.workers.thread_pool import ThreadPool
from ppa.errors import BadValueError, InputError, SampleError
from ppa.ops.decoders.jpeg import make_seek_table
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import Python
from ppa.pipeline.splits import Split
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.store.spool import for_pickling
from ppa.store.store import allocate_bytes
from ppa.store.values import FlatValue
from ppa.store.writer import encode_record_batch

_SMALL_BYTES, _MANY_SAMPLES = 64 * 1024, 2048
"""Many small samples are built in processes: the GIL would bind, and sending them is cheap."""

Failures = dict[tuple[int, str], SampleError]
"""By a source sample's position, and its key or that of the bad document in it."""


@dataclass
class EncodedChunk:
    """The offline stages' output for a chunk of source samples: an Arrow batch, and failures."""

    samples: int
    bytes_read: int
    batch: pa.RecordBatch | None = None
    positions: list[int] = field(default_factory=list)
    """The source sample of each of the batch's rows."""
    failures: Failures = field(default_factory=dict)
    inputs: list[InputFile] = field(default_factory=list)
    """The files that users' code opened."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"batch": for_pickling(self.batch)}

    @property
    def bytes_stored(self) -> int:
        return 0 if self.batch is None else int(self.batch.get_total_buffer_size())


class ChunkEncoder:
    """Runs the offline stages on source samples, and makes a shard's rows of what they give."""

    def __init__(
        self, offline: "OfflineRun", sample_index: SampleIndex, serialize: Serialize | None = None
    ) -> None:
        self._offline, self._sample_index = offline, sample_index
        pipeline, on_draw = offline.pipeline, self._drew if offline.refuses_draws else None
        seeding = Seeding(owns_generators=True, on_draw=on_draw)
        options = EngineOptions(stop=offline.split.offline_stages, seeding=seeding)
        self._engine = Engine(pipeline, sample_index, options)
        lengths = (
            excerpt_lengths(pipeline, offline.split.offline_stages) if offline.excerpts else {}
        )
        self._serialize = serialize or ValueSerializer(offline.codec, offline.spool, lengths)
        self._recorder = InputRecorder(native=pipeline.start_method != INLINE)
        self._records = offline.records_inputs and offline.runs_users_code

    def _drew(self, stage: Python, generator: str) -> None:
        """Refuse a stage that draws, though it did not on the few samples that were inspected."""
        pipeline, split = self._offline.pipeline, self._offline.split
        if stage.random is None and not pipeline.is_random(stage) and not split.freezes:
            raise InputError(
                f"{stage.name} drew from {generator}, so storing its output would freeze that. "
                "Split before it, or give it random: false."
            )

    def __call__(self, positions: Positions) -> Callable[[], EncodedChunk]:
        """Start reading these samples. Returns the function that finishes the work."""
        ((request, draws),) = self._engine.request(TaskResult(BatchTask(0, positions))).values()

        def finish() -> EncodedChunk:
            with ThreadActivity(self._sample_index, positions):
                return self._encode(request, self._engine.plan_run(0, positions, draws, Counter()))

        return finish

    def _watching(self, position: int, done: EncodedChunk) -> AbstractContextManager[None]:
        if not self._records:
            return contextlib.nullcontext()
        return self._recorder.watching(int(self._sample_index.catalog.ids[position]), done.inputs)

    def _encode(self, request: ReadRequest, run: PlanRun) -> EncodedChunk:
        done = EncodedChunk(len(run.rows), request.bytes)
        columns = request.read(slice(None), allocate_bytes)
        rows: list[tuple[int, dict[str, FlatValue]]] = []
        root, bad = os.path.join(self._sample_index.root, ""), list[SampleError]()
        run = replace(run, bad_documents=bad)
        for place, position in enumerate(run.rows.tolist()):
            try:
                with self._watching(position, done):
                    made = run.serialized(columns, place, self._serialize)
            except SampleError as error:
                key = self._sample_index.catalog.key(position)
                done.failures[position, key] = error.with_traceback(None)
            except BadValueError as error:
                raise InputError(f"{self._offline.split.name}: {error}. Split elsewhere.") from None
            else:
                rows += made
                done.positions += [position] * len(made)
            done.failures |= {(position, it.sample.removeprefix(root)): it for it in bad}
            bad.clear()
        if rows:
            ids, samples = zip(*rows, strict=True)
            tables = {
                name: [_seek_table(sample.get(name)) for sample in samples]
                for name in self._offline.seekable
            }
            done.batch = encode_record_batch(ids, samples, self._offline.codec, tables)
        return done


def _seek_table(value: FlatValue | None) -> bytes:
    return make_seek_table(value[0].data) if value and value[1] == "bytes" else b""


@dataclass(frozen=True)
class OfflineRun:
    """Runs a split's offline stages over chunks of the source, on threads or processes."""

    pipeline: Pipeline
    listing: SourceListing
    split: Split
    codec: str = "none"
    workers: int = 1
    records_inputs: bool = False
    """Whether to record the files that users' code opens."""
    refuses_draws: bool = True
    """Whether a stage that draws random numbers unannounced is an error."""
    seekable: Sequence[str] = ()
    """The fields whose JPEG files are given seek tables."""
    spool: Path | None = None
    """The folder in which long videos wait to be written. By default, the temporary one."""
    excerpts: bool = False
    """Whether only the start of each video's frames is stored, as for a profile's trials."""

    @property
    def runs_users_code(self) -> bool:
        return self.pipeline.runs_users_code(stop=self.split.offline_stages)

    def map(
        self, chunks: Iterable[Positions], processes: bool
    ) -> Generator[EncodedChunk, None, None]:
        if self.records_inputs and self.runs_users_code:
            load_listener()
        sample_index = SampleIndex.from_source(self.pipeline, self.listing)
        make = functools.partial(ChunkEncoder, self, sample_index)
        ahead = 8 + 2 * self.workers  # enough to ride out a write that stalls
        if processes:
            method = self.pipeline.start_method
            with contextlib.closing(start_workers(self.workers, make, method)) as workers:
                yield from workers.map(chunks, ahead)
            return
        encoder, pending = make(), deque[Future[EncodedChunk]]()
        pool = ThreadPool(self.workers, runs_users_code=False)
        try:
            for chunk in chunks:
                pending.append(pool.submit(encoder(chunk)))
                if len(pending) > ahead:
                    yield pool.result(pending.popleft())
            while pending:
                yield pool.result(pending.popleft())
        finally:
            pool.cancel()
            sample_index.read_pool.stop()  # which workers may be waiting for
            pool.close()

    def wants_processes(self, pilot: list[EncodedChunk], samples: int) -> bool:
        stop, stored = self.split.offline_stages, np.mean([done.bytes_stored for done in pilot])
        holds_gil = stored < _SMALL_BYTES or any(s.holds_gil for s in self.pipeline.stages[:stop])
        are_many = samples >= _MANY_SAMPLES or self.pipeline.packing is not None
        worth_it = holds_gil and self.workers > 1 and are_many
        return samples > len(pilot) and (worth_it or self.runs_users_code)
