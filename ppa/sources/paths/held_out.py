"""Telling training data from held-out data by the names of folders and files.

A name's purpose is `train`, `val` or `test`. A part is a folder or file that has one.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

_WORDS = {
    "train": "train training trainval traindev trn imagestr",
    "val": "val vali valid validation validate dev devel development eval evaluation minival",
    "test": "test tests testing tst testdev devtest holdout heldout imagests",
}
_PURPOSES = {word: purpose for purpose, words in _WORDS.items() for word in words.split()}
_FILLER = "data|dataset|set|split|image|img|file|sample|part|shard|folder|dir|public|private"
"""Words that say nothing of what is inside, as in `Training Data` and `testset`."""

_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_COMPOUND = re.compile(r"(?<![a-z])(hold|held|train|images)[^a-z]?(out|val|tr|ts)(?![a-z])")
_HINT = re.compile("tra?i?n|val|dev|te?st|h[oe]ld|images.?t[rs]", re.I)
"""Every purpose has it, and it is far quicker to look for."""
_ALSO_A_CLASS = re.compile("development|evaluation|valid|validate", re.I)
_WORD = re.compile(r"[^\W\d_]+")
_IS_FILLER = re.compile(f"({_FILLER})s?")
_IS_PURPOSE = re.compile(f"(?:(?:{_FILLER})s?)?({'|'.join(_PURPOSES)})(?:(?:{_FILLER})s?)?")


def _parse_name(name: str) -> tuple[str | None, tuple[str, ...]]:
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
    return _parse_name(name)[0] if _HINT.search(name) else None


def purposes(names: Iterable[str]) -> set[str]:
    """Which of `train`, `val` and `test` the names speak of."""
    return {purpose for name in names if (purpose := purpose_of(name))}


def is_only_purpose(name: str) -> bool:
    """Whether a name says nothing else: true of `val2017` and `TestSet`, not of `test_tube`."""
    purpose, others = _parse_name(name)
    return purpose is not None and not others


def is_one_part(name: str) -> bool:
    """Whether a folder is plainly one part: true of `val` and `pets_train`, not of `test_run`."""
    return purpose_of(name) == "train" or is_only_purpose(name)


def parts_among(siblings: Collection[str]) -> list[str]:
    """Those names in one folder that divide a dataset for training and testing, sorted.

    Classes such as `train`, `bullet_train` and `test_tube` do not: parts have different purposes,
    and are either named alike or at least half of what is there.
    """
    alike = defaultdict[tuple[str, ...], set[str]](set)
    named = []
    for name in siblings:
        purpose, others = _parse_name(name)
        if purpose:
            alike[others].add(purpose)
            named.append(name)
    most = 2 * len(named) >= len(siblings) and len(set().union(*alike.values())) > 1
    return sorted(named) if most or any(len(found) > 1 for found in alike.values()) else []


def training_part(names: Iterable[str]) -> str | None:
    """The plainest of the names that are for training, such as `train` beside `train_extra`."""
    found = [name for name in names if purpose_of(name) == "train"]
    return min(found, key=lambda name: (not is_only_purpose(name), len(name), name), default=None)


def purposes_named(pattern: str) -> set[str]:
    """The purposes that a glob names, and so means to mix, as `{train,val}/*.jpg` does."""
    return purposes(re.split("[/,{}]", pattern))


def _held_out_beside_unnamed(siblings: Collection[str]) -> list[str]:
    """Held-out names among others: `val` beside `cat`, or `photos_test` beside `photos`."""
    held = [name for name in siblings if purpose_of(name) in ("val", "test")]
    if not held or "control" in map(str.lower, siblings):  # whose partner is the class `test`
        return []
    plain = {_parse_name(name)[1] for name in siblings if not purpose_of(name)}
    return sorted(
        name
        for name in held
        if plain
        and not _ALSO_A_CLASS.fullmatch(name)
        and (is_only_purpose(name) or _parse_name(name)[1] in plain)
    )


def _subfolders(keys: Iterable[str]) -> dict[str, set[str]]:
    """For each folder, as a prefix of keys, the folders in it that lead to some key."""
    inside = defaultdict[str, set[str]](set)
    for folder in {key.rpartition("/")[0] for key in keys} - {""}:
        while folder:
            folder, slash, name = folder.rpartition("/")
            if name in inside[folder + slash]:
                break
            inside[folder + slash].add(name)
    return dict(inside)


def _repeats_siblings(inside: Mapping[str, set[str]], prefix: str) -> list[str]:
    """Held-out folders that hold the classes which lie beside them, as in `cat` and `valid/cat`."""
    return sorted(
        name
        for name in inside[prefix]
        if purpose_of(name) in ("val", "test")
        and (inside.get(f"{prefix}{name}/", set()) & inside[prefix]) - {name}
    )


def mixed_folders(keys: Iterable[str], allowed: Collection[str] = ()) -> list[str]:
    """Folders, at any depth, by which these files would mix training and held-out data.

    One alone is a held-out folder among others. Those whose purposes are all `allowed` don't count.
    """
    inside = _subfolders(keys)
    top = ""
    while len(inside.get(top, ())) == 1:
        top += f"{min(inside[top])}/"
    for prefix in sorted(inside):
        names = parts_among(inside[prefix]) or _repeats_siblings(inside, prefix)
        if not names and prefix == top:  # further down, `test` is as often a name like any other
            names = _held_out_beside_unnamed(inside[prefix])
        if not purposes(names) <= set(allowed):
            return [prefix + name for name in names]
    return []


def mixed_files(names: Iterable[str], allowed: Collection[str] = ()) -> list[str]:
    """A file of each purpose, if samples in one folder are named alike but for their purposes."""
    alike = defaultdict[tuple[str, ...], dict[str, str]](dict)
    for name in filter(_HINT.search, names):
        purpose, others = _parse_name(name)
        if purpose:
            alike[others].setdefault(purpose, name)
    mixed = (it for it in alike.values() if len(it) > 1 and not it.keys() <= set(allowed))
    return sorted(next(mixed, {}).values())


def mixed_containers(names: Collection[str], allowed: Collection[str] = ()) -> list[str]:
    """A file of each purpose, if these tables or tar files mix training and held-out data."""
    examples = {purpose: name for name in reversed(list(names)) if (purpose := purpose_of(name))}
    if examples.keys() <= set(allowed):
        return []
    if len(examples) > 1:
        return sorted(examples.values())
    stems = {re.sub(r"(\.[a-z][a-z0-9]*)+$", "", name, flags=re.I): name for name in names}
    return [stems[stem] for stem in _held_out_beside_unnamed(stems)[:1]]
