"""The kind of stage that packs many documents into windows.

A pipeline that packs reads its source in groups of consecutive documents. Up to the packing stage
a sample is such a group, and the stages run on each of its documents. Packing then expands the
group into windows, which therefore depend on no other group, split or worker.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from ppa.pipeline.definitions import Stage, StageKind
from ppa.pipeline.fields import Fields

DOCUMENTS = "documents"
"""The one field of a group: a list of `Document`."""
Document = tuple[str, int, dict[str, Any]]
"""A document's key, the id that seeds its draws, and its fields."""
GroupSize = tuple[int, Literal["bytes", "documents"]]


class Pack(Stage):
    """An op that makes windows of one field of many documents. Their other fields end here."""

    @property
    def stage_kind(self) -> StageKind:
        return "pack"

    @property
    @abstractmethod
    def group_size(self) -> GroupSize:
        """How much of the source is packed together."""

    @abstractmethod
    def window_types(self, field: str) -> Fields:
        """The fields of a window."""

    @abstractmethod
    def convert(self, value: Any) -> Any:
        """A document's value as `pack` takes it. Raises `BadValueError` if it is unfit."""

    @abstractmethod
    def pack(
        self, values: Sequence[Any], field: str, earlier: Sequence[Stage]
    ) -> Iterable[dict[str, Any]]:
        """The windows that hold these values, which the `earlier` stages have made."""
