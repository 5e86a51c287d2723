"""Terminal output. Users' text stays text: markup is off, and control characters are escaped."""

import io
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ppa.wording import translate

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
WIDTH = 100
"""The width that output is laid out for."""
_PIPE_WIDTH = 160


def escape_controls(text: object) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def make_console(*, stderr: bool = False) -> Console:
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if terminal else shutil.get_terminal_size((_PIPE_WIDTH, 25)).columns
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def capture_text(printer: Callable[..., None], *arguments: object) -> str:
    """What `printer` writes to the console that it is given, as plain text."""
    plain = Console(
        file=(text := io.StringIO()),
        width=WIDTH,
        color_system=None,
        force_jupyter=False,
        markup=False,
        highlight=False,
        emoji=False,
    )
    printer(plain, *arguments)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def print_line(out: Console, text: object = "", style: str = "") -> None:
    """Print text and leave its wrapping to the terminal, so that a path can be copied whole."""
    out.print(Text(escape_controls(translate(str(text))), style), soft_wrap=True)


def make_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Iterable[str] = ()
) -> Table:
    """A plain table. `right` names the columns to align right, which are those of numbers."""
    numeric = set(right)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        title = Text(escape_controls(header))
        table.add_column(title, justify="right" if header in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(it if isinstance(it, Text) else Text(escape_controls(it)) for it in row))
    return table
