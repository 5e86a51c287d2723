"""A pipeline from a store's manifest alone, in which nothing that the manifest names is run."""

import os
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from pydantic import Field

from ppa.errors import StoreError
from ppa.ops.image_decoding import DecodeAsImageFolder
from ppa.ops.text import Tokenize
from ppa.pipeline.definitions import SOURCES, Source, Stage, is_built_in, registered_ops
from ppa.pipeline.fields import ANY, OTHER_FIELDS, Bytes, FieldType
from ppa.pipeline.parsing import parse_source, parse_stage
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import FunctionDefinition, Python, promised_type
from ppa.pipeline.strategy import NONE, PACKED
from ppa.pipeline.type_check import leaf_stages
from ppa.store.manifest import Manifest

StageSpec = Mapping[str, Mapping[str, Any]]


class StoredSource(Source, in_specs=False):
    """Stands for the source that a store was built from, which is never looked at."""

    path: str = ""
    returns: str | None = None
    manifest: Any = Field(exclude=True, repr=False)

    @classmethod
    def of(cls, manifest: Manifest) -> "StoredSource":
        recorded = manifest.pipeline["source"]
        known = {name: recorded[name] for name in ("path", "field", "returns") if name in recorded}
        return cls(manifest=manifest, **known)

    @property
    def key(self) -> str:  # type: ignore[override]
        return str(self.manifest.pipeline["source"]["type"])

    def types(self) -> dict[str, FieldType]:
        recorded = self.manifest.pipeline["source"]
        if self.key in SOURCES and not issubclass(SOURCES[self.key], FunctionDefinition):
            return parse_source(recorded).types()
        own = {self.field: promised_type(self.returns), OTHER_FIELDS: ANY}
        return own | dict.fromkeys(recorded.get("files", ()), Bytes())

    def identity(self) -> dict[str, Any]:
        built: dict[str, Any] = self.manifest.parts[0].recipe[0][self.key]
        return {name: it for name, it in built.items() if name != "returns"} | self.options(
            "path", "field"
        )

    def members(self) -> str | None:
        members: str | None = self.manifest.members
        return members


def _is_ours(spec: StageSpec) -> bool:
    (op,) = spec
    return op != Python.key and op in registered_ops() and is_built_in(registered_ops()[op])


def parse_built_in(spec: StageSpec, of_torch: bool = False) -> Stage:
    """Parse an op of ppa's. A torch dataset's `decode_image` decodes as `ImageFolder` does."""
    if not _is_ours(spec):
        raise ValueError(f"{', '.join(spec)} is no op of ppa's")
    if of_torch and DecodeAsImageFolder.key in spec:
        return DecodeAsImageFolder(**spec[DecodeAsImageFolder.key])
    return parse_stage(spec)


def _stored(*values: Any) -> NoReturn:
    raise StoreError("a stage whose code is not at hand has to run. Give the loader its pipeline.")


def _name_of(spec: StageSpec) -> str:
    ((op, options),) = spec.items()
    return str(options.get("name", op))


def _stand_in(spec: StageSpec) -> Stage:
    """A stage with the name, the fields and the output type of a function that has run."""
    options, kept = spec[Python.key], ("field", "fields", "kind", "returns")
    return Python(_stored, name=_name_of(spec), **{it: options[it] for it in kept if it in options})


def require_all_stored(manifest: Manifest, folder: object) -> None:
    if any(part.split == NONE for part in manifest.parts):
        raise StoreError(
            f'{folder} keeps samples at "{NONE}", so it needs its source and its pipeline. To load '
            f'it without them, build it at "{PACKED}" or later.'
        )


def _first_online(manifest: Manifest) -> int:
    names = [PACKED, *map(_name_of, manifest.pipeline["stages"])]
    return min(names.index(part.split) for part in manifest.parts)


def stages_needing_code(manifest: Manifest, others: Collection[str] = ()) -> list[str]:
    """The stages that are not built in, other than offline functions. `others` only look built in.

    Any other op counts even if it is offline: the type that it gives may make a field follow crops.
    """
    start = _first_online(manifest)
    return [
        _name_of(spec)
        for number, spec in enumerate(manifest.pipeline["stages"])
        if not (_is_ours(spec) and _name_of(spec) not in others)
        if number >= start or Python.key not in spec
    ]


def pipeline_of_manifest(manifest: Manifest, folder: object) -> Pipeline:
    """The pipeline of a store none of whose online stages need code."""
    stages = [
        parse_built_in(spec, manifest.origin is not None) if _is_ours(spec) else _stand_in(spec)
        for spec in manifest.pipeline["stages"]
    ]
    name, source = manifest.pipeline["name"], StoredSource.of(manifest)
    pipeline, start = Pipeline(name=name, source=source, stages=stages), _first_online(manifest)
    used = pipeline.stages[start if pipeline.before_packing(start) is None else 0 :]
    for stage in leaf_stages(used, source.field):
        if isinstance(stage, Tokenize) and not os.path.isabs(stage.tokenizer):
            raise StoreError(
                f"{folder} needs the tokenizer {stage.tokenizer}, and ppa downloads nothing that "
                "only a store names. Give the loader the pipeline too."
            )
    return pipeline
