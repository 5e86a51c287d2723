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


class _Sender(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return "pipeline" if isinstance(value, Pipeline) else None


def _server(pipeline: Pipeline) -> TaskHandler:
    class Receiver(pickle.Unpickler):
        def persistent_load(self, _: Any) -> Pipeline:
            return pipeline

    return lambda task: Receiver(io.BytesIO(task)).load()


class MeasuringProcess:
    """Starts on the first call, and again after `close`.

    It gets its pipeline once, and that stands for any pipeline among a call's arguments. It is a
    new interpreter, without torch, unless the user's own objects have to be inherited.
    """

    def __init__(self, pipeline: Pipeline, first_on_path: Path | None = None) -> None:
        self._first = [str(first_on_path.absolute())] if first_on_path else []
        self._pipeline, self._workers = pipeline, cast(ProcessPool | None, None)

    def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        inherits = (self._pipeline.origin or self._pipeline.runs_users_code()) and not self._first
        method = self._pipeline.start_method if inherits else "spawn"
        if method == INLINE:
            return run_in_subprocess(functools.partial(function, *args, **kwargs), INLINE)
        self._workers = self._workers or ProcessPool(
            1, functools.partial(_server, self._pipeline), method, self._first
        )
        _Sender(task := io.BytesIO()).dump(functools.partial(function, *args, **kwargs))
        try:
            return cast(R, next(self._workers.map([task.getvalue()], ahead=0)))
        except Error:
            self.close()
            raise

    def run_stages(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """As `call`, but the user's code runs in a fork, so that its state stays as it was."""
        if not self._pipeline.runs_users_code():
            return self.call(function, *args, **kwargs)
        work = functools.partial(function, *args, **kwargs)
        return self.call(run_in_subprocess, work, self._pipeline.start_method)

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = None
