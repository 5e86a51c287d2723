"""The text ops."""

import codecs
import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.errors import BadValueError, InputError, extra
from ppa.ops.table import Draws, implements
from ppa.spec import text as spec
from ppa.spec.places import file_digest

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


@implements(spec.DecodeText)
def decode_text(stage: spec.DecodeText, data: bytes | memoryview | str, _: Draws) -> str:
    if isinstance(data, str):
        return data
    return _decoded(stage.name, data, stage.encoding).replace("\r\n", "\n")


def _page(stage: spec.HtmlText, data: bytes) -> str:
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


@implements(spec.HtmlText)
def html_text(stage: spec.HtmlText, data: bytes | memoryview | str, _: Draws) -> str:
    page = data if isinstance(data, str) else _page(stage, bytes(data))
    tree = extra("selectolax.lexbor", "text").LexborHTMLParser(_SELF_CLOSED.sub("", page))
    tree.strip_tags(_NOT_CONTENT)
    main = tree.css_first("main, [role=main]") or tree.body
    if main is None:
        return ""
    for block in main.css(_BLOCKS):
        block.insert_before(_BREAK)
        block.insert_after(_BREAK)
    lines = (" ".join(line.split()) for line in main.text().split(_BREAK))
    return "\n".join(filter(None, lines))


@functools.lru_cache(maxsize=8)
def _encoder(name: str, max_length: int | None, _contents: str | None) -> Callable[[str], Any]:
    library = extra("tokenizers", "text")
    kind = library.Tokenizer
    try:
        tokenizer = kind.from_file(name) if os.path.isabs(name) else kind.from_pretrained(name)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"the tokenizer {name} can't be loaded ({str(error).splitlines()[0]}). "
            "Name a tokenizer.json file, or a model that this machine can download."
        ) from None
    if hasattr(tokenizer, "compile"):  # from version 1.0
        cut = library.Truncation(max_length=max_length) if max_length else None
        return functools.partial(tokenizer.compile().encode, padding=None, truncation=cut)
    tokenizer.no_padding()
    if max_length:
        tokenizer.enable_truncation(max_length)
    else:
        tokenizer.no_truncation()
    return functools.partial(tokenizer.encode)


@implements(spec.Tokenize)
def tokenize(stage: spec.Tokenize, text: str, _: Draws) -> NDArray[np.int32]:
    contents = file_digest(stage.tokenizer) if os.path.isabs(stage.tokenizer) else None
    try:
        text.encode()
    except UnicodeError as error:  # half of a surrogate pair, as JSON may hold
        raise BadValueError(f"it is not valid Unicode ({error})") from None
    return np.array(_encoder(stage.tokenizer, stage.max_length, contents)(text).ids, np.int32)


@functools.lru_cache(maxsize=4)
def _table(stage: spec.Embed, _contents: str | None) -> NDArray[Any]:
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


@implements(spec.Embed)
def embed(stage: spec.Embed, tokens: NDArray[np.int32], _: Draws) -> NDArray[np.float32]:
    table = _table(stage, stage.table and file_digest(stage.table))
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < len(table):
        raise BadValueError(f"it has tokens outside the vocabulary of {len(table):,}")
    return table.take(tokens, axis=0, mode="clip").astype(np.float32, copy=False)
