"""What takes the place of torch's functions. Each tells the tracer, and changes nothing else.

Nothing is attached to a model, so it copies, pickles and compiles as it would unwatched.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from .cuda_clock import CudaClock
from .loaders import About, samples_in
from .tracer import BACKWARD, COMM, DATA, FORWARD, OPTIMIZER, OTHER, StepTracer

Function = Callable[..., Any]


class TorchWrappers:
    def __init__(
        self, torch: Any, tracer: StepTracer, clock: Callable[[], CudaClock], safely: Function
    ) -> None:
        self._torch, self._tracer, self._clock, self._safely = torch, tracer, clock, safely
        self._compiling = torch.compiler.is_dynamo_compiling

    def forward(self, original: Function) -> Function:
        """Every layer comes through here, so torch's own is skipped if it only passes calls on."""
        tracer, compiling = self._tracer, self._compiling
        passes_on = original.__code__.co_names == ("_compiled_call_impl", "_call_impl")

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiling() or tracer.phase == FORWARD or not tracer.is_free():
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
            if compiling() or not tracer.is_free():
                return original(*args, **kwargs)
            outer, hook = tracer.compute(BACKWARD), self._safely(self._mark_the_wait, args)
            try:
                return original(*args, **kwargs)
            finally:
                tracer.switch(outer)
                if hook:
                    hook.remove()

        return call

    def _mark_the_wait(self, args: Any) -> Any:
        """DDP and FSDP wait for their gradients in a final callback, so ours is queued before."""
        torch, group = self._torch, self._torch.distributed
        if not (args and group.is_available() and group.is_initialized()):
            return None
        root = args[0][0] if isinstance(args[0], (list, tuple)) and args[0] else args[0]
        if getattr(root, "grad_fn", None) is None:
            return None

        def mark() -> None:
            self._tracer.switch(COMM)

        def queue(_: Any) -> None:
            if not self._compiling():
                torch.autograd.Variable._execution_engine.queue_callback(mark)

        return root.grad_fn.register_prehook(queue)

    def collective(self, original: Function) -> Function:
        tracer, compiling = self._tracer, self._compiling

        def call(*args: Any, **kwargs: Any) -> Any:
            if compiling() or self._safely(self._clock().note_collective):
                return original(*args, **kwargs)
            if tracer.phase == DATA or tracer.thread != threading.get_ident():
                return original(*args, **kwargs)
            outer = tracer.switch(COMM)
            try:
                return original(*args, **kwargs)
            finally:
                tracer.switch(outer)

        return call

    def record_event(self, original: Function) -> Function:
        def call(stream: Any, *args: Any, **kwargs: Any) -> Any:
            event = original(stream, *args, **kwargs)
            if not self._compiling():
                self._safely(self._clock().note_event, stream, event)
            return event

        return call

    def wait_event(self, original: Function) -> Function:
        """Of a collective on a side stream, only the time that computation waits for it counts."""
        tracer = self._tracer

        def call(stream: Any, event: Any) -> Any:
            if self._compiling() or not self._safely(self._clock().waits_for_comm, stream, event):
                return original(stream, event)
            # On a GPU, autograd's own thread runs the backward pass while the job's waits for it.
            if tracer.phase != BACKWARD and tracer.thread != threading.get_ident():
                return original(stream, event)
            outer = tracer.switch(COMM)
            try:
                return original(stream, event)
            finally:
                tracer.switch(outer)

        return call

    def before_update(self, *_: Any) -> None:
        if not self._compiling():
            self._tracer.adopt_thread()
            if self._tracer.is_free():
                self._tracer.compute(OPTIMIZER)

    def after_update(self, optimizer: Any, *_: Any) -> None:
        if not self._compiling() and self._tracer.phase == OPTIMIZER:
            self._tracer.updated(id(optimizer))

    def begin_pass(self, describe: Callable[[Any], About]) -> Callable[[Function], Function]:
        """For `__iter__`, which may start workers. A generator has no `__next__` to replace."""
        tracer = self._tracer

        def wrap(original: Function) -> Function:
            def call(loader: Any) -> Any:
                free = tracer.is_free()
                if free:
                    tracer.begin_pass()
                try:
                    batches = original(loader)
                finally:
                    if free:
                        tracer.switch(OTHER)
                about = self._safely(describe, loader)
                if hasattr(batches, "gi_frame"):
                    return self._passed_on(batches, about)
                self._safely(setattr, batches, "_ppa_about", about)
                return batches

            return call

        return wrap

    def _passed_on(self, batches: Any, about: About | None) -> Iterator[Any]:
        try:
            while True:
                yield self._fetched(next, batches, about)
        except StopIteration:
            return
        finally:
            batches.close()

    def fetch(self, original: Function) -> Function:
        def call(batches: Any) -> Any:
            return self._fetched(original, batches, getattr(batches, "_ppa_about", None))

        return call

    def _fetched(self, take: Function, batches: Any, about: About | None) -> Any:
        tracer = self._tracer
        if not tracer.is_free():
            return take(batches)
        tracer.ask()
        try:
            batch = take(batches)
        except BaseException:
            tracer.exhausted()
            raise
        samples = self._safely(samples_in, batch, about and about.batch_size)
        tracer.received(id(batches), about, samples or 0)
        return batch
