"""Whether a store still is what its pipeline would build, and if not, what changed."""

import json
import platform
from typing import Any

from ppa.errors import InputError, StoreError
from ppa.shards.manifest import Manifest
from ppa.spec.libraries import changed_libraries
from ppa.spec.pipeline import Pipeline
from ppa.spec.python import Calling
from ppa.spec.rewrites import rewritten

Entry = dict[str, dict[str, Any]]
"""The source or a stage in a recipe: its options under its key."""


def _without_code(entry: Entry) -> Entry:
    return {op: {k: v for k, v in options.items() if k != "code"} for op, options in entry.items()}


def _differing(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return sorted(name for name in old | new if old.get(name) != new.get(name))


def _is_same_python(manifest: Manifest) -> bool:
    """Bytecode can be compared only then."""
    return manifest.versions["python"].split(".")[:2] == platform.python_version().split(".")[:2]


def _change(was: Entry, now: Entry, same_python: bool) -> str | None:
    if _without_code(was) != _without_code(now):
        has = json.dumps(_without_code(now)) if now else "no stage"
        return (
            f"it was built with {json.dumps(_without_code(was))}, where the pipeline now has {has}"
        )
    (options,), (new_options,) = was.values(), now.values()
    old, new = options.get("code", {}), new_options.get("code", {})
    if same_python and (changed := _differing(old, new)):
        owner = options.get("call", "the source")
        return f"{owner} has changed since it was built, in: {', '.join(changed)}"
    return None


def what_changed(pipeline: Pipeline, manifest: Manifest) -> str | None:
    """Among the offline stages."""
    for part in manifest.parts:
        now = pipeline.recipe(len(part.recipe) - 1) + [{}] * len(part.recipe)
        for pair in zip(part.recipe, now, strict=False):
            if change := _change(*pair, _is_same_python(manifest)):
                return change
    return None


def retake_code(pipeline: Pipeline) -> None:
    """Make the pipeline's fingerprint follow what its code and variables are now.

    A notebook may have changed them since the pipeline was first used.
    """
    for part in (pipeline.source, *pipeline.stages):
        if isinstance(part, Calling):
            part.forget("dependencies", "items", "fetch")


def as_stored(pipeline: Pipeline, manifest: Manifest, folder: object) -> Pipeline:
    """With the store's rewrites."""
    try:
        return rewritten(pipeline, manifest.chosen_strategy())
    except InputError as error:
        raise StoreError(f"{folder} is stale: {error} Undo that, or build it again.") from None


def refuse_if_stale(pipeline: Pipeline, manifest: Manifest, folder: object) -> None:
    if change := what_changed(pipeline, manifest):
        raise StoreError(f"{folder} is stale: {change}. Undo that, or build with --overwrite.")


def library_changes(manifest: Manifest) -> str | None:
    """Among the installed libraries that the user's offline code reaches."""
    return changed_libraries({k: it for part in manifest.parts for k, it in part.libraries.items()})


def doubts_about_code(pipeline: Pipeline, manifest: Manifest, folder: object) -> list[str]:
    """Refuse a store whose stages have changed, and list the signs that they may have.

    A variable that has changed since the pipeline was first used is only such a sign. It may be
    a cache or a counter, which running the code has filled.
    """
    stages = pipeline.stages[: max(len(part.recipe) - 1 for part in manifest.parts)]
    users = [part for part in (pipeline.source, *stages) if isinstance(part, Calling)]
    used_before = [part for part in users if "dependencies" in vars(part)]
    if used_before and what_changed(pipeline, manifest):
        retake_code(pipeline)
        used_before = []
    refuse_if_stale(pipeline, manifest, folder)
    doubts = [
        f"your code has changed in: {', '.join(names)}"
        for part in used_before
        if (names := _differing(part.code, part.current_code()))
    ]
    if users and not _is_same_python(manifest):
        doubts.append("it was built with another version of Python, whose bytecode differs")
    return doubts + list(filter(None, [library_changes(manifest)]))
