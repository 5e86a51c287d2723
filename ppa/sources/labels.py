"""Turning a column of class names or class numbers into integer labels."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from ppa.errors import InputError, unknown_name_text
from ppa.sources.catalog import Positions

_NUMBER = re.compile(r"[-+]?(\d{1,18}([.,]\d*)?|[.,]\d+)(e[-+]?\d{1,2})?", re.I | re.A)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]000")
_MISSING = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "?", "-"})
_MAX_NAMED = 100_000


def is_blank(value: object) -> bool:
    """Whether a cell holds nothing: null, NaN or only spaces."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def _refuse_lookalikes(names: Sequence[str], where: str) -> None:
    seen: dict[str, str] = {}
    for name in names:
        other = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name:
            raise _two_spellings_error(where, other, name)


def _two_spellings_error(where: str, one: str, other: str) -> InputError:
    return InputError(
        f"{where} has both {one!a} and {other!a}. Spell them alike, or if they do differ, list the "
        "classes under classes."
    )


def _whole_numbers(names: Sequence[str], where: str) -> dict[str, int] | None:
    """The integer that each name spells, or None if they are to be taken as names."""
    others = [name for name in names if not _NUMBER.fullmatch(name)]
    if others and len(names) > len(others) + 1 and all(it.lower() in _MISSING for it in others):
        raise InputError(
            f"{where} has {others[0]!a} among numbers. Fill or remove those rows, or if it is a "
            "class, list the classes under classes."
        )
    if others:
        return None
    numbers = {name: Decimal(name.replace(",", ".")) for name in names}
    if any(number != int(number) for number in numbers.values()):
        raise InputError(f"{where} holds fractions, which are no classes. List it under extras.")
    if any(abs(number) >= 2**63 for number in numbers.values()):
        return None
    if any(map(str.isdigit, names)) and (name := next(filter(_THOUSANDS.fullmatch, names), None)):
        raise InputError(f"{where} has {name}, which may be in thousands. Write only its digits.")
    name_of: dict[Decimal, str] = {}
    for name in filter(str.isdigit, names):
        if (other := name_of.setdefault(numbers[name], name)) != name:
            raise _two_spellings_error(where, other, name)
    return {name: int(number) for name, number in numbers.items()}


def _class_name(value: object) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def encode_labels(
    values: Sequence[Any], where: str, classes: Sequence[str] | None
) -> tuple[Positions, Sequence[str]]:
    """Each value's label, and the names of the classes.

    Whole numbers stay as they are. Names are numbered as in `classes`, or in sorted order.
    """
    name_of = {value: _class_name(value) for value in set(values)}
    names = sorted(set(name_of.values()))
    is_listed = classes and not (
        set(classes).isdisjoint(names) and all(map(_NUMBER.fullmatch, names))
    )
    if not is_listed and (number_of := _whole_numbers(names, where)) is not None:
        count = max(number_of.values(), default=-1) + 1
        if classes and count > len(classes):
            raise InputError(
                f"{where} has the label {count - 1}, and classes lists only those from 0 to "
                f"{len(classes) - 1}. Complete the list."
            )
        names = [str(number) for number in range(count if count <= _MAX_NAMED else 0)]
    else:
        if not classes:
            _refuse_lookalikes(names, where)
        elif unknown := set(names) - set(classes):
            raise InputError(f"{where}: {unknown_name_text('class', min(unknown), classes)}")
        number_of = {name: number for number, name in enumerate(classes or names)}
    return np.fromiter((number_of[name_of[value]] for value in values), np.int64), classes or names
