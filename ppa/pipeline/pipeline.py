"""A pipeline: a source, and the stages that its samples go through."""

import copy
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ppa.errors import InputError, SpecError
from ppa.pipeline.annotation_order import check_masks_follow, check_objects
from ppa.pipeline.definitions import Source, Stage, WorkKind
from ppa.pipeline.fields import Fields
from ppa.pipeline.grouping import grouping_among
from ppa.pipeline.kinds import BatchMap
from ppa.pipeline.packing import Pack
from ppa.pipeline.parsing import errors_under, parse_source, parse_stage
from ppa.pipeline.paths import absolute_path
from ppa.pipeline.python import Python, StageTraits
from ppa.pipeline.sources import FileList, PythonSource
from ppa.pipeline.strategy import NONE, ORIGINAL, PACKED, SOURCE
from ppa.pipeline.type_check import (
    check_alignment,
    check_field_names,
    check_label_is_free,
    types_after,
)
from ppa.printable import Printable

MAX_STAGES = 100


@dataclass(frozen=True)
class TorchOrigin:
    """The torch dataset that a pipeline was made from."""

    dataset: Any
    structure: Any
    """An item's tuples and dicts, with a field's name for each value."""
    swapped: tuple[str, ...]
    """The transforms that ops of ppa's stand in for."""
    summary: str
    swap: bool = True
    split: bool = True
    with_basic_swaps: "Callable[[Pipeline], Pipeline] | None" = None
    """Converts the dataset again, with only the swaps that stores of format 1 were built with."""
    has_tv_targets: bool = False
    """Its transforms work on torchvision's masks or boxes, whose classes format 1 did not keep."""
    loader: Any = None
    """The user's DataLoader, if that was given."""
    prefetcher: Any = None
    """timm's `PrefetchLoader` around that, as a `Prefetcher`."""
    skips_bad_files: bool = False
    """The dataset reads another file in place of one that fails, which ppa's stages would not."""
    collate: Any = None
    """What makes batches of items, unless the engine does."""
    batch_container: type | None = None
    """If a batch stage stands in for the collate function: the type of that one's batches."""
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
    layout: Any = None
    """The dataset that the stages were taken from, and its `DatasetLayout`."""
    make: Any = None
    """What `from_torch` made the pipeline with. None if it was read from a store's manifest."""
    record: "Callable[[Pipeline, int], dict[str, Any] | None] | None" = None
    """Gives what a store of so many samples keeps of all this."""

    @property
    def workers(self) -> int | None:
        """The DataLoader's `num_workers`."""
        return None if self.loader is None else int(self.loader.num_workers)

    @property
    def own_collate(self) -> Any:
        """What the user's DataLoader makes batches with, even if a batch stage replaces it here."""
        return self.loader.collate_fn if self.batch_container or self.prefetcher else self.collate

    def __getstate__(self) -> dict[str, Any]:
        """Its state for pickling, without the DataLoader's persistent workers."""
        if (loader := copy.copy(self.loader)) is not None:
            loader._iterator = None
        return vars(self) | {"loader": loader}


@dataclass(frozen=True)
class RewriteOrigin:
    """A rewritten pipeline's exact original, and the split that it was rewritten for."""

    exact: "Pipeline"
    split: str
    offline_stages: int
    """Where that split now lies."""


@dataclass(frozen=True)
class Inspection:
    """Each user stage's traits and the output's ragged axes, as seen on a few samples."""

    traits: Mapping[str, StageTraits] = field(default_factory=dict)
    """By stage name."""
    ragged: Mapping[str, list[int]] = field(default_factory=dict)
    """The axes that were seen to differ, in each field of the output."""


@dataclass(frozen=True, init=False)
class Pipeline(Printable):
    """A source of samples and the stages that they go through, as frozen, type-checked data.

    The source and the stages may be given as a spec spells them. ppa sets the other arguments.
    """

    name: str
    source: Source
    stages: tuple[Stage, ...]
    """Those that work on single samples. The pipeline can be split after any of them."""
    batch_stages: tuple[BatchMap, ...]
    """Those that were listed last, and work on whole batches."""
    spec_path: str | None = field(compare=False, repr=False)
    """The file that it was loaded from, for the commands that ppa suggests."""
    data_path: str | None = field(compare=False, repr=False)
    """What replaced that file's source path."""
    origin: TorchOrigin | None = field(compare=False, repr=False)
    inspection: Inspection | None = field(compare=False, repr=False)
    """None until the user's code has been inspected."""
    rewritten: RewriteOrigin | None = field(compare=False, repr=False)

    def __init__(
        self,
        *,
        source: Source | Mapping[str, Any],
        stages: Sequence[Any],
        name: str = "pipeline",
        batch_stages: Sequence[Any] = (),
        spec_path: str | None = None,
        data_path: str | None = None,
        origin: TorchOrigin | None = None,
        inspection: Inspection | None = None,
        rewritten: RewriteOrigin | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise SpecError(f"name must be text, not {name!r:.80}. Put it in quotes.", ("name",))
        if not isinstance(stages, list | tuple) or (len(stages) > MAX_STAGES and not rewritten):
            raise SpecError(
                f'stages must be a list of up to {MAX_STAGES} ops, each on a line after "- ".',
                ("stages",),
            )
        with errors_under("source"):
            check_field_names(source := parse_source(source))
        parsed = _parse_stages([*stages, *batch_stages])
        _check_types(source, parsed)
        grouping_among(parsed)
        stages = tuple(it for it in parsed if not isinstance(it, BatchMap))
        values = name, source, stages, parsed[len(stages) :], spec_path, data_path, origin
        for own, value in zip(fields(self), (*values, inspection, rewritten), strict=True):
            object.__setattr__(self, own.name, value)

    def made_from(
        self, spec_path: str | None = None, origin: TorchOrigin | None = None
    ) -> "Pipeline":
        """The same pipeline, with the file or the torch dataset that it came from."""
        return replace(self, spec_path=spec_path, origin=origin or self.origin)

    def with_data(self, path: str | os.PathLike[str]) -> "Pipeline":
        """The same pipeline on another path."""
        if self.origin or isinstance(self.source, FileList):
            raise InputError("a torch dataset brings its own data. Leave out --data.")
        given = {name: getattr(self.source, name) for name in self.source.model_fields_set}
        source = type(self.source)(**{**given, "path": absolute_path(path)})
        return replace(self, source=source, data_path=source.path)

    def field_of(self, stage: Stage) -> str:
        """The field that the stage works on, or the first if it takes several."""
        return stage.field or self.fields_of(stage)[0]

    def fields_of(self, stage: Stage) -> tuple[str, ...]:
        """The fields that the stage is given."""
        return stage.inputs(self.source.field)

    def fields(self, after: int | None = None) -> Fields:
        """The types of a sample's fields after the first `after` stages; by default, after all."""
        stages = self.stages[: after and max(after, 0)]
        return types_after(stages, self.source.types(), self.source.field)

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
        """Whether a user's code runs in this range of the stages."""
        own = any(isinstance(stage, Python) for stage in self.stages[max(start, 0) : stop])
        return own or (start < 0 and isinstance(self.source, PythonSource))

    def recounting(self, start: int) -> list[str]:
        """The stages from `start` on that change the number of samples."""
        return [stage.name for stage in self.stages[max(start, 0) :] if stage.stage_kind != "map"]

    @property
    def packing(self) -> Pack | None:
        """The stage that packs documents, for which the source is read in groups of them."""
        return next((stage for stage in self.stages if isinstance(stage, Pack)), None)

    def before_packing(self, start: int) -> tuple[Stage, ...] | None:
        """All the stages that run on documents. None unless a sample at `start` is a group."""
        if self.packing is None or start > (place := self.stages.index(self.packing)):
            return None
        return self.stages[:place]

    def barring_threads(self, start: int) -> str | None:
        """The first stage from `start` on that can run only in processes."""
        if start < 0 and isinstance(self.source, PythonSource):
            return SOURCE
        names = (stage.name for stage in self.stages[max(start, 0) :])
        return next((name for name in names if self.traits_of(name).needs_process), None)

    def traits_of(self, name: str) -> StageTraits:
        traits = (self.inspection.traits if self.inspection else {}).get(name, StageTraits())
        lost = self.origin and self.origin.unstorable.get(name)
        return replace(traits, unstorable=traits.unstorable or lost) if lost else traits

    def is_random(self, stage: Stage) -> bool:
        undeclared = isinstance(stage, Python) and stage.random is None
        return stage.declared_random or (undeclared and bool(self.traits_of(stage.name).randomness))

    def work_of(self, stage: Stage) -> WorkKind:
        return "augment" if stage.work == "transform" and self.is_random(stage) else stage.work

    def to_dict(self) -> dict[str, Any]:
        """Plain data. Unless it holds functions themselves, `Pipeline(**data)` is equal to it."""
        if self.rewritten:  # a store's strategy has the rewrites
            return self.rewritten.exact.to_dict()
        return {
            "name": self.name,
            "source": {"type": self.source.key, **self.source.options()},
            "stages": [stage.to_spec() for stage in (*self.stages, *self.batch_stages)],
        }

    def origin_record(self, samples: int) -> dict[str, Any] | None:
        """What a store keeps of its torch dataset, to be loaded without that."""
        exact, origin = self.rewritten.exact if self.rewritten else self, self.origin
        return origin.record(exact, samples) if origin and origin.record else None

    def recipe(self, after: int | None = None) -> list[dict[str, Any]]:
        """All that decides a sample's value after `after` stages: the source, then each op."""
        stages = self.stages + self.batch_stages if after is None else self.stages[: max(after, 0)]
        groups = {"groups of": list(self.packing.group_size)} if self.packing else {}
        source = {self.source.key: self.source.identity() | groups}
        return [source, *({stage.key: stage.identity()} for stage in stages)]

    def fingerprint(self, after: int | None = None) -> str:
        """A digest of `recipe(after)`, the same in every process."""
        text = json.dumps(self.recipe(after), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def _parse_stages(given: Sequence[Any]) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    taken = {NONE: "a split", PACKED: "a split", ORIGINAL: "a split", SOURCE: "the source"}
    for position, entry in enumerate(given):
        with errors_under("stages", position):
            stage = parse_stage(entry)
            if stage.name == "lambda" and stage.name in taken:  # which nobody chose
                stage = stage.model_copy(update={"name": f"lambda_{position + 1}"})
            if stage.name in taken:
                raise SpecError(
                    f'"{stage.name}" already names {taken[stage.name]}. Give this stage its own '
                    f"name, as in {stage.key}: {{name: {stage.name}_2}}."
                )
            if stages and isinstance(stages[-1], BatchMap) and not isinstance(stage, BatchMap):
                raise SpecError(
                    f"{stage.name} works on single samples, but {stages[-1].name} has made batches "
                    "of them. Move it before that stage."
                )
            if isinstance(stage, Pack) and any(isinstance(it, Pack) for it in stages):
                raise SpecError(f"{stage.name}: the documents are packed already. Remove it.")
        taken[stage.name] = "an earlier stage"
        stages.append(stage)
    return tuple(stages)


def _check_types(source: Source, stages: Sequence[Stage]) -> None:
    before: Fields = source.types()
    for position, stage in enumerate(stages):
        with errors_under("stages", position):
            after = types_after([stage], before, source.field)
            check_alignment(stage, stages[:position], before, after, source.field)
            check_objects(stage, stages[:position], before, after, source.field)
            check_label_is_free(stage, source)
        before = after
    with errors_under("stages"):
        check_masks_follow(source, stages, before)
