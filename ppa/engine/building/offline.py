"""Running the offline stages on all cores, in order and in bounded memory."""

import contextlib
import functools
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ppa.engine.activity import Activity
from ppa.engine.building.inputs import Input
from ppa.engine.building.syscalls import load_listener
from ppa.engine.building.watcher import InputWatcher
from ppa.engine.feeds import Request
from ppa.engine.inline import INLINE
from ppa.engine.plan import Plan
from ppa.engine.supply import SKIP_OFFLINE, Supply
from ppa.engine.thread_pool import ThreadPool
from ppa.engine.workers import start_workers
from ppa.errors import BadValueError, InputError, SampleError
from ppa.shards.store import fresh
from ppa.shards.values import Flat, flatten
from ppa.shards.writer import ID, encode
from ppa.sources.catalog import Positions
from ppa.spec.pipeline import Pipeline
from ppa.spec.python import Python
from ppa.spec.splits import Split

_SMALL_BYTES, _MANY_SAMPLES = 64 * 1024, 2048
"""Many small samples are built in processes: the GIL would bind, and sending them is cheap."""


@dataclass
class Encoded:
    """What some source samples gave."""

    samples: int
    bytes_read: int
    batch: pa.RecordBatch | None = None
    positions: list[int] = field(default_factory=list)
    """The source sample of each of the batch's rows."""
    failures: dict[int, SampleError] = field(default_factory=dict)
    inputs: list[Input] = field(default_factory=list)
    """The files that users' code opened."""

    @property
    def bytes_stored(self) -> int:
        return 0 if self.batch is None else int(self.batch.get_total_buffer_size())


class Encoder:
    """Runs the offline stages on source samples, and makes a shard's rows of what they give."""

    def __init__(
        self,
        pipeline: Pipeline,
        supply: Supply,
        split: Split,
        codec: str,
        *,
        refuses_draws: bool = True,
        notes_inputs: bool = False,
    ) -> None:
        self._pipeline, self._supply, self._split, self._codec = pipeline, supply, split, codec
        stop, on_draw = split.offline_stages, self._drew if refuses_draws else None
        self._plan = Plan(pipeline, pipeline.start, stop, seeds=True, on_draw=on_draw)
        self._watcher = InputWatcher(pipeline.start_method != INLINE) if notes_inputs else None

    def _drew(self, stage: Python, generator: str) -> None:
        """A few samples were inspected, and a stage may draw only on others."""
        if stage.random is None and not self._pipeline.is_random(stage) and not self._split.freezes:
            raise InputError(
                f"{stage.name} drew from {generator}, so storing its output would freeze that. "
                "Split before it, or give it random: false."
            )

    def __call__(self, positions: Positions) -> Callable[[], Encoded]:
        request = self._supply.parts[0].feed.request(positions)

        def finish() -> Encoded:
            with Activity(self._supply, positions) as activity:
                return self._encode(positions, request, activity)

        return finish

    def _watching(self, position: int, done: Encoded) -> contextlib.AbstractContextManager[None]:
        if self._watcher is None:
            return contextlib.nullcontext()
        return self._watcher.watching(int(self._supply.catalog.ids[position]), done.inputs)

    def _encode(self, positions: Positions, request: Request, activity: Activity) -> Encoded:
        plan, supply, done = self._plan, self._supply, Encoded(len(positions), request.bytes)
        columns = request.read(slice(None), fresh)
        drawn, spent = plan.draw(0, 0, supply.catalog.ids[positions]), Counter[str]()
        rows: list[tuple[int, dict[str, Flat]]] = []
        for place, position in enumerate(positions.tolist()):
            activity.place = place
            sample = supply.sample(columns, place, position, plan.takes_label)
            try:
                with self._watching(position, done):
                    made = [
                        (number, {name: flatten(value) for name, value in output.items()})
                        for number, output in plan.run(sample, drawn, place, spent)
                    ]
            except SampleError as error:
                done.failures[position] = supply.blame(error, position, SKIP_OFFLINE)
            except BadValueError as error:
                raise InputError(f"{self._split.name}: {error}. Split elsewhere.") from None
            else:
                rows += made
                done.positions += [position] * len(made)
        if rows:
            ids, samples = zip(*rows, strict=True)
            done.batch = encode({ID: np.array(ids, np.uint64)}, samples, self._codec)
        return done


@dataclass(frozen=True)
class Offline:
    pipeline: Pipeline
    supply: Supply
    split: Split
    codec: str
    workers: int
    notes_inputs: bool = False
    """Whether to note the files that users' code opens."""

    def map(
        self, chunks: Iterable[Positions], processes: bool, refuses_draws: bool = True
    ) -> Generator[Encoded, None, None]:
        notes = self.notes_inputs and self.pipeline.runs_users_code(stop=self.split.offline_stages)
        if notes:
            load_listener()
        make = functools.partial(Encoder, self.pipeline, self.supply, self.split, self.codec)
        make = functools.partial(make, refuses_draws=refuses_draws, notes_inputs=notes)
        ahead = 8 + 2 * self.workers  # enough to ride out a write that stalls
        if processes:
            method = self.pipeline.start_method
            with contextlib.closing(start_workers(self.workers, make, method)) as workers:
                yield from workers.map(chunks, ahead)
            return
        encoder, pending = make(), deque[Future[Encoded]]()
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
            self.supply.readers.stop()  # which workers may be waiting for
            pool.close()

    def one_by_one(self, positions: Positions) -> list[Encoded]:
        own_code = self.pipeline.runs_users_code(stop=self.split.offline_stages)
        return list(self.map(positions[:, None], own_code))

    def wants_processes(self, pilot: list[Encoded], samples: int) -> bool:
        stop, stored = self.split.offline_stages, np.mean([done.bytes_stored for done in pilot])
        holds_gil = stored < _SMALL_BYTES or any(s.holds_gil for s in self.pipeline.stages[:stop])
        worth_it = holds_gil and self.workers > 1 and samples >= _MANY_SAMPLES
        return samples > len(pilot) and (worth_it or self.pipeline.runs_users_code(stop=stop))
