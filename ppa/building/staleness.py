"""Comparing a pipeline's offline stages, code and libraries with those that a store records."""

import contextlib
import json
import platform
from collections.abc import Iterator
from typing import Any

from ppa.engine.rewrites import apply_rewrites
from ppa.errors import InputError, StoreError
from ppa.pipeline.dependency_scan import PARAMETERS
from ppa.pipeline.library_versions import describe_version_changes, installed_versions
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import CodeDependencies, FunctionDefinition
from ppa.store.manifest import Manifest

RecipeEntry = dict[str, dict[str, Any]]
"""The source or a stage in a recipe: its options under its key."""


_LOST_CLASSES = "ppa 0.1 stored its masks or boxes as plain tensors, which transforms do not move"


def stale_store_error(folder: object, change: str) -> StoreError:
    if change == _LOST_CLASSES:
        remedy = "Build it again"
    else:
        remedy = "Undo that, use another folder for other data, or build"
    return StoreError(f"{folder} is stale: {change}. {remedy} with --overwrite.")


def offline_dependencies(pipeline: Pipeline, offline_stages: int) -> list[CodeDependencies]:
    """What each piece of the user's offline code depends on. With −1 stages, none is offline."""
    if offline_stages < 0:
        return []
    parts = (pipeline.source, *pipeline.between(pipeline.start, offline_stages))
    return [part.dependencies for part in parts if isinstance(part, FunctionDefinition)]


def offline_library_versions(pipeline: Pipeline, offline_stages: int) -> dict[str, str]:
    dependencies = offline_dependencies(pipeline, offline_stages)
    return installed_versions(name for it in dependencies for name in it.libraries)


def files_held_open(pipeline: Pipeline, offline_stages: int) -> list[str]:
    """The files that the user's offline code has open before it runs, so that no build sees it."""
    dependencies = offline_dependencies(pipeline, offline_stages)
    return sorted({path for it in dependencies for path in it.files})


def _without_code(entry: RecipeEntry) -> RecipeEntry:
    return {op: {k: v for k, v in options.items() if k != "code"} for op, options in entry.items()}


def _differing_keys(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return sorted(name for name in old | new if old.get(name) != new.get(name))


def is_same_python(manifest: Manifest) -> bool:
    """Whether this minor version of Python built the store, so that bytecode can be compared."""
    return manifest.versions["python"].split(".")[:2] == platform.python_version().split(".")[:2]


def _recipe_changes(pipeline: Pipeline, manifest: Manifest) -> Iterator[tuple[str, bool]]:
    """Each difference among the offline stages, and whether it proves the store stale."""
    definitions = (pipeline.source, *pipeline.stages)
    for part in manifest.parts:
        recipe = pipeline.recipe(len(part.recipe) - 1) + [{}] * len(part.recipe)
        for number, (was, now) in enumerate(zip(part.recipe, recipe, strict=False)):
            if (before := _without_code(was)) != _without_code(now):
                if pipeline.origin and number and was.keys() == now.keys() == {"python"}:
                    # The options of such a stage are ppa's, and tell the user nothing.
                    had, has = "another transform", pipeline.stages[number - 1].name
                else:
                    had = json.dumps(before)
                    has = json.dumps(_without_code(now)) if now else "no stage"
                yield f"it was built with {had}, where the pipeline now has {has}", True
                continue
            (options,), (new_options,) = was.values(), now.values()
            changed = _differing_keys(options.get("code", {}), new_options.get("code", {}))
            if changed and is_same_python(manifest):
                may_be_state = not number and bool(pipeline.origin) and changed == [PARAMETERS]
                # Format 1 took an open file's own state for a parameter.
                own = definitions[number]
                holds_files = isinstance(own, FunctionDefinition) and bool(own.dependencies.files)
                is_proof = not (may_be_state or (manifest.version == 1 and holds_files))
                owner = options.get("call", "the source")
                if number and type(getattr(own, "call", None)).__module__.startswith("ppa."):
                    owner = pipeline.stages[number - 1].name  # and not that of ppa's wrapper
                yield f"{owner} has changed since it was built, in: {', '.join(changed)}", is_proof


def stage_change(pipeline: Pipeline, manifest: Manifest) -> str | None:
    """A change among the offline stages that makes the store stale."""
    origin = pipeline.origin
    if manifest.version == 1 and manifest.offline_stages >= 0 and origin and origin.has_tv_targets:
        return _LOST_CLASSES
    return next((it for it, is_proof in _recipe_changes(pipeline, manifest) if is_proof), None)


def dataset_state_change(pipeline: Pipeline, manifest: Manifest) -> str | None:
    """A change in a torch dataset's attributes, which may be no more than a cache or a counter.

    Only recomputing the samples can tell.
    """
    return next((it for it, is_proof in _recipe_changes(pipeline, manifest) if not is_proof), None)


def refresh_code_fingerprints(pipeline: Pipeline) -> None:
    """Make the pipeline's fingerprint follow what its code and variables are now.

    A notebook may have changed them since the pipeline was first used.
    """
    for part in (pipeline.source, *pipeline.stages):
        if isinstance(part, FunctionDefinition):
            part.forget("dependencies", "items", "fetch")


def _has_same_ops(pipeline: Pipeline, manifest: Manifest) -> bool:
    """Whether the offline stages are the store's, whatever has become of the user's code."""
    try:
        pipeline = apply_rewrites(pipeline, manifest.chosen_strategy())
    except InputError:
        return False
    pairs = ((part.recipe, pipeline.recipe(len(part.recipe) - 1)) for part in manifest.parts)
    return all([*map(_without_code, was)] == [*map(_without_code, now)] for was, now in pairs)


def with_store_swaps(pipeline: Pipeline, manifest: Manifest) -> Pipeline:
    """A torch dataset's pipeline with fewer swaps, if the store holds what the originals gave."""
    convert = pipeline.origin and pipeline.origin.with_basic_swaps
    if convert and not _has_same_ops(pipeline, manifest):
        with contextlib.suppress(InputError):
            if _has_same_ops(other := convert(pipeline), manifest):
                return other
    return pipeline


def with_store_rewrites(pipeline: Pipeline, manifest: Manifest, folder: object) -> Pipeline:
    """The pipeline with the swaps and the inexact rewrites that the store was built with."""
    pipeline = with_store_swaps(pipeline, manifest)
    try:
        return apply_rewrites(pipeline, manifest.chosen_strategy())
    except InputError as error:
        raise StoreError(f"{folder} is stale: {error} Undo that, or build it again.") from None


def library_changes(manifest: Manifest) -> str | None:
    """Which libraries of the user's offline code have other versions than at the build."""
    recorded = {name: it for part in manifest.parts for name, it in part.libraries.items()}
    return describe_version_changes(recorded)


def check_code(pipeline: Pipeline, manifest: Manifest, folder: object) -> list[str]:
    """Refuse a store whose stages have changed, and list the signs that they may have.

    A variable that has changed since the pipeline was first used is only such a sign. It may be
    a cache or a counter, which running the code has filled.
    """
    stages = pipeline.stages[: max(len(part.recipe) - 1 for part in manifest.parts)]
    functions = [
        part for part in (pipeline.source, *stages) if isinstance(part, FunctionDefinition)
    ]
    used_before = [part for part in functions if "dependencies" in vars(part)]
    if used_before and stage_change(pipeline, manifest):
        refresh_code_fingerprints(pipeline)
        used_before = []
    if change := stage_change(pipeline, manifest):
        raise stale_store_error(folder, change)
    doubts = [
        f"your code has changed in: {', '.join(names)}"
        for part in used_before
        if (names := _differing_keys(part.code, part.current_dependencies().code))
    ]
    if functions and not is_same_python(manifest):
        doubts.append("it was built with another version of Python, whose bytecode differs")
    return doubts + list(filter(None, [library_changes(manifest)]))
