"""Pipelines from spec files."""

import os
from pathlib import Path

from ppa.errors import SpecError, not_known
from ppa.spec.document import Document
from ppa.spec.pipeline import Pipeline
from ppa.spec.places import relative_to

_KEYS = ("name", "source", "stages")


def load_spec(path: Path, data: str | os.PathLike[str] | None = None) -> Pipeline:
    document = Document(path)
    try:
        pipeline = _pipeline(document.data, path)
    except SpecError as error:
        raise document.located(error) from None
    return pipeline if data is None else pipeline.with_data(data)


def _pipeline(spec: object, path: Path) -> Pipeline:
    if not isinstance(spec, dict):
        raise SpecError("a spec has a source and stages. `ppa init FOLDER` writes one.")
    for key in spec:
        if key not in _KEYS:
            raise SpecError(not_known("key", key, _KEYS), (str(key),))
    for key in ("source", "stages"):
        if key not in spec:
            raise SpecError(f'"{key}" is missing. `ppa init FOLDER` writes a whole spec.')
    name = spec.get("name", path.stem)
    name = str(name) if type(name) is int else name
    with relative_to(path.parent):
        pipeline = Pipeline(name=name, source=spec["source"], stages=spec["stages"])
    return pipeline.made_from(os.path.abspath(path))
