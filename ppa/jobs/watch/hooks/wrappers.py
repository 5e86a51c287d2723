"""Wrappers for torch's functions. Each tells the tracer of a phase, and changes nothing else.

Nothing is attached to a model, so it copies, pickles and compiles as it would unwatched.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from .loaders import LoaderInfo, count_samples
from .step_log import StepLog
from .tracer import BACKWARD, COMM, DATA, FORWARD, OPTIMIZER, OTHER, StepTracer

Function = Callable[..., Any]


class TorchWrappers:
    """Makes the wrappers for torch's module calls, backward, collectives and loaders."""

    def __init__(
        self, torch: Any, tracer: StepTracer, log: Callable[[], StepLog], safely: Function
    ) -> None:
        self._torch, self._tracer, self._log, self._safely = torch, tracer, log, safely
        self._compiling = torch.compiler.is_dynamo_compiling

    def forward(self, original: Function) -> Function:
        """Wrap `Module.__call__`. It is hot, so torch's own is skipped if it only delegates."""
        tracer, compiling = self._tracer, self._compiling
        passes_on = original.__code__.co_names == ("_compiled_call_impl", "_call_impl")

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiling() or tracer.phase == FORWARD or not tracer.can_begin_phase():
                if passes_on and module._compiled_call_impl is None:
                    return module._call_impl(*args, **kwargs)
                return original(module, *args, **kwargs)
            outer = tracer.compute(FORWARD)
            try:
                return original(module, *args, **kwargs)
            finally:
                tracer.switch(outer)

        return call

    def backward(self, original: Function) -> Function:
        tracer, compiling = self._tracer, self._compiling

        def call(*args: Any, **kwargs: Any) -> Any:
            if compiling() or not tracer.can_begin_phase():
                return original(*args, **kwargs)
            outer, hook = tracer.compute(BACKWARD), self._safely(self._mark_gradient_wait, args)
            try:
                return original(*args, **kwargs)
            finally:
                tracer.switch(outer)
                if hook:
                    hook.remove()

        return call

    def _mark_gradient_wait(self, args: Any) -> Any:
        """Start `comm` just before the final callback in which DDP and FSDP wait for gradients."""
        torch, group = self._torch, self._torch.distributed
        if not (args and group.is_available() and group.is_initialized()):
            return None
        root = args[0][0] if isinstance(args[0], (list, tuple)) and args[0] else args[0]
        if getattr(root, "grad_fn", None) is None:
            return None

        def queue(_: Any) -> None:
            if not self._compiling():
                engine = torch.autograd.Variable._execution_engine
                engine.queue_callback(lambda: self._tracer.switch(COMM))

        return root.grad_fn.register_prehook(queue)

    def _as_comm(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        outer = self._tracer.switch(COMM)
        try:
            return function(*args, **kwargs)
        finally:
            self._tracer.switch(outer)

    def collective(self, original: Function) -> Function:
        tracer, compiling = self._tracer, self._compiling

        def call(*args: Any, **kwargs: Any) -> Any:
            if compiling() or self._safely(self._log().clock.note_collective):
                return original(*args, **kwargs)
            if tracer.phase == DATA or tracer.thread != threading.get_ident():
                return original(*args, **kwargs)
            return self._as_comm(original, *args, **kwargs)

        return call

    def record_event(self, original: Function) -> Function:
        def call(stream: Any, *args: Any, **kwargs: Any) -> Any:
            event = original(stream, *args, **kwargs)
            if not self._compiling():
                self._safely(self._log().clock.note_event, stream, event)
            return event

        return call

    def wait_event(self, original: Function) -> Function:
        """Of a collective on a side stream, only the time that computation waits for it counts."""
        tracer = self._tracer

        def call(stream: Any, event: Any) -> Any:
            waits_for_comm = self._log().clock.waits_for_comm if not self._compiling() else None
            if not (waits_for_comm and self._safely(waits_for_comm, stream, event)):
                return original(stream, event)
            # On a GPU, autograd's own thread runs the backward pass while the job's waits for it.
            if tracer.phase != BACKWARD and tracer.thread != threading.get_ident():
                return original(stream, event)
            return self._as_comm(original, stream, event)

        return call

    def before_update(self, *_: Any) -> None:
        if not self._compiling():
            self._tracer.adopt_thread()
            if self._tracer.can_begin_phase():
                self._tracer.compute(OPTIMIZER)

    def after_update(self, optimizer: Any, *_: Any) -> None:
        if not self._compiling() and self._tracer.phase == OPTIMIZER:
            self._tracer.updated(id(optimizer))

    def begin_pass(self, describe: Callable[[Any], LoaderInfo]) -> Callable[[Function], Function]:
        """Wrap a loader's `__iter__`, and a generator that it returns, which has no `__next__`."""
        tracer = self._tracer

        def wrap(original: Function) -> Function:
            def call(loader: Any) -> Any:
                free = tracer.can_begin_phase()
                if free:
                    tracer.begin_pass()
                try:
                    batches = original(loader)
                finally:
                    if free:
                        tracer.switch(OTHER)
                info = self._safely(describe, loader)
                if hasattr(batches, "gi_frame"):
                    return self._timed_batches(batches, info)
                self._safely(setattr, batches, "_ppa_info", info)
                return batches

            return call

        return wrap

    def _timed_batches(self, batches: Any, info: LoaderInfo | None) -> Iterator[Any]:
        try:
            while True:
                yield self._fetch(next, batches, info)
        except StopIteration:
            return
        finally:
            batches.close()

    def fetch(self, original: Function) -> Function:
        def call(batches: Any) -> Any:
            return self._fetch(original, batches, getattr(batches, "_ppa_info", None))

        return call

    def _fetch(self, take: Function, batches: Any, info: LoaderInfo | None) -> Any:
        tracer = self._tracer
        if not tracer.can_begin_phase():
            return take(batches)
        before = tracer.request_batch()
        try:
            batch = take(batches)
        except BaseException:
            tracer.exhausted()
            raise
        samples = self._safely(count_samples, batch, info and info.batch_size)
        step = tracer.received(id(batches), info, samples or 0)
        if step and self._log().pauses.after_batch(batches, batch, step, before):
            tracer.resume()
        return batch
