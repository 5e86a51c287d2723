"""A pipeline: a source, and the stages that its samples go through."""

import copy
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ppa.errors import InputError, SpecError
from ppa.spec import audio, image, signal, text  # noqa: F401  (importing an op registers it)
from ppa.spec.fields import FieldType
from ppa.spec.flow import check_alignment, check_field_names, types_after
from ppa.spec.places import absolute
from ppa.spec.plain import source_from, stage_from, within
from ppa.spec.python import Python, Traits
from ppa.spec.registry import Source, Stage, Work
from ppa.spec.sources import FileList, PythonSource
from ppa.spec.strategy import NONE, ORIGINAL, PACKED, SOURCE

MAX_STAGES = 100


@dataclass(frozen=True)
class Origin:
    """The torch dataset that a pipeline was made from."""

    dataset: Any
    structure: Any
    """An item's tuples and dicts, with a field's name for each value."""
    swapped: tuple[str, ...]
    """The transforms that ops of ppa's stand in for."""
    summary: str
    swap: bool = True
    split: bool = True
    loader: Any = None
    """The user's DataLoader, if that was given."""
    collate: Any = None
    """What makes batches of items, unless the engine does."""
    stack: Any = None
    """torch's own way to batch one field's values, which decides the dtype where theirs differ."""
    pads: bool = False
    """The items differ in size, so each batch has their lengths."""
    worker_init: Any = None
    """Calls the DataLoader's `worker_init_fn`, in a worker process that has not yet."""
    unstorable: Mapping[str, str] = field(default_factory=dict)
    """By stage, why the dataset's items would change if its output were stored."""
    start_method: str | None = None
    """ "spawn" if the dataset does not work in a forked worker, and "inline" if in no worker."""
    stateful: bool = False
    """Its items depend on those read before, so workers would repeat each other's."""
    state: Mapping[str, str] = field(default_factory=dict)
    """Digests of all that the dataset held, by which a change is noticed."""

    @property
    def workers(self) -> int | None:
        """The DataLoader's."""
        return None if self.loader is None else int(self.loader.num_workers)

    def __getstate__(self) -> dict[str, Any]:
        """Without the DataLoader's persistent workers."""
        if (loader := copy.copy(self.loader)) is not None:
            loader._iterator = None
        return vars(self) | {"loader": loader}


@dataclass(frozen=True)
class Rewritten:
    """What inexact rewrites were applied to."""

    exact: "Pipeline"
    split: str
    offline_stages: int
    """Where that split now lies."""


@dataclass(frozen=True, init=False)
class Pipeline:
    """A validated, frozen pipeline. The source and stages may be given as YAML spells them."""

    name: str
    source: Source
    stages: tuple[Stage, ...]
    spec_path: str | None = field(default=None, compare=False, repr=False)
    """The file that it was loaded from, for the commands that ppa suggests."""
    data_path: str | None = field(default=None, compare=False, repr=False)
    """What replaced that file's source path."""
    origin: Origin | None = field(default=None, compare=False, repr=False)
    traits: Mapping[str, Traits] | None = field(default=None, compare=False, repr=False)
    """By stage name. None until the user's code has been inspected."""
    ragged: Mapping[str, list[int]] | None = field(default=None, compare=False, repr=False)
    """The axes that were then seen to differ, in each field of the output."""
    rewritten: Rewritten | None = field(default=None, compare=False, repr=False)

    def __init__(
        self, *, source: Source | Mapping[str, Any], stages: Sequence[Any], name: str = "pipeline"
    ) -> None:
        if not isinstance(name, str) or not name:
            raise SpecError(f"name must be text, not {name!r:.80}. Put it in quotes.", ("name",))
        if not isinstance(stages, list | tuple) or len(stages) > MAX_STAGES:
            raise SpecError(
                f'stages must be a list of up to {MAX_STAGES} ops, each on a line after "- ".',
                ("stages",),
            )
        with within("source"):
            vars(self).update(name=name, source=source_from(source))
            check_field_names(self.source)
        vars(self).update(stages=_named(stages))
        self.fields()
        for position, stage in enumerate(self.stages):
            with within("stages", position):
                check_alignment(stage, self.stages[:position], self.fields_of)

    def _with(self, **parts: Any) -> "Pipeline":
        changed = copy.copy(self)
        vars(changed).update(parts)
        return changed

    def with_stages(self, stages: Sequence[Stage]) -> "Pipeline":
        return self._with(stages=tuple(stages))

    def rewriting(self, exact: "Pipeline", split: str, offline_stages: int) -> "Pipeline":
        return self._with(rewritten=Rewritten(exact, split, offline_stages))

    def made_from(self, spec_path: str | None = None, origin: Origin | None = None) -> "Pipeline":
        return self._with(spec_path=spec_path, origin=origin or self.origin)

    def inspected(self, traits: Mapping[str, Traits], ragged: Mapping[str, Any]) -> "Pipeline":
        return self._with(traits=traits, ragged=ragged)

    def with_data(self, path: str | os.PathLike[str]) -> "Pipeline":
        """The same pipeline on another path."""
        if self.origin or isinstance(self.source, FileList):
            raise InputError("a torch dataset brings its own data. Leave --data out.")
        given = {name: getattr(self.source, name) for name in self.source.model_fields_set}
        source = type(self.source)(**{**given, "path": absolute(path)})
        return self._with(source=source, data_path=source.path)

    def field_of(self, stage: Stage) -> str:
        return self.fields_of(stage)[0] if stage.field is None else stage.field

    def fields_of(self, stage: Stage) -> tuple[str, ...]:
        """Those that the stage is given."""
        return stage.fields or (stage.field or self.source.field,)

    def fields(self, after: int | None = None) -> dict[str, FieldType]:
        """What a sample holds after the first `after` stages; by default, after all."""
        fields = self.source.types()
        for position, stage in enumerate(self.stages[: after and max(after, 0)]):
            with within("stages", position):
                fields = types_after(stage, self.fields_of(stage), fields)
        return fields

    @property
    def start_method(self) -> str | None:
        """How the workers that run its code must be started. None if any way will do."""
        return self.origin.start_method if self.origin else None

    @property
    def start(self) -> int:
        """The stages already run when reading the source: −1 if reading is work of its own."""
        return 0 if self.source.plain else -1

    def between(self, start: int, stop: int | None = None) -> tuple[Stage, ...]:
        """A range of the stages. From −1, it includes taking an item from a `python` source."""
        fetch = (self.source.fetch,) if start < 0 and isinstance(self.source, PythonSource) else ()
        return (*fetch, *self.stages[max(start, 0) : stop])

    def runs_users_code(self, start: int = -1, stop: int | None = None) -> bool:
        own = any(isinstance(stage, Python) for stage in self.stages[max(start, 0) : stop])
        return own or (start < 0 and isinstance(self.source, PythonSource))

    def recounting(self, start: int) -> list[str]:
        """The stages from `start` on that change the number of samples."""
        return [stage.name for stage in self.stages[max(start, 0) :] if stage.action != "map"]

    def barring_threads(self, start: int) -> str | None:
        """The first stage from `start` on that can run only in processes."""
        if start < 0 and isinstance(self.source, PythonSource):
            return SOURCE
        names = (stage.name for stage in self.stages[max(start, 0) :])
        return next((name for name in names if self.traits_of(name).needs_process), None)

    def traits_of(self, name: str) -> Traits:
        traits = (self.traits or {}).get(name, Traits())
        lost = self.origin and self.origin.unstorable.get(name)
        return replace(traits, unstorable=traits.unstorable or lost) if lost else traits

    def is_random(self, stage: Stage) -> bool:
        undeclared = isinstance(stage, Python) and stage.random is None
        return stage.declared_random or (undeclared and bool(self.traits_of(stage.name).randomness))

    def work_of(self, stage: Stage) -> Work:
        return "augment" if stage.work == "transform" and self.is_random(stage) else stage.work

    def to_dict(self) -> dict[str, Any]:
        """Plain data. Unless it holds functions themselves, `Pipeline(**data)` is equal to it."""
        if self.rewritten:  # a store's strategy has the rewrites
            return self.rewritten.exact.to_dict()
        return {
            "name": self.name,
            "source": {"type": self.source.key, **self.source.options()},
            "stages": [{stage.key: stage.options()} for stage in self.stages],
        }

    def recipe(self, after: int | None = None) -> list[dict[str, Any]]:
        """All that decides a sample's value after `after` stages: the source, then each op."""
        parts: tuple[Source | Stage, ...] = (self.source, *self.stages[: after and max(after, 0)])
        return [{part.key: part.identity()} for part in parts]

    def fingerprint(self, after: int | None = None) -> str:
        """A digest of `recipe(after)`, the same in every process."""
        spelt = json.dumps(self.recipe(after), sort_keys=True)
        return hashlib.sha256(spelt.encode()).hexdigest()[:16]


def _named(given: Sequence[Any]) -> tuple[Stage, ...]:
    stages = []
    taken = {NONE: "a split", PACKED: "a split", ORIGINAL: "a split", SOURCE: "the source"}
    for position, entry in enumerate(given):
        with within("stages", position):
            stage = stage_from(entry)
            if stage.name == "lambda" and stage.name in taken:  # which nobody chose
                stage = stage.model_copy(update={"name": f"lambda_{position + 1}"})
            if stage.name in taken:
                raise SpecError(
                    f'"{stage.name}" already names {taken[stage.name]}. Give this stage its own '
                    f"name, as in {stage.key}: {{name: {stage.name}_2}}."
                )
        taken[stage.name] = "an earlier stage"
        stages.append(stage)
    return tuple(stages)
