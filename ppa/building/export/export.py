"""An export from start to end: run a split's offline stages, and write shards of their output."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ppa.advice.advice import advise
from ppa.advice.query import AdviceQuery
from ppa.building.build import StrategyRequest
from ppa.building.export.columns import ColumnForm, ColumnSurvey
from ppa.building.export.folder import ExportFolder
from ppa.building.export.formats import FORMATS, ShardFormat
from ppa.building.export.samples import ExportSample, ExportSamples
from ppa.building.offline import OfflineRun
from ppa.building.sharding import BuildTally
from ppa.building.streams import spool_source
from ppa.building.update import BuildOptions
from ppa.engine.document_groups import documents_of, list_samples
from ppa.engine.inspection import inspect_stages, inspection_warnings
from ppa.engine.rewrites import apply_rewrites
from ppa.engine.sample_index import SampleIndex
from ppa.engine.spooling import needs_spool
from ppa.errors import BadValueError, Error, InputError, os_error_text
from ppa.flags import database_path, parse_reject_limit
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import find_split
from ppa.pipeline.strategy import NONE, PACKED, Strategy
from ppa.printable import Printable
from ppa.progress import Progress
from ppa.results.run import find_run
from ppa.sources.listing import SourceListing
from ppa.sources.paths.search import root_of
from ppa.storage.locations import Location, is_url, storage_path
from ppa.storage.read_pool import threaded_map
from ppa.store.manifest import EXPORT_FORMAT
from ppa.units import format_size

_SURVEYED_SAMPLES = 16
"""How many are held back at the start, to choose the columns' forms by."""


@dataclass(frozen=True)
class Export(Printable):
    """A split that `ppa.build` has written as WebDataset tars or Parquet files."""

    path: str
    format: str
    split: str
    rewrites: str
    samples: int
    shards: dict[str, int]
    """Each file's name, with its number of samples."""
    bytes_total: int
    fields: dict[str, str]
    """By field, the member's ending or the column that holds it."""
    classes: list[str]
    remaining_stages: list[dict[str, Any]]
    """What is left for the loader to do, as a spec spells it."""
    rejects: list[dict[str, str]]
    build_s: float

    @property
    def files(self) -> list[str]:
        """The shards' paths or URLs."""
        return [f"{self.path}/{name}" for name in self.shards]


def _advised(pipeline: Pipeline, request: StrategyRequest, samples: int | None) -> Strategy | None:
    """What the pipeline's latest profile recommends, if the request names nothing else."""
    if request.strategy is not None or request.split is not None or request.rewrites:
        return None
    try:
        run = find_run(database_path(request.db), fingerprint=pipeline.fingerprint())
    except Error as error:
        raise InputError(f"no --split was given, and {error}") from None
    return run.advised or advise(run, AdviceQuery(dataset_size=samples)).best.strategy


def _exportable(strategy: Strategy, was_asked_for: bool, progress: Progress) -> Strategy:
    """The strategy with one split, which has every sample. Advice is bent to that."""
    if len(strategy.shares) == 1 and strategy.split != NONE:
        return strategy
    if was_asked_for:
        raise InputError(
            f'an export holds every sample at one split, so it can\'t be "{strategy.split}". '
            f'Name one split; "{PACKED}" keeps the source\'s own bytes.'
        )
    split = max(strategy.shares, key=lambda it: (it[0] != NONE, it[1]))[0]
    split = PACKED if split == NONE else split
    progress.note(f'An export holds every sample at one split, so this one is at "{split}".')
    return replace(strategy, shares=((split, 1.0),))


def _refuse_inside_source(pipeline: Pipeline, folder: Location) -> None:
    path = pipeline.source.path
    if not path or os.path.isfile(path):
        return
    root, out = root_of(path, ask=False), folder
    if isinstance(folder, Path) and not is_url(root):
        root, out = Path(str(root)).resolve(), folder.resolve()
    if f"{out}/".startswith(f"{root}/"):
        raise InputError(
            f"{folder} is inside the source, {root}, whose samples its files would be taken for. "
            "Name a folder outside it."
        )


def _offline_run(
    pipeline: Pipeline,
    listing: SourceListing,
    strategy: Strategy,
    options: BuildOptions,
    progress: Progress,
) -> OfflineRun:
    """The run of the strategy's split, once inspecting the stages has shown that it is allowed."""
    progress.begin("Inspecting the stages")
    pipeline = inspect_stages(pipeline, SampleIndex.from_source(pipeline, listing), reruns=True)
    if unproven := inspection_warnings(pipeline).get("unproven"):
        progress.note(" ".join(unproven))
    pipeline = apply_rewrites(pipeline, strategy)
    split = find_split(pipeline, strategy.split, allow_frozen=options.allow_frozen)
    if pipeline.packing and pipeline.before_packing(split.offline_stages) is not None:
        raise InputError(
            f'at "{split.name}" the documents are in groups, which only ppa reads. '
            f"Split at {pipeline.packing.name}, or take that stage out of the pipeline."
        )
    return OfflineRun(pipeline, listing, split, workers=options.workers)


def _text_endings(offline: OfflineRun) -> dict[str, str]:
    """By field, the ending of its files, if the next stage reads those as text."""
    pipeline = offline.pipeline
    online = reversed(pipeline.between(offline.split.offline_stages))
    following = {pipeline.field_of(it): "".join(it.endings[:1])[1:] for it in online}
    return {name: it for name, it in following.items() if it in ("txt", "html")}


class _ShardsWriter:
    """Writes an export's shards, with the same columns in all of them."""

    def __init__(
        self, offline: OfflineRun, kind: type[ShardFormat], strategy: Strategy, to: ExportFolder
    ) -> None:
        self._offline, self._kind, self._strategy, self._folder = offline, kind, strategy, to
        self._classes = offline.listing.catalog.classes
        compress = strategy.codec != "none" and not kind.compresses
        self._survey = ColumnSurvey(len(self._classes), _text_endings(offline), compress)
        self._forms: dict[str, ColumnForm] = {}
        self.sizes: list[tuple[int, int]] = []
        """Each shard's samples and bytes."""

    def write(self, samples: Iterator[ExportSample]) -> ShardFormat | None:
        """Write them all, unless one does not fit the forms that the first few suggested.

        Then it surveys the rest and returns None, so that a second pass will succeed.
        """
        for sample in (first := list(itertools.islice(samples, _SURVEYED_SAMPLES))):
            self._survey.add(sample.values)
        self._forms, self.sizes = self._survey.forms(self._forms), []
        main, codec = self._offline.pipeline.source.field, self._strategy.codec
        shards = self._kind(self._forms, main, self._classes, codec)
        numbered = enumerate(itertools.chain(first, itertools.takewhile(self._fits, samples)))
        encoded = threaded_map(lambda it: shards.encode(*it), numbered, self._offline.workers)
        with contextlib.closing(encoded):
            for leading in encoded:
                with self._folder.staging(len(self.sizes)) as file:
                    rest = itertools.chain([leading], encoded)
                    count = shards.write(file, rest, self._strategy.shard_bytes)
                    self.sizes.append((count, file.tell()))
        for sample in samples:
            self._survey.add(sample.values)
        return shards if self._survey.forms(self._forms) == self._forms else None

    def _fits(self, sample: ExportSample) -> bool:
        return not self._survey.add(sample.values) or self._survey.forms(self._forms) == self._forms


def _write(
    offline: OfflineRun, name: str, strategy: Strategy, folder: ExportFolder, empty: BuildTally
) -> tuple[ShardFormat, list[tuple[int, int]], BuildTally]:
    samples, writer = (
        ExportSamples(offline),
        _ShardsWriter(offline, FORMATS[name], strategy, folder),
    )
    if strategy.codec == "none" and samples.least_bytes > (free := folder.free_bytes()):
        raise Error(
            f"the export needs at least {format_size(samples.least_bytes)}, and its folder has "
            f"{format_size(free)} free. Make room, or choose a smaller split."
        )
    while True:
        tally = BuildTally(empty.max_rejects, empty.progress)
        tally.progress.begin(f"Writing {strategy.split}", len(offline.listing))
        with contextlib.closing(samples.run(tally)) as made:
            shards = writer.write(made)
        if shards and not writer.sizes:
            first = next(iter(tally.rejects.values()), "The filters dropped them all.")
            raise InputError(f"no sample is left to export. {first}")
        if shards:
            return shards, writer.sizes, tally
        tally.progress.note("Later samples have values of other types, so it starts again.")
        folder.discard_shards()


def export(
    pipeline: Pipeline,
    location: Location,
    name: str,
    request: StrategyRequest,
    options: BuildOptions,
    progress: Progress,
) -> Export:
    """Write the split that `request` asks for to `location`, in the format of this name."""
    started = time.monotonic()
    if options.ray is not None:
        raise InputError("an export is written on this machine. Leave --ray out.")
    storage_path(location).refuse_if_read_only("--out")
    _refuse_inside_source(pipeline, location)
    progress.begin("Listing the source")
    listing = None if needs_spool(pipeline) else list_samples(pipeline)
    advised = _advised(pipeline, request, len(documents_of(listing)) if listing else None)
    strategy = request.resolve(pipeline, advised, location)
    strategy = _exportable(strategy, request.split is not None, progress)
    folder = ExportFolder(location, options.overwrite)
    try:
        with contextlib.ExitStack() as held:
            lock = functools.cache(lambda: held.enter_context(folder.locked(progress)))
            if listing is None:  # the folder is taken first, since a pass may last for hours
                lock()
                spool = folder.make_spool_folder()
                listing = spool_source(pipeline, spool, options.allow_frozen, progress).listing
            for note in listing.notes:
                progress.note(note)
            tally, records = BuildTally(progress=progress), len(documents_of(listing))
            if options.skip_bad:
                limit = options.max_rejects
                tally.max_rejects = parse_reject_limit("--max-rejects", limit, records)
            offline = _offline_run(pipeline, listing, strategy, options, progress)
            online = offline.pipeline.between(offline.split.offline_stages)
            remaining = (*online, *offline.pipeline.batch_stages)
            lock()
            shards, sizes, tally = _write(offline, name, strategy, folder, tally)
            suffix = f"-of-{len(sizes):05d}.{shards.ending}"
            made = Export(
                path=str(location),
                format=name,
                split=strategy.split,
                rewrites=strategy.rewrites,
                samples=sum(count for count, _ in sizes),
                shards={f"shard-{n:05d}{suffix}": count for n, (count, _) in enumerate(sizes)},
                bytes_total=sum(size for _, size in sizes),
                fields=shards.places,
                classes=list(listing.catalog.classes),
                remaining_stages=[stage.to_spec() for stage in remaining],
                rejects=[
                    {"key": key, "stage": error.stage, "reason": error.reason}
                    for (_, key), error in sorted(tally.rejects.items())
                ],
                build_s=time.monotonic() - started,
            )
            info = {key: it for key, it in asdict(made).items() if key not in ("path", "build_s")}
            folder.publish(list(made.shards), {"made_by": EXPORT_FORMAT} | info)
    except BadValueError as error:
        raise InputError(f"{strategy.split}: {error}. Convert it, or split elsewhere.") from None
    except OSError as error:
        cause = os_error_text(error)
        raise Error(f"writing to {location} failed: {cause}. Fix that, and try again.") from error
    return made
