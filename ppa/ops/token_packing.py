"""The op that packs tokenised documents into windows of one length, for language models."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictBool

from ppa.errors import InputError
from ppa.ops.text import Tokenize
from ppa.pipeline.definitions import Count, NonEmptyStr, Stage, number_between
from ppa.pipeline.fields import Array, Fields, Tokens, coerce
from ppa.pipeline.packing import GroupSize, Pack

TokenArray = NDArray[np.int32]
Window = list[TokenArray]
"""A window's segments: each is a document, or a piece of one."""
TokenNumber = Annotated[int, number_between(0, 2**31 - 1)]

END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "[EOS]", "[SEP]")
"""How tokenizers spell the end of a text. Some that have an early one use a later one otherwise."""
_GROUP_WINDOWS, _BYTES_PER_TOKEN, _SHORTEST_WINDOW = 128, 4, 1024
"""A group's last window is half padding on average, which is then 0.4% of all."""


class TokenPlaces(Array):
    """For each token of a window, its segment's number or its position in that segment."""

    description, dtype, ndim, convertible = "places of tokens", "int32", 1, "iu"

    @property
    def batch_dtype(self) -> str:
        return "int64"


class TokenCount(Array):
    """How many of a window's tokens are text."""

    description, dtype, convertible = "a number of tokens", "int64", "iu"


def _join_and_cut(documents: Sequence[TokenArray], length: int) -> list[Window]:
    windows, room = list[Window](), 0
    for rest in documents:
        while len(rest):
            if not room:
                windows.append([])
                room = length
            piece, rest = rest[:room], rest[room:]
            windows[-1].append(piece)
            room -= len(piece)
    return windows


def _best_fit(documents: Sequence[TokenArray], length: int) -> list[Window]:
    """From the longest down, each piece goes to the window that has the least room to spare."""
    pieces = (it[at : at + length] for it in documents for at in range(0, len(it), length))
    windows, rooms = list[Window](), list[tuple[int, int]]()
    for piece in sorted(pieces, key=len, reverse=True):
        if (place := bisect.bisect_left(rooms, (len(piece), 0))) < len(rooms):
            room, number = rooms.pop(place)
        else:
            room, number = length, len(windows)
            windows.append([])
        windows[number].append(piece)
        bisect.insort(rooms, (room - len(piece), number))
    return windows


class PackTokens(Pack):
    """Packs documents, each ended by an end-of-text token, into windows of `length` tokens.

    `<field>_length` says how many of a window's tokens are text. The rest is padding.
    """

    key = "pack_tokens"
    accepts = (Tokens,)
    holds_gil = True

    length: Annotated[Count, number_between(1, 2**24)] = 1024
    method: Literal["join", "best_fit"] = "join"
    """`join` cuts wherever a window is full. `best_fit` cuts only what is longer than a window."""
    end_of_text: TokenNumber | NonEmptyStr | None = Field(
        "auto", description="a token's number or its text, or null for none"
    )
    """`auto` is that of the tokenizer. A document that ends with it gets no second one."""
    pad: TokenNumber | None = Field(None, description="a token's number")
    """By default the end-of-text token, or 0 if there is none."""
    segments: StrictBool | None = Field(None, description="true or false")
    """Whether to add `<field>_segment_ids` and `<field>_positions`. By default, for `best_fit`."""
    group: Count | None = Field(None, description="a number of documents")
    """How many are packed together. By default, as many as fill about 128 windows."""

    @property
    def group_size(self) -> GroupSize:
        if self.group:
            return self.group, "documents"
        return _GROUP_WINDOWS * _BYTES_PER_TOKEN * max(self.length, _SHORTEST_WINDOW), "bytes"

    @property
    def _has_segments(self) -> bool:
        return self.method == "best_fit" if self.segments is None else self.segments

    def window_types(self, field: str) -> Fields:
        places = (f"{field}_segment_ids", f"{field}_positions") if self._has_segments else ()
        types = {field: Tokens((self.length,)), f"{field}_length": TokenCount()}
        return types | dict.fromkeys(places, TokenPlaces((self.length,)))

    def convert(self, value: Any) -> Any:
        is_empty = isinstance(value, list) and not value  # of which NumPy would make floats
        return coerce(np.empty(0, np.int32) if is_empty else value, self.accepts)

    def _end_token(self, earlier: Sequence[Stage]) -> int | None:
        if not isinstance(given := self.end_of_text, str):
            return given
        remedy = "Give it end_of_text with that token's number, or null to add none."
        tokenizers = [it for it in earlier if isinstance(it, Tokenize)]
        if not tokenizers:
            raise InputError(f"{self.name} has no tokenizer to ask what ends a text. {remedy}")
        spellings = END_TOKENS if given == "auto" else [given]
        if (number := tokenizers[-1].number_of(*spellings)) is not None:
            return number
        wanted = "usual end-of-text token" if given == "auto" else f'token "{given}"'
        raise InputError(f"{self.name}: {tokenizers[-1].tokenizer} has no {wanted}. {remedy}")

    def pack(
        self, values: Sequence[TokenArray], field: str, earlier: Sequence[Stage]
    ) -> Iterator[dict[str, Any]]:
        end = self._end_token(earlier)
        documents = [
            it if end is None or it[-1] == end else np.append(it, np.int32(end))
            for it in values
            if len(it)
        ]
        arrange = _best_fit if self.method == "best_fit" else _join_and_cut
        pad = end or 0 if self.pad is None else self.pad
        for segments in arrange(documents, self.length):
            sizes = np.array(list(map(len, segments)))
            window = {field: self._padded(np.concatenate(segments), pad)}
            if self._has_segments:
                numbers = np.repeat(np.arange(1, len(sizes) + 1), sizes)
                positions = np.arange(len(numbers)) - np.repeat(sizes.cumsum() - sizes, sizes)
                window[f"{field}_segment_ids"] = self._padded(numbers, 0)
                window[f"{field}_positions"] = self._padded(positions, 0)
            yield window | {f"{field}_length": sizes.sum()}

    def _padded(self, numbers: NDArray[Any], pad: int) -> TokenArray:
        padded = np.full(self.length, pad, np.int32)
        padded[: len(numbers)] = numbers
        return padded
