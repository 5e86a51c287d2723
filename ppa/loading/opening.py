"""What `Loader` and `Dataset` both start with."""

from ppa import flags, machine
from ppa.engine.building.source_check import check_against_source
from ppa.engine.inspection import inspect
from ppa.engine.staleness import as_stored
from ppa.engine.supply import Supply
from ppa.errors import InputError, UncountedError, UnsplittableItemError
from ppa.flags import Place
from ppa.loading.changes import run_whole, say_it_runs_whole
from ppa.remote.cache import BlockCache
from ppa.remote.url import is_url
from ppa.shards.store import Store
from ppa.spec.pipeline import Pipeline
from ppa.spec.strategy import CACHED_SHARE
from ppa.spec.text import require_tables
from ppa.units import parse_size


def opened(
    pipeline: Pipeline, store: Place | None, verify: bool, start_method: str | None = None
) -> tuple[Pipeline, Supply]:
    require_tables(pipeline.stages)
    if store is None:
        supply = Supply.from_source(pipeline)
    else:
        built = Store(store, verify)
        pipeline = as_stored(pipeline, built.manifest, built.path)
        check_against_source(pipeline, built, verify, start_method)
        supply = Supply.from_store(pipeline, built)
    try:
        return inspect(pipeline, supply, reruns=False, start_method=start_method), supply
    except UnsplittableItemError as error:
        if not (whole := store is None and run_whole(pipeline, error)):
            raise
        say_it_runs_whole(error)
        return opened(whole, store, verify, start_method)


def fetching(
    supply: Supply, folder: Place | None, size: flags.Quantity | None, shares_blocks: bool = False
) -> Supply:
    """A local store needs no cache, so one script may be given either kind."""
    limit, store = flags.optional("cache_size", parse_size, size), supply.store
    if limit and folder is None:
        raise InputError("cache_size limits cache_dir. Name that folder too.")
    if folder is not None and (is_url(folder) or (store is None and is_url(supply.root))):
        raise InputError(
            "cache_dir is a local folder for the blocks of a store. To cache the source's bytes, "
            'build a store with split="packed".'
        )
    cache = BlockCache(folder, limit) if folder is not None and store and store.is_remote else None
    return supply.fetching(cache, shares_blocks)


def cached_as(supply: Supply, cache: str | None, in_blocks: bool, workers: int) -> Supply:
    if cache == "memory":
        return supply.in_memory(workers)
    if cache == "warm" or in_blocks or supply.store is None:  # the page cache holds open blocks
        return supply
    if cache == "cold":
        return supply.streamed(0)
    ram = machine.usable_ram_bytes()
    return supply if supply.store.bytes_total <= ram else supply.streamed(CACHED_SHARE * ram)


def skips(on_error: str) -> bool:
    return flags.choice("on_error", on_error, ("fail", "skip")) == "skip"


def need_count(pipeline: Pipeline, supply: Supply, what: str, instead: str = "") -> None:
    if stages := pipeline.recounting(supply.start):
        raise UncountedError(
            f"{what} needs the number of samples, which is unknown while {' and '.join(stages)} "
            f'run{"s" * (len(stages) == 1)} online. Build a store with split="{stages[-1]}" or '
            f"later{instead}."
        )
