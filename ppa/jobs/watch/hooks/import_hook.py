"""Post-import hooks, so that watching imports nothing for the job.

wrapt has these too, but the job's environment may hold only torch and the standard library.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class PostImportHook:
    """An import finder that calls a function on each named module once it has been imported."""

    def __init__(self, actions: dict[str, Callable[[Any], None]]) -> None:
        self._actions, self._finding = actions, set[str]()
        sys.meta_path.insert(0, self)
        for name in [name for name in actions if name in sys.modules]:
            self._act(sys.modules[name], name)

    def _act(self, module: Any, name: str) -> None:
        if name in self._actions:
            self._actions.pop(name)(module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            self._act(module, module.__name__)

        loader.exec_module = execute_and_act
        return spec

    def remove(self) -> None:
        self._actions.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)
