"""The entry point for listing a pipeline's source, whatever its type."""

from ppa.ops.image_decoding import DecodeImage
from ppa.pipeline import sources
from ppa.pipeline.pipeline import Pipeline
from ppa.sources.annotated.coco import list_coco
from ppa.sources.annotated.masks import list_masks
from ppa.sources.annotated.yolo import list_yolo
from ppa.sources.dataset_files import list_dataset_files
from ppa.sources.files import list_file_list, list_files
from ppa.sources.listing import SourceListing
from ppa.sources.python import list_items
from ppa.sources.tfds import list_tfds
from ppa.sources.webdataset import list_tars


def _image_decoder(pipeline: Pipeline) -> DecodeImage | None:
    """`decode_image`, if that is the first stage to change the source's field."""
    maps = (stage for stage in pipeline.stages if stage.stage_kind != "filter")
    first = next((it for it in maps if pipeline.source.field in pipeline.fields_of(it)), None)
    return first if isinstance(first, DecodeImage) else None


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
