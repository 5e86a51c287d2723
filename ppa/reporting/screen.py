"""Fitting output on one screen: its parts get room by their rank, and shrink before they go."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table

from ppa.reporting.console import WIDTH, escape_controls, print_line
from ppa.wording import translate

SCREEN_LINES = 25
_MOST_LINES = 3
"""For one sentence, such as a list of bad files."""

Form = Sequence[str | Table]


@dataclass(frozen=True, eq=False)
class Part:
    """Some lines of output, in each form that they can take, from the longest to the shortest."""

    forms: Sequence[Form]
    rank: int
    """Those of a lower rank get room first. Rank 0 is shown even if there is none."""
    style: str = ""
    grows_at: int | None = None
    """The rank at which it may have more than its shortest form, if that is not its own."""


def width_of(text: str) -> int:
    return cell_len(escape_controls(text).expandtabs())


def clipped(text: str, width: int = WIDTH) -> str:
    """The text on one line of at most this width, cut between words if that loses little."""
    text = escape_controls(text.replace("\n", " ")).expandtabs()
    if cell_len(text) <= width:
        return text
    cut = set_cell_size(text, width - 1)
    words = cut.rpartition(" ")[0]
    return f"{words if len(words) > 0.8 * len(cut) else cut}…"


def shortened(message: str, ending: str = "") -> list[str]:
    """A message in three lines at most, then two, then one. It is cut, to keep the `ending`."""
    message, ending = translate(message), translate(ending)
    forms = []
    for width in range(_MOST_LINES * WIDTH, 0, -WIDTH):
        room = max(width - width_of(f" {ending}".rstrip()), int(0.6 * WIDTH))
        forms.append(clipped(f"{clipped(message, room)} {ending}".rstrip(), width))
    return list(dict.fromkeys(forms))


def _height(form: Form) -> int:
    lines = 0
    for it in form:
        if isinstance(it, Table):
            lines += len(Console(file=io.StringIO(), width=WIDTH).render_lines(it))
        else:
            each = (width_of(line) / WIDTH for line in translate(it).split("\n"))
            lines += sum(max(math.ceil(share), 1) for share in each)
    return lines


def fit_to_screen(parts: Sequence[Part], most_lines: int) -> list[Part]:
    """The same parts, each left with the one form that it is to be printed in, or with none."""
    heights = {part: list(map(_height, part.forms)) for part in parts}
    chosen = {part: len(part.forms) - 1 for part in parts if part.rank == 0}
    for part in sorted(parts, key=lambda it: it.grows_at or it.rank):
        room = most_lines - sum(heights[it][n] for it, n in chosen.items() if it is not part)
        fitting = [n for n, height in enumerate(heights[part]) if height <= room]
        chosen |= {part: fitting[0]} if fitting else {}
    return [replace(it, forms=[it.forms[chosen[it]]] if it in chosen else []) for it in parts]


def print_parts(out: Console, parts: Sequence[Part]) -> None:
    for part in parts:
        for it in part.forms[0] if part.forms else ():
            if isinstance(it, Table):
                out.print(it)
            else:
                print_line(out, it, part.style)
