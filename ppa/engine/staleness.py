"""Whether a store still is what its pipeline would build, and if not, what changed."""

import json
import platform
import warnings
from typing import Any

from ppa.errors import InputError, StoreError
from ppa.shards.manifest import Manifest
from ppa.spec.pipeline import Pipeline
from ppa.spec.python import Calling
from ppa.spec.rewrites import rewritten

Entry = dict[str, dict[str, Any]]
"""The source or a stage in a recipe: its options under its key."""


def _without_code(entry: Entry) -> Entry:
    return {op: {k: v for k, v in options.items() if k != "code"} for op, options in entry.items()}


def _change(was: Entry, now: Entry, same_python: bool) -> str | None:
    if _without_code(was) != _without_code(now):
        has = json.dumps(_without_code(now)) if now else "no stage"
        return (
            f"it was built with {json.dumps(_without_code(was))}, where the pipeline now has {has}"
        )
    (options,), (new_options,) = was.values(), now.values()
    old, new = options.get("code", {}), new_options.get("code", {})
    if old != new and not same_python:
        warnings.warn(
            "the store was built with another version of Python, so ppa can't tell whether your "
            "code has changed since. `ppa verify --spec` recomputes some samples.",
            stacklevel=2,
        )
    elif changed := sorted(name for name in old | new if old.get(name) != new.get(name)):
        owner = options.get("call", "the source")
        return f"{owner} has changed since it was built, in: {', '.join(changed)}"
    return None


def what_changed(pipeline: Pipeline, manifest: Manifest) -> str | None:
    """Among the offline stages."""
    built_with = manifest.versions["python"].split(".")[:2]
    same_python = built_with == platform.python_version().split(".")[:2]
    for part in manifest.parts:
        now = pipeline.recipe(len(part.recipe) - 1) + [{}] * len(part.recipe)
        for pair in zip(part.recipe, now, strict=False):
            if change := _change(*pair, same_python):
                return change
    return None


def retake_code(pipeline: Pipeline) -> None:
    """Make the pipeline's fingerprint follow what its code and variables are now.

    A notebook may have changed them since the pipeline was first used.
    """
    for part in (pipeline.source, *pipeline.stages):
        if isinstance(part, Calling):
            part.forget("code", "items", "fetch")


def as_stored(pipeline: Pipeline, manifest: Manifest, folder: object) -> Pipeline:
    """With the store's rewrites."""
    try:
        return rewritten(pipeline, manifest.chosen_strategy())
    except InputError as error:
        raise StoreError(f"{folder} is stale: {error} Undo that, or build it again.") from None


def refuse_if_stale(pipeline: Pipeline, manifest: Manifest, folder: object) -> None:
    if change := what_changed(pipeline, manifest):
        raise StoreError(f"{folder} is stale: {change}. Undo that, or build with --overwrite.")
