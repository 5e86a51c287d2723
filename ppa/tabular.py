"""Results that show as a table in a notebook, and convert to Arrow and pandas."""

from __future__ import annotations

import abc
import html
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ppa.errors import import_extra
from ppa.printable import Printable
from ppa.units import format_number

if TYPE_CHECKING:
    import pyarrow as pa

Row = dict[str, Any]


class TabularResult(Printable, abc.ABC):
    """Base class of results that show as a table in Jupyter, and convert to Arrow or pandas."""

    @abc.abstractmethod
    def _rows(self) -> list[Row]: ...

    def _shown(self) -> tuple[str, Sequence[str]]:
        """A notebook's caption, and its columns. With no columns named, it shows them all."""
        return "", ()

    def to_arrow(self) -> pa.Table:
        import pyarrow as pa

        return pa.Table.from_pylist(self._rows())

    def to_pandas(self) -> Any:
        import_extra("pandas", "pandas")
        return self.to_arrow().to_pandas()

    def _repr_html_(self) -> str:
        (caption, columns), rows = self._shown(), self._rows()
        columns = columns or list(rows[0] if rows else ())
        lines = [
            _html_row("th", columns),
            *(_html_row("td", [row[it] for it in columns]) for row in rows),
        ]
        # The classes keep Jupyter from reading dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p>{html.escape(caption)}</p><table>{''.join(lines)}</table></div>"
        )


def _html_row(tag: str, values: Sequence[Any]) -> str:
    texts = (format_number(it) if isinstance(it, float) else it for it in values)
    cells = (f"<{tag}>{html.escape('' if it is None else str(it))}</{tag}>" for it in texts)
    return f"<tr>{''.join(cells)}</tr>"


class RowList(TabularResult):
    """A query's result, which reads as a list of dicts."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def _rows(self) -> list[Row]:
        return list(self._table.to_pylist())

    def to_arrow(self) -> pa.Table:
        return self._table

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows())

    def __getitem__(self, index: int) -> Row:
        return self._rows()[index]

    def __repr__(self) -> str:
        return repr(self._rows())
