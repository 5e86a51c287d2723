"""Makes Lightning, accelerate and Hugging Face's Trainer treat a `Loader` as they do a DataLoader.

They tell a DataLoader by its class, and then build another from its dataset, which would leave ppa
out. So a few of their functions are wrapped, once the program has imported them. A wrapper does
nothing unless it meets a `Loader`.
"""

import functools
import importlib
from types import ModuleType

import wrapt

from ppa.pytorch.frameworks.wrapping import note_unknown

_PATCHES = {
    "accelerate.accelerator": "accelerate",
    "transformers.trainer": "trainer",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


def _patch(ours: str, theirs: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{ours}").patch(theirs)
    except Exception as error:  # which would end the program's own import
        note_unknown(theirs.__name__, repr(error))


def patch_when_imported() -> None:
    """`import ppa` calls it: `accelerator.prepare(ppa.Loader(...))` looks `prepare` up first."""
    for theirs, ours in _PATCHES.items():
        wrapt.register_post_import_hook(functools.partial(_patch, ours), theirs)
