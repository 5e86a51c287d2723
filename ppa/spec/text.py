"""The text ops."""

import os
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ppa.errors import InputError
from ppa.spec.fields import FieldType
from ppa.spec.places import Place, absolute, file_digest
from ppa.spec.registry import Count, Stage, Text, within

MAX_RANDOM_VALUES = 2**30


def _file_or_name(value: object) -> object:
    return absolute(value) if str(value).lower().endswith(".json") else value


class DecodeText(Stage):
    """Encoded bytes to text. A byte-order mark overrules `encoding`."""

    key = "decode_text"
    work = "decode"
    accepts = ("bytes", "text")
    endings = (".txt", ".md")

    encoding: Text = "utf-8"

    def output(self, value: FieldType) -> FieldType:
        return FieldType("text")


class HtmlText(Stage):
    """A page's main text, a line for each block, without scripts, menus and footers."""

    key = "html_text"
    work = "decode"
    accepts = ("bytes", "text")
    endings = (".html", ".htm", ".xhtml")
    holds_gil = True

    encoding: Text | None = Field(None, description="an encoding's name, such as utf-8")
    """It overrules what a page declares."""

    def output(self, value: FieldType) -> FieldType:
        return FieldType("text")


class Tokenize(Stage):
    """Text to int32 token numbers, by the `tokenizers` library."""

    key = "tokenize"
    accepts = ("text",)
    holds_gil = True

    tokenizer: Annotated[Text, BeforeValidator(_file_or_name)] = Field(
        description="a .json file, or a model's name on the Hugging Face Hub"
    )
    max_length: Count | None = Field(None, description="a whole number above zero")

    def output(self, value: FieldType) -> FieldType:
        return FieldType("tokens", (None,))

    def identity(self) -> dict[str, Any]:
        local = os.path.isabs(self.tokenizer)
        return super().identity() | ({"tokenizer": file_digest(self.tokenizer)} if local else {})


class Embed(Stage):
    """Each token's row of a table: float32, tokens × `width`."""

    key = "embed"
    accepts = ("tokens",)

    width: Annotated[Count, within(1, 65_536)] = 768
    table: Place | None = Field(None, description="a .npy file")
    """Without one, the table is random and fixed, which costs the same to look up."""
    random_table: Annotated[bool, Field(strict=True)] = False
    """Whether a loader may deliver rows of that random table. Profiling needs no such consent."""
    vocabulary: Annotated[Count, within(1, 10**7)] = 50_257
    """The rows of that random table."""

    @model_validator(mode="after")
    def _table_is_clear(self) -> Self:
        if self.table and self.random_table:
            raise ValueError("table and random_table exclude each other. Remove one")
        if not self.table and self.vocabulary * self.width > MAX_RANDOM_VALUES:
            raise ValueError(f"vocabulary × width is over the limit of {MAX_RANDOM_VALUES:,}")
        return self

    def output(self, value: FieldType) -> FieldType:
        return FieldType("vectors", (None, self.width))

    def identity(self) -> dict[str, Any]:
        table = {"table": file_digest(self.table)} if self.table else {}
        return self.options("name", "random_table") | table


def require_tables(stages: Iterable[Stage]) -> None:
    """Refuse to feed training from an `embed` whose table is random, unless that is meant."""
    for stage in stages:
        if isinstance(stage, Embed) and not (stage.table or stage.random_table):
            raise InputError(
                f"{stage.name} has no table, so training would get random numbers. Give it "
                "table: FILE.npy, or remove it and embed the tokens in your model. If you only "
                "want timings, give it random_table: true."
            )
