"""A stream pipeline's source, and the stage that calls a step on the fields of a sample.

Stores' fingerprints hold the names of these classes and of their fields.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ppa.errors import BadValueError, Error, InputError
from ppa.pipeline.dependency_scan import DERIVED
from ppa.pipeline.stream_source import StreamPass
from ppa.pipeline.user_code import user_traceback
from ppa.pytorch.from_torch.streams import epochs, huggingface, unsharded
from ppa.pytorch.from_torch.streams.held_transform import UntransformedStream
from ppa.pytorch.from_torch.streams.steps import SampleStep, keys_of, run_steps


@dataclass(frozen=True)
class ItemForm:
    """How a sample is held in fields: its values in one each, or all of it in one."""

    kind: type | None
    """dict, tuple or list. None for a sample in one field."""
    keys: tuple[Any, ...]
    names: tuple[str, ...]

    def split(self, item: Any) -> dict[str, Any]:
        if self.kind is None:
            return {self.names[0]: item}
        if item is None:
            raise BadValueError(
                "a sample is None, unlike those that were tried. Leave it out in the stream, or "
                "pass whole=True to from_torch"
            )
        if (type(item), set(keys_of(item) or ())) != (self.kind, set(self.keys)):
            raise BadValueError(
                f"a sample is a {type(item).__name__} of {keys_of(item)!r:.200}, and those that "
                f"were tried of {self.keys!r:.200}. Make them alike, or pass whole=True to "
                "from_torch"
            )
        return {name: item[key] for key, name in zip(self.keys, self.names, strict=True)}

    def join(self, values: Iterable[Any]) -> Any:
        if self.kind is None:
            return next(iter(values))
        return dict(zip(self.keys, values, strict=True)) if self.kind is dict else self.kind(values)


@dataclass(frozen=True)
class OnFields:
    """Calls a step on the sample that some fields hold, and gives the result's fields."""

    call: Callable[[Any], Any]
    given: ItemForm
    made: ItemForm
    tensors: tuple[tuple[int, type], ...] = ()
    """The values that ppa's ops have left as arrays, with the class of tensor that they were."""

    def _result(self, values: tuple[Any, ...]) -> Any:
        own = list(values)
        for place, kind in self.tensors:
            if isinstance(own[place], np.ndarray):
                own[place] = torch.from_numpy(own[place]).as_subclass(kind)
        return self.call(self.given.join(own))

    def __call__(self, *values: Any) -> dict[str, Any]:
        if (result := self._result(values)) is None:
            raise BadValueError("it returned None. To drop samples, use .select() before it")
        return self.made.split(result)

    def each(self, *values: Any) -> list[dict[str, Any]]:
        """The same for a step that may drop the sample."""
        return [] if (result := self._result(values)) is None else [self.made.split(result)]


@dataclass(frozen=True)
class WorkerSetup:
    """What a stream's DataLoader does for it before a pass."""

    has_workers: bool = False
    worker_init: Callable[[int], None] | None = None

    def start(self, stream: Any, which: StreamPass) -> Iterator[Any]:
        """Begin a pass over all of a stream. It alters the process, so that must be a worker."""
        unsharded.become_only_rank()
        huggingface.skip_waits()
        own: Any = stream.stream if isinstance(stream, UntransformedStream) else stream
        epochs.enter_epoch(own, which.seed)
        if self.has_workers:
            unsharded.become_worker(own, which)
            if self.worker_init:
                self.worker_init(which.worker)
        samples: Iterator[Any] = iter(stream)
        return samples


@dataclass(frozen=True)
class StreamReader:
    """The function of a `StreamSource`: it yields the fields of each of a stream's raw samples."""

    raw: Iterable[Any]
    steps: tuple[SampleStep, ...]
    """Those that run as it is read."""
    gate: tuple[SampleStep, ...]
    """Later steps that may drop a sample. Only the samples that pass them are given, as they were
    before, so that a store at any split knows its length."""
    form: ItemForm
    count: int | None
    rounds: int | None
    """None for as many as `count` needs."""
    setup: WorkerSetup = field(metadata=DERIVED)

    def _one_round(self, which: StreamPass) -> Iterator[dict[str, Any]]:
        for raw in self.setup.start(self.raw, which):
            # Only a step drops a sample. A None that the stream itself yields is a sample too.
            if (item := run_steps(self.steps, raw)) is None and self.steps:
                continue
            if not self.gate or run_steps(self.gate, copy.deepcopy(item)) is not None:
                yield self.form.split(item)

    def _rounds(self, which: StreamPass) -> Iterator[dict[str, Any]]:
        for _ in itertools.islice(itertools.count(), self.rounds):
            is_empty = True
            for sample in self._one_round(which):
                is_empty = False
                yield sample
            if is_empty:
                return

    def __call__(self, which: StreamPass) -> Iterator[dict[str, Any]]:
        try:
            yield from itertools.islice(self._rounds(which), self.count)
        except BadValueError as error:
            raise InputError(f"in the stream, {error}.") from None
        except Error:
            raise
        except Exception as error:
            said = f"reading the stream failed. Fix this error:\n{user_traceback(error)}"
            raise InputError(said) from None
