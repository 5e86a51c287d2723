"""Detecting which type of source a folder or file is, with its options and its kind of media."""

import ast
import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ppa.errors import InputError
from ppa.sources import tfds, webdataset
from ppa.sources.compressed_tars import first_members
from ppa.sources.labels import is_blank
from ppa.sources.paths.held_out import is_only_purpose, purpose_of, purposes, training_part
from ppa.sources.paths.search import FileSearch, find_containers, pattern_of, root_of
from ppa.sources.starter.table_preview import find_files_root, preview_table
from ppa.sources.starter.training_files import path_for, training_files, training_folder
from ppa.sources.table import as_path
from ppa.sources.tables.csv_layout import FILE_ENDINGS, MEDIA_ENDINGS, cell_kind
from ppa.sources.tables.discovery import JSON_ENDINGS, SURE_ENDINGS, is_metadata
from ppa.storage.locations import storage_path

_SIGNATURES = {
    "image": (b"\xff\xd8", b"\x89PNG", b"GIF8", b"BM", b"II*", b"MM\0*", b"WEBP"),
    "audio": (b"fLaC", b"ID3", b"OggS", b"WAVE", b"FORM", b"\xff\xfb", b"\xff\xf3"),
    "signal": (b"\x89HDF",),
    "html": (b"<",),
    "array": (b"\x93NUMPY",),
}
_LABELS = ("label", "labels", "class", "cls", "category", "target", "fine_label")
_PARTS = ("split", "set", "subset", "partition", "usage")
_FILE_ENDING = re.compile(rf"({'|'.join(map(re.escape, FILE_ENDINGS))})\b".encode(), re.I)
_MAX_MANIFESTS, _MANIFEST_BYTES = 16, 4096
_MOST_ARRAYS = 4
"""How many files of arrays may belong to one image, recording or table."""


class DetectedSource(NamedTuple):
    """The spec options of a source that was detected, and the medium of its samples."""

    source: dict[str, Any]
    medium: str | None
    """A key of `MEDIA_ENDINGS`, or None if no stage of ours decodes it."""
    notes: tuple[str, ...] = ()
    """What was guessed, for the user to confirm."""
    lists_files: bool = False
    """Whether it is a table whose cells name the samples' files."""
    stages: str = ""
    """Their YAML, unless the medium decides them."""
    tasks: tuple[str, ...] = ()
    """The values of `--task` that the data seems to fit, with the default first."""


def _medium_of_name(name: str) -> str | None:
    return next((kind for kind, ends in MEDIA_ENDINGS.items() if name.lower().endswith(ends)), None)


def _medium_of_value(value: object) -> str | None:
    if isinstance(value, str):
        if cell_kind(value) == "file":
            return _medium_of_name(value.strip())
        return "html" if value.lstrip()[:1] == "<" else "text"
    if not isinstance(value, bytes):
        return None
    start = value[8:12] if value[:4] == b"RIFF" else value[:8]
    return next((kind for kind, marks in _SIGNATURES.items() if start.startswith(marks)), None)


def _are_classes(values: Sequence[Any]) -> bool:
    """Whether a column may hold labels. Scores and lists of classes are none."""
    return not any(
        re.fullmatch(r"[-+]?\d*[.,]\d*[1-9]\d*", str(value).strip())
        or (hasattr(value, "__len__") and not isinstance(value, str | bytes))
        for value in values
    )


def _choose_columns(columns: dict[str, list[Any]]) -> DetectedSource:
    """Pick the main and label columns. Media come before text, and longer text before shorter."""
    label = next((name for name in columns if name.casefold() in _LABELS), None)
    others = [name for name in columns if name != label] or list(columns)
    first = {name: next((it for it in columns[name] if not is_blank(it)), None) for name in others}
    media = {name: _medium_of_value(first[name]) for name in others}

    def preference(name: str) -> tuple[bool, bool, bool, int]:
        is_file = isinstance(value := first[name], str) and cell_kind(value) == "file"
        is_known = media[name] is not None
        return is_known or is_file, is_known and media[name] != "text", is_file, len(str(value))

    main = max(others, key=preference)
    source: dict[str, Any] = {"column": main}
    if label:
        source |= {"labels": label} if _are_classes(columns[label]) else {"extras": [label]}
    return DetectedSource(source, media[main])


def _detect_table(path: str) -> DetectedSource:
    """A table source, with the options that its first rows call for."""
    table = preview_table(path, whole=_PARTS)
    found = _choose_columns(table.columns)
    source, notes = {"type": "table", "path": path, **found.source}, []
    if table.header:
        source["header"] = table.header
        notes.append(f"{table.path} seems to have no header row, so the spec names its columns.")
    cells = [it for it in table.columns[source["column"]] if isinstance(it, str) and it.strip()]
    lists_files = bool(cells) and all(cell_kind(cell) == "file" for cell in cells)
    if lists_files and (root := find_files_root(table.path, cells)):
        source["root"] = root
    for name, values in table.columns.items():
        if name.casefold() in _PARTS and len(parts := purposes(map(str, set(values)))) > 1:
            notes.append(
                f'The column "{name}" has rows for {" and ".join(sorted(parts))}, and the spec '
                "reads them all. Save the rows to train on as a table of their own."
            )
    return DetectedSource(source, found.medium, tuple(notes), lists_files)


def _training_path(path: str, names: Sequence[str]) -> str:
    """The path of those of these files that are not held out. A glob is taken as it is."""
    if pattern_of(path):
        return path
    return training_folder(path, names) or path_for(path, training_files(names), names)


def first_lines(path: str) -> list[bytes]:
    """A file's first filled lines, less any zeros, so that a UTF-16 list is not missed."""
    with contextlib.suppress(OSError), storage_path(path).open("rb") as file:
        start = file.read(_MANIFEST_BYTES)
        lines = start.replace(b"\0", b"").splitlines()
        whole = lines if len(start) < _MANIFEST_BYTES else lines[:-1]
        return [line.strip() for line in whole if line.strip()]
    return []


def _may_list_files(path: str) -> bool:
    """Whether most of a text file's first lines have a file's name in them."""
    lines = first_lines(path)
    return 2 * sum(bool(_FILE_ENDING.search(line)) for line in lines) >= max(len(lines), 1)


def _has_columns(path: str) -> bool:
    """Whether a text file's first lines all have the same number of tabs between words."""
    tabs = [line.count(b"\t") for line in first_lines(path)]
    return len(tabs) > 1 and 0 < min(tabs) == max(tabs)


def _manifest_candidates(path: str, names: list[str], tables: list[str]) -> Iterator[str]:
    """The paths of tables and text files that may list the samples, the likeliest first."""
    root = str(root_of(path))
    is_alone = len(names) == 1 and _medium_of_name(names[0]) not in ("video", "array")
    texts = [name for name in names if name.lower().endswith(".txt") or is_alone]
    if len(texts) > _MAX_MANIFESTS:
        texts = [name for name in texts if purpose_of(os.path.basename(name))][:_MAX_MANIFESTS]
    for found in (tables, [name for name in texts if _may_list_files(f"{root}/{name}")]):
        if pattern_of(path):
            yield from [path] if found == names else []
            continue
        chosen = training_files(found)
        if "train" in purposes(names):
            chosen = [name for name in chosen if purpose_of(name) in ("train", None)]
        if len(chosen) > 1 and len(purposes(found)) > 1:
            with contextlib.suppress(InputError):
                yield path_for(path, chosen, found)
        if plainest := chosen[0] if len(chosen) == 1 else training_part(chosen):
            yield os.path.join(path, plainest)


def _lists_held_out_files(found: DetectedSource, folder: str, samples: list[str]) -> bool:
    """Whether a manifest that is not named for training has files outside the training folder."""
    manifest, column = found.source["path"], found.source["column"]
    if purpose_of(manifest[len(folder) :]) == "train":
        return False
    if not (training := training_folder(folder, samples)):
        return False
    above, table = root_of(training), preview_table(manifest, whole=[column.casefold()])
    allowed = {os.path.normpath(f"{above}/{name}") for name in FileSearch(training)}
    root = found.source.get("root", os.path.dirname(table.path))
    listed = (as_path(cell).removeprefix(root) for cell in table.columns[column])
    return not allowed.issuperset(os.path.normpath(f"{root}/{name}") for name in listed)


def _detect_manifest(
    path: str, names: list[str], tables: list[str], medium: str | None
) -> tuple[DetectedSource | None, tuple[str, ...]]:
    """A table that lists the files beside it, and why any others could not be read."""
    samples, faults = [name for name in names if _medium_of_name(name) == medium], []
    for manifest in _manifest_candidates(path, names, tables):
        try:
            found = _detect_table(manifest)
        except InputError as error:
            if names == [os.path.basename(path)]:
                raise
            faults.append(str(error))
            continue
        fits = found.lists_files and medium in (None, "text", found.medium)
        if fits and not _lists_held_out_files(found, path, samples):
            return found, ()
    return None, tuple(faults)


def _detect_files(path: str, names: list[str], medium: str) -> DetectedSource:
    """A source of the files `names`, without those that are held out."""
    if not pattern_of(path):
        if folder := training_folder(path, names):
            return detect_source(folder)
        if not any("/" in name for name in names) and all(map(purpose_of, names)):
            path = path_for(path, training_files(names), names)
    has_classes = medium not in ("html", "signal") and any("/" in name for name in names)
    labels = "folders" if has_classes else "none"
    return DetectedSource({"type": "files", "path": path, "labels": labels}, medium)


def _refuse_unread_lists(path: str, names: list[str], faults: Sequence[str]) -> None:
    """Where `train.txt` and `test.txt` divide one folder's files, those must not all be taken."""
    lists = [name for name in names if name.lower().endswith((".txt", *SURE_ENDINGS))]
    parts = [name for name in lists if is_only_purpose(os.path.basename(name).partition(".")[0])]
    if len(purposes(parts)) > 1 and (training := training_part(parts)):
        cause = " ".join(faults) or "It must have each file's whole name, with its ending."
        raise InputError(
            f"{path}: {training} seems to say which files are for training, but can't be used. "
            f"{cause} To take held-out files too, name the folder or glob that has them all."
        )


def _detect_webdataset(path: str, names: list[str]) -> DetectedSource:
    path = _training_path(path, names)
    tar = f"{root_of(path)}/{find_containers(path, webdataset.ENDINGS)[0]}"
    members = first_members(tar) or ["."]
    order = ["video", "image", "audio", "html", "signal", "array", "text", None]
    main = min(members, key=lambda ending: order.index(_medium_of_name(ending)))
    source = {"type": "webdataset", "path": path, "endings": [main]}
    labels = {"labels": "cls"} if ".cls" in members else {}
    return DetectedSource(source | labels, _medium_of_name(main))


def _detect_tfds(path: str) -> DetectedSource:
    folder, kinds = tfds.find_dataset_folder(path), tfds.import_tfds().features
    info = tfds.read_dataset_info(folder)

    def first(kind: type) -> str | None:
        return next((name for name, it in info.features.items() if isinstance(it, kind)), None)

    media = {"image": first(kinds.Image), "text": first(kinds.Text)}
    medium = next((medium for medium, name in media.items() if name), None)
    source = {"type": "tfds", "path": folder}
    source["column"] = media.get(medium or "") or next(iter(info.features.keys()))
    if "train" not in list(info.splits):
        source["split"] = next(iter(info.splits))
    label = first(kinds.ClassLabel)
    return DetectedSource(source | ({"labels": label} if label else {}), medium)


def _detect_python(path: str) -> DetectedSource:
    """Pick the function in a Python file that returns the samples, without running the file."""
    try:
        body = ast.parse(Path(path).read_bytes()).body
    except SyntaxError as error:
        raise InputError(f"{path} is not valid Python ({error}). Correct it.") from None
    functions = [node for node in body if isinstance(node, ast.FunctionDef)]
    names = [f.name for f in functions if len(f.args.args) == len(f.args.defaults)]
    likely = [name for name in names if "data" in name.lower()] or names
    if not likely:
        raise InputError(f"{path} needs a function that returns the samples and takes no argument.")
    return DetectedSource({"type": "python", "call": f"{path}:{likely[0]}"}, None)


def _main_medium(media: Counter[str], tables: int) -> str | None:
    """The commonest, but for what lies beside each sample: its features, caption or thumbnail."""
    are_extras = (
        _MOST_ARRAYS * (media["image"] + media["audio"] + media["video"] + tables) >= media["array"]
    )
    kinds = [kind for kind in media if kind != "array" or not are_extras]
    return max(kinds, key=lambda kind: (media[kind], kind in ("video", "array")), default=None)


def detect_source(path: str) -> DetectedSource:
    """Work out the source for a path, leaving out its held-out data."""
    if path.endswith(".py") and os.path.isfile(path):
        return _detect_python(path)
    names = list(FileSearch(path))
    if {"features.json", tfds.INFO_FILE} <= set(map(os.path.basename, names)):
        return _detect_tfds(path)
    media = Counter(filter(None, map(_medium_of_name, names)))
    tars = [name for name in names if name.lower().endswith(webdataset.ENDINGS)]
    unpacked = media.total() - media["text"] - media["array"]
    if tars and unpacked <= len(tars):
        return _detect_webdataset(path, tars)
    tables = [name for name in names if name.lower().endswith(SURE_ENDINGS)]
    medium = _main_medium(media, len(tables))
    if tables and (medium in (None, "text") or media[medium] <= len(tables)):
        return _detect_table(_training_path(path, tables))
    as_json = [it for it in names if it.lower().endswith(JSON_ENDINGS) and not is_metadata(it)]
    found, faults = _detect_manifest(path, names, tables or as_json, medium)
    if found:
        return found
    if as_json and (medium is None or (medium == "text" and media[medium] < len(as_json))):
        return _detect_table(_training_path(path, as_json))
    if medium is None:
        raise InputError(
            f"{path} holds no images, audio, video, text, NumPy or HDF5 files, tables, tar files "
            "or prepared TFDS dataset. Name the folder that does, or see the python source in "
            "docs/reference/sources.md."
        )
    samples = [name for name in names if _medium_of_name(name) == medium]
    texts = [name for name in samples if name.lower().endswith(".txt")]
    are_few = 0 < len(texts) <= _MAX_MANIFESTS
    if are_few and all(_has_columns(f"{root_of(path)}/{name}") for name in texts):
        return _detect_table(_training_path(path, texts))
    found = _detect_files(path, samples, medium)
    if found.source["path"] == path and medium != "text":
        _refuse_unread_lists(path, names, faults)
    return found._replace(notes=(*found.notes, *(f"Ignored a table: {it}" for it in faults)))
