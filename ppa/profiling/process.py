"""A process apart from the command's own, in which trials run."""

import functools
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from ppa.engine.workers.inline_pool import INLINE
from ppa.engine.workers.process_pool import ProcessPool, run_in_subprocess
from ppa.engine.workers.worker_main import TaskHandler
from ppa.errors import Error
from ppa.pipeline.pipeline import Pipeline

P = ParamSpec("P")
R = TypeVar("R")


class _TaskPickler(pickle.Pickler):
    """A pickler that leaves out the pipeline, which the measuring process already has."""

    def persistent_id(self, value: Any) -> str | None:
        return "pipeline" if isinstance(value, Pipeline) else None


def _task_handler(pipeline: Pipeline) -> TaskHandler:
    class TaskUnpickler(pickle.Unpickler):
        """An unpickler that puts this process's pipeline where one was left out."""

        def persistent_load(self, _: Any) -> Pipeline:
            return pipeline

    return lambda task: TaskUnpickler(io.BytesIO(task)).load()


class MeasuringProcess:
    """A subprocess that runs a profile's measurements, undisturbed by the caller's state.

    It starts on the first call, and again after `close`. It gets its pipeline once, and that stands
    for any pipeline among a call's arguments. It is a new interpreter, without torch, unless the
    user's own objects have to be inherited.
    """

    def __init__(self, pipeline: Pipeline, first_on_path: Path | None = None) -> None:
        self._first_on_path = [str(first_on_path.absolute())] if first_on_path else []
        self.pipeline, self._pool = pipeline, cast(ProcessPool | None, None)

    def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function in the subprocess, and return its result."""
        pipeline, work = self.pipeline, functools.partial(function, *args, **kwargs)
        inherits = (pipeline.origin or pipeline.runs_users_code()) and not self._first_on_path
        if (method := pipeline.start_method if inherits else "spawn") == INLINE:
            return run_in_subprocess(work, INLINE)
        handler = functools.partial(_task_handler, pipeline)
        self._pool = self._pool or ProcessPool(1, handler, method, self._first_on_path)
        _TaskPickler(task := io.BytesIO()).dump(work)
        try:
            return cast(R, next(self._pool.map([task.getvalue()], ahead=0)))
        except Error:
            self.close()
            raise

    def run_stages(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """As `call`, but the user's code runs in a fork, so that its state stays as it was."""
        if not self.pipeline.runs_users_code():
            return self.call(function, *args, **kwargs)
        work = functools.partial(function, *args, **kwargs)
        return self.call(run_in_subprocess, work, self.pipeline.start_method)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None
