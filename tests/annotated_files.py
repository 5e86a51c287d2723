"""Small annotated datasets, and ways to read them, that several tests share."""

import json
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

import ppa
from conftest import encoded, pixels
from ppa.building.update import BuildOptions, StoreUpdate
from ppa.progress import Progress
from ppa.sources.dispatch import list_source
from table_files import write

HEIGHT, WIDTH = 40, 60


def picture(name, size=(HEIGHT, WIDTH), orientation=None):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation} if orientation else {})
    kind = "PNG" if str(name).lower().endswith(".png") else "JPEG"
    write(name, encoded(pixels(0, *size), kind, exif=exif))


def mask_file(name, number=1, size=(HEIGHT, WIDTH)):
    write(name, encoded(np.full(size, number, np.uint8), "PNG"))


def annotation(number, image, category=1, bbox=(10, 5, 20, 15), **more):
    x, y, width, height = bbox
    outline = [x, y, x + width, y, x + width, y + height, x, y + height]
    return {
        "id": number,
        "image_id": image,
        "category_id": category,
        "bbox": list(bbox),
        "area": width * height,
        "iscrowd": 0,
        "segmentation": [outline],
        **more,
    }


def coco_document(count=3):
    """Image 1 has two objects, image 2 has none, and each other has one."""
    return {
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "height": HEIGHT, "width": WIDTH}
            for n in range(count, 0, -1)
        ],
        "annotations": [
            annotation(1, 1),
            *(annotation(n, n, 3, (n % 9, 2, 9, 30)) for n in range(3, count + 1)),
            annotation(2, 1, 3, (35.5, 20, 10, 10)),
        ],
        "categories": [{"id": 1, "name": "cat"}, {"id": 3, "name": "dog"}],
    }


def write_coco(document=None, file="set/instances.json", images="set/images"):
    document = document or coco_document()
    for image in document["images"]:
        if not Path(images, image["file_name"]).exists():
            picture(f"{images}/{image['file_name']}")
    write(file, json.dumps(document))


def annotated(kind, stages=("decode_image",), path="set", **options):
    return ppa.Pipeline(source={"type": kind, "path": path, **options}, stages=list(stages))


def listed(kind, **options):
    return list_source(annotated(kind, **options))


def samples_of(pipeline, store=None):
    dataset = ppa.Dataset(pipeline, store)
    return [dataset[n] for n in range(len(dataset))]


def column(pipeline, field, store=None):
    return [np.asarray(sample[field]).tolist() for sample in samples_of(pipeline, store)]


def rebuilt(pipeline):
    """For how many samples a build into `store` ran the stages."""
    listing, strategy = list_source(pipeline), ppa.Store("store").manifest.chosen_strategy()
    return StoreUpdate(
        pipeline, listing, Path("store"), strategy, BuildOptions(1), Progress()
    ).run()
