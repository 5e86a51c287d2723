"""The entry point for listing a pipeline's source, whatever its type."""

from ppa.pipeline import sources
from ppa.pipeline.pipeline import Pipeline
from ppa.sources.files import list_file_list, list_files
from ppa.sources.listing import SourceListing
from ppa.sources.python import list_items
from ppa.sources.tfds import list_tfds
from ppa.sources.webdataset import list_tars


def list_source(pipeline: Pipeline) -> SourceListing:
    """Find a source's samples. The field's first stage says which file endings count."""
    source = pipeline.source
    first = next((s for s in pipeline.stages if pipeline.field_of(s) == source.field), None)
    decodable = first.endings if first else ()
    match source:
        case sources.Files():
            return list_files(source, decodable)
        case sources.FileList():
            return list_file_list(source)
        case sources.WebDataset():
            return list_tars(source, decodable)
        case sources.Tfds():
            return list_tfds(source)
        case sources.PythonSource():
            return list_items(source)
    from ppa.sources.table import list_table  # Parquet's library is slow to load

    assert isinstance(source, sources.Table)
    return list_table(source, decodable)
