"""Python runs this as each process of a watched job starts, since its folder is on PYTHONPATH.

The job's environment need not have ppa, so the hooks are loaded by their path.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _watch(settings: str) -> None:
    home = os.path.join(os.path.dirname(_HERE), "hooks", "__init__.py")
    _run(importlib.util.spec_from_file_location("_ppa_hooks", home))
    importlib.import_module("_ppa_hooks.installer").install(settings)


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
try:
    if "PPA_WATCH" in os.environ:
        _watch(os.environ["PPA_WATCH"])
except Exception as error:
    print(f"ppa: this process is not watched: {error!r}", file=sys.stderr)
_run(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # the one that this hides
