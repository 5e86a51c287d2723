"""The source of a pipeline that was made from a stream, which can be read only from its start."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from ppa.pipeline.definitions import Source
from ppa.pipeline.fields import ANY, OTHER_FIELDS, FieldType
from ppa.pipeline.python import FunctionDefinition


@dataclass(frozen=True)
class StreamPass:
    """Which pass over a stream to make. The default gives all of it, and is the one stored."""

    seed: int = 0
    worker: int = 0
    workers: int = 1


@dataclass(frozen=True)
class StreamFacts:
    """What is known of a stream before it is read whole. None of it enters a fingerprint."""

    count: int | None = None
    """The most samples to take, as the user stated it."""
    length: int | None = None
    """How many samples it says that it has."""
    file_bytes: int | None = None
    """The size of the files that it reads."""
    workers: int = 0
    """Those of its DataLoader."""
    head: str = ""
    """A digest of its first samples. Empty if they differ between passes."""
    seeded: Any = None
    """What holds the generators that another pass may find in another state."""


class StreamSource(FunctionDefinition, Source, in_specs=False):
    """A source whose function takes a `StreamPass`, and yields each sample as a dict of fields."""

    model_config = FunctionDefinition.model_config

    key = "stream"

    path: str = ""
    facts: Any = Field(StreamFacts(), exclude=True, repr=False)

    def types(self) -> dict[str, FieldType]:
        return {self.field: ANY, OTHER_FIELDS: ANY}

    def identity(self) -> dict[str, Any]:
        return {**self.options("call"), "code": self.code}
