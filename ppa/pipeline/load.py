"""Loading a pipeline from a spec file."""

import os
from pathlib import Path

from ppa.errors import SpecError, unknown_name_text
from ppa.pipeline.definitions import register_ops_in
from ppa.pipeline.paths import absolute_path, paths_relative_to
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.user_code import import_module
from ppa.pipeline.yaml_document import YamlDocument
from ppa.wording import audience

_KEYS = ("name", "source", "stages", "imports")


def load_spec(path: Path, data: str | os.PathLike[str] | None = None) -> Pipeline:
    """The spec's pipeline. `data` replaces its source's path."""
    audience.has_spec = True
    document = YamlDocument(path)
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
            raise SpecError(unknown_name_text("key", key, _KEYS), (str(key),))
    for key in ("source", "stages"):
        if key not in spec:
            raise SpecError(f'"{key}" is missing. `ppa init FOLDER` writes a whole spec.')
    name = spec.get("name", path.stem)
    name = str(name) if type(name) is int else name
    with paths_relative_to(path.parent):
        _import_ops(spec.get("imports", []))
        pipeline = Pipeline(name=name, source=spec["source"], stages=spec["stages"])
    return pipeline.made_from(os.path.abspath(path))


def _import_ops(modules: object) -> None:
    """Import the files or modules that define the user's own ops, which registers those."""
    if not isinstance(modules, list) or not all(isinstance(it, str) for it in modules):
        raise SpecError("imports must be a list of files or modules: [my_ops.py].", ("imports",))
    for name in modules:
        register_ops_in(import_module(str(absolute_path(name)) if name.endswith(".py") else name))
