"""Cleans up the odd spaces and invisible marks that a spec picks up from web pages.

YAML takes them for letters, so `name: birds` with a no-break space is one word and not a key.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable

_SPACES = "\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000"
_INVISIBLE = "\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff"
_UNUSUAL = re.compile(f"[{_SPACES}{_INVISIBLE}]")
_SPACE = re.compile(f"[{_SPACES}]")
_VISIBLE = re.compile(f"[^{_INVISIBLE}]")
_LINE = re.compile(r"^([ \t]*(?=[^\s#]))?(.*)", re.MULTILINE)
"""Its indentation, unless it is empty or a comment, and the rest."""


def normalize_whitespace(text: str, value_spans: Callable[[str], Iterable[range]]) -> str:
    """Makes all spaces plain, except within values, since a file's name may hold any character.

    `value_spans` says where the values are in a text that has only plain spaces.
    """
    if "\t" not in text and not _UNUSUAL.search(text):
        return text
    places = [found.start() for found in _VISIBLE.finditer(text)]
    plain = _SPACE.sub(" ", "".join(text[place] for place in places))
    # A tab that indents has no agreed width, so it stays, and is refused.
    plain = _LINE.sub(lambda line: (line[1] or "") + line[2].replace("\t", " "), plain)
    parts, done = list[str](), 0
    for span in sorted(filter(None, value_spans(plain)), key=lambda span: span.start):
        parts += plain[done : span.start], text[places[span[0]] : places[span[-1]] + 1]
        done = span.stop
    return "".join([*parts, plain[done:]])


def unusual_character_note(line: str) -> str:
    """A sentence for an error message, if the line holds a character that can't be seen."""
    if not (found := _UNUSUAL.search(line)):
        return ""
    name = unicodedata.name(found[0], "hidden character").lower()
    return f" That line holds a {name} (U+{ord(found[0]):04X}): retype it."
