"""Finding the folder or glob that has a dataset's training files, and no held-out ones."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from ppa.errors import InputError
from ppa.sources.paths.held_out import parts_among, purpose_of, training_part
from ppa.sources.paths.search import FileSearch, root_of

_WITH_HELD_OUT = re.compile(r"train[^a-z]?(val|dev)", re.I)
_DEEPEST_PARTS = 3


def _no_training_part(path: str, parts: Sequence[str]) -> InputError:
    return InputError(
        f"{path} holds {' and '.join(parts[:4])}, which would be mixed. "
        "Name the folder, file or glob to train on."
    )


def training_folder(path: str, names: Sequence[str]) -> str | None:
    """Where folders divide the files `names` below `path` into parts, the part to train on.

    It is a glob if each class has parts of its own, as in `cat/train` and `cat/test`.
    """
    for depth in range(_DEEPEST_PARTS):
        below = defaultdict[str, set[str]](set)
        for *above, folder, _ in (
            name.split("/", depth + 1) for name in names if name.count("/") > depth
        ):
            below["/".join(above)].add(folder)
        parts = [parts_among(folders) for folders in below.values()]
        if not (parts and all(parts)):
            continue
        chosen = set(map(training_part, parts))
        if len(chosen) > 1 or not (part := chosen.pop()):
            raise _no_training_part(path, parts[0])
        if len(below) == 1:
            return os.path.join(path, *below, part)
        return os.path.join(path, *["*"] * depth, glob.escape(part), "**")
    return None


def training_files(names: Sequence[str]) -> list[str]:
    """Those of the files that are for training: all of them, unless some are named as held out."""
    purposes = {name: purpose_of(name) for name in names}
    if set(purposes.values()) <= {"train", None} or len(set(purposes.values())) == 1:
        return list(names)
    training = [name for name in names if purposes[name] == "train"]
    apart = [name for name in training if not _WITH_HELD_OUT.search(name)]
    return apart or training or [name for name in names if purposes[name] is None]


def _common_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (parts of names are meant)


def _wildcard_for(names: Sequence[str]) -> str:
    """A pattern with the start and the end that the names share, short of any numbers."""
    if len(set(names)) == 1:
        return glob.escape(names[0])
    start = re.sub(r"\d+$", "", _common_start(names))
    end = _common_start([name[len(start) :][::-1] for name in names])[::-1]
    return glob.escape(start) + "*" + glob.escape(re.sub(r"^[^.]*\d", "", end))


def path_for(path: str, chosen: Sequence[str], among: Sequence[str]) -> str:
    """A path that finds, of the files `among` in the folder `path`, exactly the `chosen` ones."""
    if len(chosen) == len(among):
        return path
    if len(chosen) == 1:
        return os.path.join(path, chosen[0])
    levels = zip(*(name.split("/") for name in chosen), strict=False)
    ending = os.path.splitext(chosen[0])[1] if chosen else ""
    for pattern in ("/".join(map(_wildcard_for, levels)), f"**/*[Tt]rain*{ending}"):
        spelt = os.path.join(path, pattern)
        above = str(root_of(spelt))[len(path) :].strip("/")
        if chosen and {os.path.join(above, name) for name in FileSearch(spelt)} == set(chosen):
            return spelt
    raise _no_training_part(path, [*chosen[:1], *(it for it in among if it not in chosen)])
