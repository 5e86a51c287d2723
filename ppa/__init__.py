"""Find the fastest offline/online split of an input pipeline, build it, and feed PyTorch from it.

`__init__.pyi` lists the public names. Each loads on first use, so that `import ppa` loads neither
torch nor DuckDB.
"""

import importlib
from typing import Any

import lazy_loader

from ppa.pytorch.frameworks import patch_when_imported as _patch_frameworks

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ppa")
    return _load(name)


_patch_frameworks()
