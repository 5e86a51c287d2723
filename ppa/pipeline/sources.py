"""The declarations of the source types: where a pipeline's samples come from, with options."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ppa.errors import InputError
from ppa.pipeline import user_code
from ppa.pipeline.definitions import NonEmptyStr, Source, number_between
from ppa.pipeline.fields import ANY, OTHER_FIELDS, Bytes, FieldType
from ppa.pipeline.objects import Boxes, Keypoints, ObjectValues
from ppa.pipeline.paths import PathOption, absolute_path
from ppa.pipeline.python import FunctionDefinition, Python, promised_type
from ppa.pipeline.strategy import SOURCE

Names = Annotated[tuple[NonEmptyStr, ...], Field(description="a list of names")]
Switch = Annotated[bool, Field(strict=True, description="true or false")]

PERSON_MIRRORED = (0, *(point for left in range(1, 17, 2) for point in (left + 1, left)))
"""COCO's 17 keypoints of a person in a mirror image: the nose, then eight pairs that swap."""


class Files(Source):
    """One sample for each file in a folder and below it, or for each that a glob matches."""

    key = "files"
    plain = True

    path: PathOption
    labels: Literal["folders", "none"] = "none"
    """`folders` takes each sample's class from the top folder that it is in."""
    endings: tuple[NonEmptyStr, ...] | None = Field(None, description="a list such as [.jpg, .png]")
    """Which files are samples. By default, those that the first stage can decode."""


class FileList(Source, in_specs=False):
    """A source of the files and labels that a torch dataset such as `ImageFolder` has listed."""

    key = "files"
    plain = True

    path: PathOption
    samples: tuple[tuple[str, int], ...] = Field(repr=False, exclude=True)
    classes: tuple[str, ...] = Field(repr=False, exclude=True)

    def members(self) -> str:
        return hashlib.sha256(ascii((self.samples, self.classes)).encode()).hexdigest()[:16]


class DatasetFiles(Source, in_specs=False):
    """A source of the image files that a torch dataset opens, with its items' other values."""

    key = "dataset_files"
    plain = True

    path: str = ""
    files: tuple[str, ...]
    """The fields that are files, of which `field` is the first."""
    labels: bool
    """Whether the field `label` is a whole number."""
    items: Any = Field(repr=False, exclude=True)
    """It has a length, `classes`, and `rows(indices)`, which gives dicts with paths for files."""

    @functools.cached_property
    def state(self) -> str:
        """A digest of all that the dataset holds. While that stays, so does a large listing."""
        from ppa.pipeline.dependency_scan import digest_of

        return digest_of(self.items)

    def types(self) -> dict[str, FieldType]:
        return dict.fromkeys(self.files, Bytes()) | {OTHER_FIELDS: ANY}

    def options(self, *without: str) -> dict[str, Any]:
        return super().options(*without) | ({} if "state" in without else {"state": self.state})

    def identity(self) -> dict[str, Any]:
        return self.options("path", "state")


class WebDataset(Source):
    """Tar files, in which the members that share a name up to its first dot are one sample."""

    key = "webdataset"
    plain = True

    path: PathOption
    endings: tuple[NonEmptyStr, ...] | None = Field(None, description="a list such as [.jpg, .png]")
    """Which member is the field. By default, the one that the first stage can decode."""
    labels: NonEmptyStr | None = Field(None, description="a member's ending, such as cls")
    classes: Names | None = Field(None, description="a list of names")
    extras: Names = ()
    """The endings of other members to load, as fields of those names."""

    def types(self) -> dict[str, FieldType]:
        return super().types() | dict.fromkeys(self.extras, ANY)

    def identity(self) -> dict[str, Any]:
        return self.options("path", "classes")


class _ColumnSource(Source, in_specs=False):
    """The options of sources whose records have named columns."""

    path: PathOption
    column: NonEmptyStr | None = Field(None, description="a column's name")
    """Which becomes the field. By default, the one of the field's name."""
    labels: NonEmptyStr | None = Field(None, description="a column's name")
    extras: Names = ()
    """Other columns to load, as fields of those names."""

    def types(self) -> dict[str, FieldType]:
        return dict.fromkeys((self.field, *self.extras), ANY)


class Table(_ColumnSource):
    """CSV, TSV, JSON, Parquet or Arrow files, with a sample in each row."""

    key = "table"

    classes: Names | None = Field(None, description="a list of names")
    """Their order gives the labels, so that tables which lack some class agree."""
    paths: Names | None = Field(None, description="a list of names")
    """The columns that name files. By default, the field's does if its files exist."""
    root: PathOption | None = Field(None, description="a folder")
    """What those names are relative to. By default, the table's folder."""
    encoding: NonEmptyStr | None = Field(None, description="a name such as cp1252")
    header: Names | None = Field(None, description="a list of names")
    """The columns' names, for a CSV, TSV or text file that has no header row."""
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = Field(
        None, description="one character"
    )
    """What stands between cells. By default, the one that fits the first rows."""
    quoted: bool | None = None
    """Whether quotation marks enclose cells, or are text. By default, whichever the file shows."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. By default, whichever the numbers show."""

    def identity(self) -> dict[str, Any]:
        return self.options("path", "root", "classes")


class Tfds(_ColumnSource):
    """A dataset that tensorflow-datasets has prepared, as ArrayRecord or TFRecord."""

    key = "tfds"

    split: NonEmptyStr = "train"


class _AnnotatedSource(Source, in_specs=False):
    """The options of sources of images with annotations.

    Options that name files are relative to `path`, so that they follow `--data`.
    """

    path: PathOption
    split: NonEmptyStr | None = Field(None, description="a part's name, such as val")
    """Which part to read, where the dataset has several. By default, the one for training."""
    exif: Literal["apply", "ignore"] | None = None
    """Whether the annotations are of photographs turned as their EXIF tags say.

    By default each one's size must show that.
    """

    def annotation_types(self) -> dict[str, FieldType]:
        return {}

    def types(self) -> dict[str, FieldType]:
        return super().types() | self.annotation_types()

    @model_validator(mode="after")
    def _field_is_free(self) -> Self:
        if self.field in self.annotation_types():
            raise ValueError(f'"{self.field}" is one of its annotations, so choose another field')
        return self


class ObjectSource(_AnnotatedSource, in_specs=False):
    """The options of sources that give each object's box and label. Label 0 is the background."""

    per_object: ClassVar[tuple[str, ...]] = ("labels",)

    boxes: Switch = True
    """False leaves out the boxes and what goes with them, for a class mask alone."""
    masks: Switch = False
    """Adds the field `masks`, for `decode_instance_masks` or `decode_class_mask`."""
    keypoints: Switch = False
    mirrored: tuple[Annotated[int, number_between(0)], ...] | None = Field(
        None,
        min_length=1,
        description="for each keypoint, the number of the one that it is in a mirror",
    )
    """By default that of COCO's people, and any other skeleton is refused."""
    empty: Literal["keep", "drop"] = "keep"
    """What becomes of the images with no object."""

    @property
    def mirror_order(self) -> tuple[int, ...]:
        return self.mirrored or PERSON_MIRRORED

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        order = dict(enumerate(self.mirror_order))
        if any(order.get(other) != point for point, other in order.items()):
            raise ValueError("mirrored must swap pairs, counted from 0, as [0, 2, 1] does")
        if not self.boxes and (self.keypoints or not self.masks):
            raise ValueError("boxes: false is for masks: true, without keypoints")
        return self

    def annotation_types(self) -> dict[str, FieldType]:
        types: dict[str, FieldType] = {}
        if self.boxes:
            types["boxes"] = Boxes(image=self.field)
            types |= dict.fromkeys(self.per_object, ObjectValues(image=self.field))
        if self.masks:
            types["masks"] = Bytes()
        if self.keypoints:
            shape = (None, len(self.mirror_order), 3)
            types["keypoints"] = Keypoints(shape, image=self.field, mirrored=self.mirror_order)
        return types


class Coco(ObjectSource):
    """A COCO JSON file and its images. `path` is that file, or the dataset's folder."""

    key = "coco"
    per_object = ("labels", "iscrowd", "area")

    annotations: NonEmptyStr | None = Field(None, description="a JSON file in the folder")
    images: NonEmptyStr | None = Field(None, description="a folder")
    """What the file's names are relative to. By default, a usual folder near it that has them."""
    crowds: Literal["drop", "keep"] = "drop"
    """Whether a region that is marked `iscrowd` counts as an object."""

    def annotation_types(self) -> dict[str, FieldType]:
        return super().annotation_types() | {"image_id": FieldType()}


class Yolo(ObjectSource):
    """Images with label files as Ultralytics has them. `path` is their folder, or `data.yaml`."""

    key = "yolo"

    exif: Literal["apply", "ignore"] = "apply"
    """As in Ultralytics."""


class MaskFolders(_AnnotatedSource):
    """A folder of images beside a folder of their masks, paired by name. `path` holds both."""

    key = "masks"
    plain = True

    images: NonEmptyStr | None = Field(None, description="a folder")
    masks: NonEmptyStr | None = Field(None, description="a folder")
    suffix: str | None = Field(None, description="text such as _mask")
    """What a mask's name has after its image's. By default, the usual one that pairs the most."""

    def annotation_types(self) -> dict[str, FieldType]:
        return {"mask": Bytes()}


@dataclass(frozen=True)
class Item:
    """A callable that maps an index to that item of a user's sequence, as a dict of fields."""

    items: Sequence[Any]
    field: str

    def __call__(self, index: int) -> dict[str, Any]:
        item = self.items[index]
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, tuple) and len(item) == 2:
            return {self.field: item[0], "label": item[1]}
        return {self.field: item}


class _Fetch(Python):
    """The first stage of a `python` source: fetches the item at an index, timed as storage."""

    work = "storage"


class PythonSource(FunctionDefinition, Source):
    """A source of the items in the sequence that a user's function returns.

    The function is called as `call(**arguments)`, or with `path` first if there is one.
    """

    model_config = FunctionDefinition.model_config

    key = "python"

    path: Annotated[str, BeforeValidator(absolute_path)] = ""
    returns: Literal["rgb", "grey"] | None = None

    @functools.cached_property
    def items(self) -> Sequence[Any]:
        make = functools.partial(self.function, *filter(None, [self.path]), **self.arguments)
        name = user_code.callable_name(self.call)
        items: Sequence[Any] = user_code.run_user_setup(f"the source {name}", make)
        if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
            raise InputError(
                f"the source {name} returned a {type(items).__name__}. ppa reads samples in any "
                "order, so return a list, or something else with __len__ and __getitem__."
            )
        return items

    @functools.cached_property
    def fetch(self) -> Python:
        """The stage that takes an item: that is user code too, to be run and watched as such."""
        call, fields = Item(self.items, self.field), ("index",)
        return _Fetch(call=call, name=SOURCE, field=self.field, fields=fields, returns=self.returns)

    def __getstate__(self) -> dict[Any, Any]:
        """Another process makes its own sequence, which may hold open files."""
        state = super().__getstate__()
        kept = {name: it for name, it in vars(self).items() if name not in ("items", "fetch")}
        return state | {"__dict__": kept}

    def types(self) -> dict[str, FieldType]:
        return {self.field: promised_type(self.returns), OTHER_FIELDS: ANY}

    def identity(self) -> dict[str, Any]:
        return {**self.options("call", "path"), "code": self.code}
