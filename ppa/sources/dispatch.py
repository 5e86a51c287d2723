"""The entry point for listing a pipeline's source, whatever its type."""

from ppa.ops.image_decoding import DecodeImage
from ppa.pipeline import sources
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.stream_source import StreamSource
from ppa.progress import Progress
from ppa.sources.annotated.coco import list_coco
from ppa.sources.annotated.masks import list_masks
from ppa.sources.annotated.yolo import list_yolo
from ppa.sources.compressed_tars import has_compressed_tars, spool_tars
from ppa.sources.dataset_files import list_dataset_files
from ppa.sources.files import list_file_list, list_files
from ppa.sources.listing import SourceListing
from ppa.sources.python import list_items
from ppa.sources.spool import NeedsStoreError, SpoolFolder
from ppa.sources.tfds import list_tfds
from ppa.sources.webdataset import list_tars


def _image_decoder(pipeline: Pipeline) -> DecodeImage | None:
    """`decode_image`, if that is the first stage to change the source's field."""
    maps = (stage for stage in pipeline.stages if stage.stage_kind != "filter")
    first = next((it for it in maps if pipeline.source.field in pipeline.fields_of(it)), None)
    return first if isinstance(first, DecodeImage) else None


def decodable_endings(pipeline: Pipeline) -> tuple[str, ...]:
    """The file endings that count, which the first stage of the source's field says."""
    field = pipeline.source.field
    first = next((it for it in pipeline.stages if pipeline.field_of(it) == field), None)
    return first.endings if first else ()


def tars_head(pipeline: Pipeline) -> SourceListing | None:
    """The first samples of a source of compressed tar files. None for any other source."""
    source = pipeline.source
    if not (isinstance(source, sources.WebDataset) and has_compressed_tars(source)):
        return None
    return spool_tars(source, decodable_endings(pipeline), SpoolFolder(), Progress(), head=True)


def list_source(pipeline: Pipeline) -> SourceListing:
    """Find a source's samples."""
    source, decodable = pipeline.source, decodable_endings(pipeline)
    match source:
        case StreamSource():
            raise NeedsStoreError("a stream")
        case sources.Files():
            return list_files(source, decodable)
        case sources.FileList():
            return list_file_list(source)
        case sources.DatasetFiles():
            return list_dataset_files(source)
        case sources.WebDataset():
            return list_tars(source, decodable)
        case sources.Tfds():
            return list_tfds(source)
        case sources.PythonSource():
            return list_items(source)
        case sources.Coco():
            return list_coco(source, _image_decoder(pipeline))
        case sources.Yolo():
            return list_yolo(source, _image_decoder(pipeline), decodable or DecodeImage.endings)
        case sources.MaskFolders():
            return list_masks(source, _image_decoder(pipeline), decodable or DecodeImage.endings)
    from ppa.sources.table import list_table  # Parquet's library is slow to load

    assert isinstance(source, sources.Table)
    return list_table(source, decodable)
