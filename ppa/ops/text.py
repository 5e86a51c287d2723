"""The ops that decode, tokenise and embed text."""

import codecs
import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, model_validator

from ppa.errors import BadValueError, InputError, import_extra
from ppa.pipeline.definitions import Count, NonEmptyStr, Stage, number_between
from ppa.pipeline.fields import Bytes, Embeddings, FieldType, Text, Tokens
from ppa.pipeline.kinds import Draws, Map
from ppa.pipeline.paths import PathOption, absolute_path, file_digest

MAX_RANDOM_VALUES = 2**30
_DECLARED = re.compile(rb"""(?:charset|encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
# XHTML may close any element in its start tag. To an HTML parser, <script/> swallows the page.
_SELF_CLOSED = re.compile(r"<(script|style|title|textarea|iframe)\b[^<>]*/>", re.IGNORECASE)
_NOT_CONTENT = ["script", "style", "noscript", "template", "nav", "footer", "aside", "svg"]
_BLOCKS = "p,div,br,li,dt,dd,tr,td,th,h1,h2,h3,h4,h5,h6,pre,blockquote,section,article,figcaption"
_BREAK = "\ufdd0"  # a noncharacter, which no text holds


def _marked_encoding(data: bytes) -> str | None:
    if data.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # which starts as UTF-16's does
        return "utf-32"
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else None


def _decoded(stage_name: str, data: bytes | memoryview, encoding: str) -> str:
    try:
        return str(data, _marked_encoding(bytes(data[:4])) or encoding)
    except UnicodeError as error:
        raise BadValueError(f"{error}; the option encoding names another") from None
    except LookupError:
        raise InputError(f'{stage_name}: "{encoding}" is no encoding. Try utf-8.') from None


def _page(stage: "HtmlText", data: bytes) -> str:
    """A page's text: by its byte-order mark, or as it declares, or UTF-8, or as browsers do."""
    if stage.encoding or _marked_encoding(data):
        return _decoded(stage.name, data, stage.encoding or "utf-8")
    declared = _DECLARED.search(data[:2048])
    named = declared[1].decode().lower().replace("iso-8859-1", "cp1252") if declared else None
    for encoding in filter(None, (named, "utf-8")):
        with contextlib.suppress(UnicodeError, LookupError):
            return data.decode(encoding)
    if named:
        raise BadValueError(f"it is not {named}, as it declares; the option encoding names another")
    return _decoded(stage.name, data, "cp1252")


def _load_tokenizer(name: str) -> Any:
    kind = import_extra("tokenizers", "text").Tokenizer
    try:
        return kind.from_file(name) if os.path.isabs(name) else kind.from_pretrained(name)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"the tokenizer {name} can't be loaded ({str(error).splitlines()[0]}). "
            "Name a tokenizer.json file, or a model that this machine can download."
        ) from None


@functools.lru_cache(maxsize=8)
def _first_known(name: str, tokens: tuple[str, ...], _contents: str | None) -> int | None:
    numbers = map(_load_tokenizer(name).token_to_id, tokens)
    return next((number for number in numbers if number is not None), None)


@functools.lru_cache(maxsize=8)
def _encoder(name: str, max_length: int | None, _contents: str | None) -> Callable[[str], Any]:
    library, tokenizer = import_extra("tokenizers", "text"), _load_tokenizer(name)
    if hasattr(tokenizer, "compile"):  # from version 1.0
        cut = library.Truncation(max_length=max_length) if max_length else None
        return functools.partial(tokenizer.compile().encode, padding=None, truncation=cut)
    tokenizer.no_padding()
    if max_length:
        tokenizer.enable_truncation(max_length)
    else:
        tokenizer.no_truncation()
    return functools.partial(tokenizer.encode)


@functools.lru_cache(maxsize=4)
def _table(stage: "Embed", _contents: str | None) -> NDArray[Any]:
    if stage.table is None:
        return np.random.default_rng(0).random((stage.vocabulary, stage.width), np.float32)
    try:
        table = np.asarray(np.lib.format.open_memmap(stage.table, mode="r"))
    except (ValueError, EOFError):
        table = None
    if table is None or table.dtype.kind not in "biuf":
        raise InputError(f"{stage.table} is not a .npy file of real numbers. Use np.save.")
    if table.shape[1:] != (stage.width,):
        raise InputError(f"{stage.table} has shape {table.shape}. Give {stage.name} its width.")
    return table


def _file_or_name(value: object) -> object:
    return absolute_path(value) if str(value).lower().endswith(".json") else value


class DecodeText(Map):
    """Decodes a text file. A byte-order mark overrules `encoding`."""

    key = "decode_text"
    work = "decode"
    accepts = (Bytes, Text)
    endings = (".txt", ".md")

    encoding: NonEmptyStr = "utf-8"

    def output(self, value: FieldType) -> FieldType:
        return Text()

    def apply(self, data: bytes | memoryview | str, draws: Draws) -> str:
        if isinstance(data, str):
            return data
        return _decoded(self.name, data, self.encoding).replace("\r\n", "\n")


class HtmlText(Map):
    """Extracts a web page's main text, a line for each block, without scripts and menus."""

    key = "html_text"
    work = "decode"
    accepts = (Bytes, Text)
    endings = (".html", ".htm", ".xhtml")
    holds_gil = True

    encoding: NonEmptyStr | None = Field(None, description="an encoding's name, such as utf-8")
    """It overrules what a page declares."""

    def output(self, value: FieldType) -> FieldType:
        return Text()

    def apply(self, data: bytes | memoryview | str, draws: Draws) -> str:
        page = data if isinstance(data, str) else _page(self, bytes(data))
        tree = import_extra("selectolax.lexbor", "text").LexborHTMLParser(
            _SELF_CLOSED.sub("", page)
        )
        tree.strip_tags(_NOT_CONTENT)
        main = tree.css_first("main, [role=main]") or tree.body
        if main is None:
            return ""
        for block in main.css(_BLOCKS):
            block.insert_before(_BREAK)
            block.insert_after(_BREAK)
        lines = (" ".join(line.split()) for line in main.text().split(_BREAK))
        return "\n".join(filter(None, lines))


class Tokenize(Map):
    """Turns text into int32 token numbers, with the `tokenizers` library."""

    key = "tokenize"
    accepts = (Text,)
    holds_gil = True

    tokenizer: Annotated[NonEmptyStr, BeforeValidator(_file_or_name)] = Field(
        description="a .json file, or a model's name on the Hugging Face Hub"
    )
    max_length: Count | None = Field(None, description="a whole number above zero")

    def output(self, value: FieldType) -> FieldType:
        return Tokens((None,))

    def identity(self) -> dict[str, Any]:
        local = os.path.isabs(self.tokenizer)
        return super().identity() | ({"tokenizer": file_digest(self.tokenizer)} if local else {})

    @property
    def _contents(self) -> str | None:
        return file_digest(self.tokenizer) if os.path.isabs(self.tokenizer) else None

    def number_of(self, *tokens: str) -> int | None:
        """The number of the first of these tokens that the tokenizer has."""
        return _first_known(self.tokenizer, tokens, self._contents)

    def apply(self, text: str, draws: Draws) -> NDArray[np.int32]:
        try:
            text.encode()
        except UnicodeError as error:  # half of a surrogate pair, as JSON may hold
            raise BadValueError(f"it is not valid Unicode ({error})") from None
        encode = _encoder(self.tokenizer, self.max_length, self._contents)
        return np.array(encode(text).ids, np.int32)


class Embed(Map):
    """Looks each token up in a table: float32, tokens × `width`."""

    key = "embed"
    accepts = (Tokens,)

    width: Annotated[Count, number_between(1, 65_536)] = 768
    table: PathOption | None = Field(None, description="a .npy file")
    """Without one, the table is random and fixed, which costs the same to look up."""
    random_table: Annotated[bool, Field(strict=True)] = False
    """Whether a loader may deliver rows of that random table. Profiling needs no such consent."""
    vocabulary: Annotated[Count, number_between(1, 10**7)] = 50_257
    """The rows of that random table."""

    @model_validator(mode="after")
    def _table_is_clear(self) -> Self:
        if self.table and self.random_table:
            raise ValueError("table and random_table exclude each other. Remove one")
        if not self.table and self.vocabulary * self.width > MAX_RANDOM_VALUES:
            raise ValueError(f"vocabulary × width is over the limit of {MAX_RANDOM_VALUES:,}")
        return self

    def output(self, value: FieldType) -> FieldType:
        return Embeddings((value.shape[0], self.width))

    def identity(self) -> dict[str, Any]:
        table = {"table": file_digest(self.table)} if self.table else {}
        return self.options("name", "random_table") | table

    def apply(self, tokens: NDArray[np.int32], draws: Draws) -> NDArray[np.float32]:
        table = _table(self, self.table and file_digest(self.table))
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < len(table):
            raise BadValueError(f"it has tokens outside the vocabulary of {len(table):,}")
        return table.take(tokens, axis=0, mode="clip").astype(np.float32, copy=False)


def require_tables(stages: Iterable[Stage]) -> None:
    """Refuse to feed training from an `embed` whose table is random, unless that is meant."""
    for stage in stages:
        if isinstance(stage, Embed) and not (stage.table or stage.random_table):
            raise InputError(
                f"{stage.name} has no table, so training would get random numbers. Give it "
                "table: FILE.npy, or remove it and embed the tokens in your model. If you only "
                "want timings, give it random_table: true."
            )
