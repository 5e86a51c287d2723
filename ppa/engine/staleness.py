"""Whether a store still is what its pipeline would build, and if not, what changed."""

import json
import platform
from collections.abc import Iterator
from typing import Any

from ppa.errors import InputError, StoreError
from ppa.shards.manifest import Manifest
from ppa.spec.libraries import changed_libraries
from ppa.spec.pipeline import Pipeline
from ppa.spec.python import Calling
from ppa.spec.reach import PARAMETERS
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


def _changes(pipeline: Pipeline, manifest: Manifest) -> Iterator[tuple[str, bool]]:
    """Each difference among the offline stages, and whether it proves the store stale."""
    definitions = (pipeline.source, *pipeline.stages)
    for part in manifest.parts:
        recipe = pipeline.recipe(len(part.recipe) - 1) + [{}] * len(part.recipe)
        for place, (was, now) in enumerate(zip(part.recipe, recipe, strict=False)):
            if (before := _without_code(was)) != _without_code(now):
                has = json.dumps(_without_code(now)) if now else "no stage"
                had = json.dumps(before)
                yield f"it was built with {had}, where the pipeline now has {has}", True
                continue
            (options,), (new_options,) = was.values(), now.values()
            changed = _differing(options.get("code", {}), new_options.get("code", {}))
            if changed and _is_same_python(manifest):
                may_be_state = not place and bool(pipeline.origin) and changed == [PARAMETERS]
                # Format 1 took an open file's own state for a parameter.
                own = definitions[place]
                holds_files = isinstance(own, Calling) and bool(own.dependencies.files)
                is_proof = not (may_be_state or (manifest.version == 1 and holds_files))
                owner = options.get("call", "the source")
                yield f"{owner} has changed since it was built, in: {', '.join(changed)}", is_proof


def what_changed(pipeline: Pipeline, manifest: Manifest) -> str | None:
    """A change among the offline stages that makes the store stale."""
    return next((said for said, is_proof in _changes(pipeline, manifest) if is_proof), None)


def changed_state(pipeline: Pipeline, manifest: Manifest) -> str | None:
    """A change in a torch dataset's attributes, which may be no more than a cache or a counter.

    Only recomputing the samples can tell.
    """
    return next((said for said, is_proof in _changes(pipeline, manifest) if not is_proof), None)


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
        if (names := _differing(part.code, part.current_dependencies().code))
    ]
    if users and not _is_same_python(manifest):
        doubts.append("it was built with another version of Python, whose bytecode differs")
    return doubts + list(filter(None, [library_changes(manifest)]))
