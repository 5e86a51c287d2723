"""Opening a pipeline's source or store, as `Loader` and `Dataset` both do."""

import warnings

from ppa import flags
from ppa.building.source_check import check_against_source
from ppa.building.staleness import check_code, stage_change, with_store_rewrites
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex
from ppa.errors import InputError, StoreError, UncountedError, UnsplittableItemError
from ppa.flags import StrPath
from ppa.ops.text import require_tables
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch.changes import unsplit_pipeline, warn_unsplit
from ppa.pytorch.stored_stream import with_stored_length
from ppa.pytorch.without_source.manifest_stages import StoredSource
from ppa.storage.block_cache import BlockCache
from ppa.storage.locations import is_url
from ppa.store.store import Store
from ppa.units import parse_size


def _check_without_source(pipeline: Pipeline, source: StoredSource, store: Store) -> None:
    """Check a pipeline that was made for a store, and compare any transforms of the user's."""
    if source.manifest.index != store.manifest.index:
        raise StoreError(f"{store.path} is not the store that this pipeline was read from.")
    if pipeline.origin is None or pipeline.origin.layout is None:
        return
    if change := stage_change(pipeline, store.manifest):
        raise StoreError(
            f"{store.path} is stale: {change}. Pass the whole transform, with its stored part as "
            "it was, or build the store again where the source is."
        )
    if doubts := check_code(pipeline, store.manifest, store.path):
        message = f"{store.path} may differ from what your transforms give: {'; '.join(doubts)}."
        warnings.warn(message, stacklevel=4)


def open_samples(
    pipeline: Pipeline, store: StrPath | None, verify: bool, start_method: str | None = None
) -> tuple[Pipeline, SampleIndex]:
    """The samples, and the pipeline as it runs on them: inspected, with the store's rewrites."""
    require_tables(pipeline.stages)
    if store is None:
        sample_index = SampleIndex.from_source(pipeline)
    else:
        built = Store(store, verify)
        pipeline = with_store_rewrites(pipeline, built.manifest, built.path)
        if isinstance(pipeline.source, StoredSource):
            _check_without_source(pipeline, pipeline.source, built)
        else:
            check_against_source(pipeline, built, verify, start_method)
        sample_index = SampleIndex.from_store(pipeline, built)
        pipeline = with_stored_length(pipeline, sample_index.source_size)
    try:
        inspected = inspect_stages(pipeline, sample_index, reruns=False, start_method=start_method)
    except UnsplittableItemError as error:
        if not (whole := store is None and unsplit_pipeline(pipeline, error)):
            raise
        warn_unsplit(error)
        return open_samples(whole, store, verify, start_method)
    return inspected, sample_index


def with_local_cache(
    sample_index: SampleIndex,
    folder: StrPath | None,
    size: flags.Quantity | None,
    shares_blocks: bool = False,
) -> SampleIndex:
    """The samples, read through `cache_dir`. A local store ignores it, so a script suits both."""
    limit, stores = flags.parse_optional("cache_size", parse_size, size), sample_index.stores
    if limit and folder is None:
        raise InputError("cache_size limits cache_dir. Name that folder too.")
    if folder is not None and (is_url(folder) or (not stores and is_url(sample_index.root))):
        raise InputError(
            "cache_dir is a local folder for the blocks of a store. To cache the source's bytes, "
            'build a store with split="packed".'
        )
    is_remote = any(store.is_remote for store in stores)
    cache = BlockCache(folder, limit) if folder is not None and is_remote else None
    return sample_index.with_block_cache(cache, shares_blocks)


def skips_bad_samples(on_error: str) -> bool:
    return flags.parse_choice("on_error", on_error, ("fail", "skip")) == "skip"


def require_known_count(
    pipeline: Pipeline, sample_index: SampleIndex, what: str, instead: str = ""
) -> None:
    """Refuse `what` while the number of samples is unknown."""
    if stages := pipeline.recounting(sample_index.start):
        raise UncountedError(
            f"{what} needs the number of samples, which is unknown while {' and '.join(stages)} "
            f"{'runs' if len(stages) == 1 else 'run'} online. Build a store with "
            f'split="{stages[-1]}" or later{instead}.'
        )
