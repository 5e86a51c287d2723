"""Makes Lightning, accelerate and Hugging Face's Trainer treat a `Loader` as they do a DataLoader.

They tell a DataLoader by its class, and then build another from its dataset, which would leave ppa
out. So a few of their functions are wrapped, once the program has imported them. A wrapper does
nothing unless it meets a `Loader`.
"""

import wrapt

_PATCHES = {
    "accelerate.accelerator": "accelerate",
    "transformers.trainer": "trainer",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


def patch_when_imported() -> None:
    """`import ppa` calls it: `accelerator.prepare(ppa.Loader(...))` looks `prepare` up first."""
    for theirs, ours in _PATCHES.items():
        wrapt.register_post_import_hook(f"{__name__}.{ours}:patch", theirs)
