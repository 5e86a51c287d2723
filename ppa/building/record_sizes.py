"""Recording each sample's size in a finished store, so that no loader has to measure them."""

from collections.abc import Iterator
from typing import Any

from ppa.engine.sample_index import SampleIndex
from ppa.engine.sample_sizes import SampleSizes
from ppa.pipeline.grouping import grouping_among
from ppa.pipeline.pipeline import Pipeline
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location
from ppa.store.index import SIZE_COLUMN, write_index
from ppa.store.manifest import Manifest, StoreFile
from ppa.store.store import Store


def record_sizes(
    pipeline: Pipeline, listing: SourceListing, folder: Location, manifest: Manifest, workers: int
) -> Manifest:
    """Give the index of a locked store the sizes that the pipeline groups by, if it lacks them.

    The store is whole before and after. Returns its manifest as it is then.
    """
    stage = grouping_among(pipeline.batch_stages)
    if not stage or manifest.sizes == (finder := SampleSizes(pipeline, stage)).fingerprint:
        return manifest
    index = SampleIndex.from_store(pipeline, store := Store(folder), listing)
    if pipeline.recounting(index.start):
        return manifest
    sizes = finder.measure(index, workers, announce=False)
    rows = store.rows.drop_columns([SIZE_COLUMN] if manifest.sizes else [])
    rows = rows.append_column(SIZE_COLUMN, [sizes])

    def pieces() -> Iterator[dict[str, Any]]:
        for batch in rows.to_batches():
            yield dict(zip(batch.schema.names, batch.columns, strict=True))

    path = write_index(folder, rows.schema, pieces())
    listed = StoreFile(name=path.name, bytes=path.stat().st_size)
    new = manifest.model_copy(update={"index": listed, "sizes": finder.fingerprint})
    new.write(folder)
    if listed != manifest.index:
        (folder / manifest.index.name).unlink()
    return new
