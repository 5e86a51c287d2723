"""Telling training data from held-out data by the names of folders and files."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

_WORDS = {
    "train": "train training trainval traindev trn",
    "val": "val valid validation validate dev devel development eval evaluation minival",
    "test": "test testing tst testdev devtest holdout heldout",
}
_PURPOSES = {word: purpose for purpose, words in _WORDS.items() for word in words.split()}
_FILLER = "data|dataset|set|split|image|img|file|sample|part|shard|folder|dir|public|private"
"""Words that say nothing of what is inside, as in `Training Data` and `testset`."""

_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_COMPOUND = re.compile(r"(?<![a-z])(hold|held|train)[^a-z]?(out|val)(?![a-z])")
_WORD = re.compile(r"[^\W\d_]+")
_IS_FILLER = re.compile(f"({_FILLER})s?")
_IS_PURPOSE = re.compile(f"(?:(?:{_FILLER})s?)?({'|'.join(_PURPOSES)})(?:(?:{_FILLER})s?)?")


def _parsed(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The purpose that a name speaks of last, and its words that say something else."""
    purpose, others = None, []
    for word in _WORD.findall(_COMPOUND.sub(r"\1\2", _CAMEL_CASE.sub(" ", name).lower())):
        if found := _IS_PURPOSE.fullmatch(word):
            purpose = _PURPOSES[found[1]]
        elif not _IS_FILLER.fullmatch(word):
            others.append(word)
    return purpose, tuple(others)


def purpose_of(name: str) -> str | None:
    """`train`, `val`, `test` or None, for a name or relative path such as `seg_dev/a.csv`."""
    return _parsed(name)[0]


def purposes(names: Iterable[str]) -> set[str]:
    """Which of `train`, `val` and `test` the names speak of."""
    return {purpose for name in names if (purpose := purpose_of(name))}


def is_only_purpose(name: str) -> bool:
    """Whether a name says nothing else: true of `val2017` and `TestSet`, not of `test_tube`."""
    purpose, others = _parsed(name)
    return purpose is not None and not others


def parts_among(siblings: Collection[str]) -> list[str]:
    """Those names in one folder that divide a dataset for training and testing, sorted.

    Classes such as `train`, `bullet_train` and `test_tube` do not: parts have different purposes,
    and are either named alike or at least half of what is there.
    """
    alike = defaultdict[tuple[str, ...], set[str]](set)
    named = []
    for name in siblings:
        purpose, others = _parsed(name)
        if purpose:
            alike[others].add(purpose)
            named.append(name)
    most = 2 * len(named) >= len(siblings) and len(set().union(*alike.values())) > 1
    return sorted(named) if most or any(len(found) > 1 for found in alike.values()) else []


def are_purposes(folders: Collection[str]) -> bool:
    """Whether they divide a dataset into parts for training and testing, not into classes."""
    return bool(parts_among(folders))


def training_part(names: Iterable[str]) -> str | None:
    """The plainest of the names that are for training, such as `train` beside `train_extra`."""
    found = [name for name in names if purpose_of(name) == "train"]
    return min(found, key=lambda name: (not is_only_purpose(name), len(name), name), default=None)
