"""The declarations of the source types: where a pipeline's samples come from, with options."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ppa.errors import InputError
from ppa.pipeline import user_code
from ppa.pipeline.definitions import NonEmptyStr, Source
from ppa.pipeline.fields import ANY, OTHER_FIELDS, FieldType
from ppa.pipeline.paths import PathOption, absolute_path
from ppa.pipeline.python import FunctionDefinition, Python, promised_type
from ppa.pipeline.strategy import SOURCE

Names = Annotated[tuple[NonEmptyStr, ...], Field(description="a list of names")]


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
