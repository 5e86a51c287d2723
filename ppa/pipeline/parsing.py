"""Parsing stages and sources from the plain data that YAML and JSON give."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ppa.errors import SpecError, unknown_name_text
from ppa.pipeline.definitions import SOURCES, Source, Stage, is_built_in, registered_ops
from ppa.pipeline.python import Python, UserOp

_SHARED_OPTIONS = frozenset(Stage.model_fields)


@contextlib.contextmanager
def errors_under(*path: str | int) -> Iterator[None]:
    """Place a `SpecError` raised inside below `path`."""
    try:
        yield
    except SpecError as error:
        error.path = (*path, *error.path)
        raise


def _keywords(options: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in options.items()}


def parse_source(data: object) -> Source:
    """Read `{type: ..., options}`."""
    if isinstance(data, Source):
        return data
    if not isinstance(data, Mapping):
        raise SpecError("source must be a mapping, as in {type: files, path: photos}.")
    options = _keywords(data)
    kind = str(options.pop("type", "files"))
    if kind not in SOURCES:
        raise SpecError(unknown_name_text("source type", kind, SOURCES), ("type",))
    return SOURCES[kind](**options)


def parse_stage(data: object) -> Stage:
    """Read `op`, `{op: options}` or a function. `name` and `field` may stand beside the op."""
    stage = _parse_stage(data)
    is_users = not is_built_in(type(stage)) and stage.stage_kind != "batch"
    return UserOp.wrapping(stage) if is_users else stage


def _parse_stage(data: object) -> Stage:
    if isinstance(data, Stage):
        return data
    if callable(data) and not isinstance(data, type):
        return Python(data)
    entry = {data: None} if isinstance(data, str) else data
    ops = [key for key in entry if key not in _SHARED_OPTIONS] if isinstance(entry, Mapping) else []
    if not isinstance(entry, Mapping) or len(ops) != 1:
        raise SpecError(
            f"a stage is one op with its options inside it, as in resize: {{size: 256}}, "
            f"not {data!r:.80}. Check the indentation."
        )
    op, known = ops[0], registered_ops()
    if op not in known:
        raise SpecError(unknown_name_text("stage", op, known))
    options = {} if entry[op] is None else entry[op]
    if not isinstance(options, Mapping):
        own = [key for key in known[op].model_fields if key not in _SHARED_OPTIONS]
        option = min(own, key=lambda key: not key.startswith("size"), default="name")
        raise SpecError(f"{op}: name each option, as in {op}: {{{option}: {options!r:.40}}}.")
    beside = {key: value for key, value in entry.items() if key != op}
    with errors_under(op):
        return known[op](**_keywords({**beside, **options}))
