"""Normalizing JSON cells, so that equal values hash alike and their store is not called stale."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any


class JsonCanonicalizer:
    """Normalises a JSON column's key order and numbers, so that equal values hash alike.

    Keys come in the order of their first use, and integers among floats are floats. That is how
    Arrow gives them, and so what stores of format 1 have recorded.
    """

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._has_floats = False
        self._ranks: dict[str, int] = {}
        self._inner = defaultdict[str | None, JsonCanonicalizer](JsonCanonicalizer)
        """By key, or None for the items of lists."""
        for value in values:
            self._learn(value)

    def _learn(self, value: Any) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                self._ranks.setdefault(key, len(self._ranks))
                self._inner[key]._learn(item)
        elif isinstance(value, list):
            for item in value:
                self._inner[None]._learn(item)
        elif isinstance(value, float):
            self._has_floats = True

    def apply(self, value: Any) -> Any:
        """Rewrite one of the values that it was made from."""
        if isinstance(value, dict):
            keys = sorted(value, key=self._ranks.__getitem__)
            return {key: self._inner[key].apply(value[key]) for key in keys}
        if isinstance(value, list):
            return [self._inner[None].apply(item) for item in value]
        is_exact = type(value) is int and abs(value) <= 2**53
        return float(value) if self._has_floats and is_exact else value
