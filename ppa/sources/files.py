"""The `files` source: a sample for each file in a folder, or for each that a glob matches."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ppa.errors import InputError
from ppa.pipeline.sources import FileList, Files
from ppa.sources.catalog import SampleCatalog, deduplicate_keys, iter_strings, string_array
from ppa.sources.listing import FileField, SourceListing, ignored_note
from ppa.sources.paths import held_out
from ppa.sources.paths.search import FileSearch, mixed_parts_error
from ppa.sources.paths.walk import is_hidden_or_junk
from ppa.storage.locations import Location
from ppa.storage.url import Url
from ppa.units import format_count


def normalize_extensions(endings: Sequence[str]) -> tuple[str, ...]:
    return tuple("." + ending.lower().lstrip(".") for ending in endings)


@dataclass
class _CountingFilter:
    """A filter of keys that counts those it rejects, and keeps the first as an example."""

    passes: Callable[[str], bool]
    rejected: int = 0
    example: str = ""

    def __call__(self, key: str) -> bool:
        if not (passes := self.passes(key)):
            self.rejected, self.example = self.rejected + 1, self.example or key
        return passes


def list_files(source: Files, decodable: Sequence[str]) -> SourceListing:
    """List a `files` source. `decodable` are the endings to take if it names none."""
    wanted, tops = normalize_extensions(source.endings or decodable), set[str]()

    def is_sample(key: str) -> bool:
        if not wanted or key.lower().endswith(wanted):
            return True
        tops.add(key.rpartition("/")[0].partition("/")[0])
        patterns = search.matcher.patterns
        return not source.endings and any(it.selects_by_name(key) for it in patterns)

    search = FileSearch(source.path, endings := _CountingFilter(is_sample))
    catalog, root = SampleCatalog.of(search), search.root
    if not len(catalog):
        seen = f"none of its {format_count(endings.rejected, 'file')} ends in {', '.join(wanted)}"
        reason = seen if endings.rejected else "there are no files"
        deeper = ", or end the glob in /** to look inside folders" if search.pattern else ""
        raise InputError(
            f"{source.path} holds no samples: {reason}. "
            f"Pass --data with the folder that has them{deeper}."
        )
    notes = ignored_note(endings.rejected, "file", " with another ending", endings.example)
    empty = search.passed_over
    notes += ignored_note(len(empty), "file", " with no data", "".join(empty[:1]))
    _refuse_mixed_parts(search, catalog, source.labels == "folders")
    if source.labels == "folders":
        catalog, label_notes = _label_by_folder(search, catalog, tops - {""})
        notes += label_notes
    spans = FileField(source.field, str(root), catalog.keys).listed(search.statuses)
    return SourceListing(catalog, str(root), (spans,), notes=notes)


def _glob_for_all(folders: list[str]) -> str:
    """A glob that matches every file, and that names these folders' purposes."""
    return f"/**/{{*,{','.join(sorted(held_out.purposes(folders)))}}}"


def _refuse_mixed_parts(search: FileSearch, catalog: SampleCatalog, labelled: bool) -> None:
    root, meant = search.root, held_out.purposes_named(search.pattern)
    class_keys = iter_strings(catalog.keys) if labelled else ()
    tops = {key.partition("/")[0] for key in class_keys if "/" in key}
    if parts := held_out.parts_among(tops):
        nested = {key.partition("/")[0] for key in iter_strings(catalog.keys) if key.count("/") > 1}
        refusal = f"{root} holds {' and '.join(parts)}, which are no classes. Name one of them"
        if nested >= set(parts) and len(parts) * 2 > len(tops):
            raise InputError(f"{refusal}.")
        if not held_out.purposes(parts) <= meant:
            raise InputError(
                f"{refusal}, or if they are classes, end the path in {_glob_for_all(parts)}."
            )
    if mixed := held_out.mixed_folders(iter_strings(catalog.keys), meant):
        remedy = (
            "Name one part's folder, or a glob such as **/train/**. To take them all, end the path "
            f"in {_glob_for_all(mixed)}."
        )
        raise mixed_parts_error(root, mixed, remedy)
    if not held_out.is_one_part(root.name):  # files keep their names when a dataset is split anew
        loose = (key for key in iter_strings(catalog.keys) if "/" not in key)
        if mixed := held_out.mixed_files(loose, meant):
            remedy = "Use a glob such as *train*. To take several, name each, as in *{train,val}*."
            raise mixed_parts_error(root, mixed, remedy)


def _empty_classes(search: FileSearch, other_tops: set[str]) -> set[str]:
    """The top folders that are classes even without samples, or labels would shift.

    A glob leaves out those whose files it does not match, and a store's folder is none.
    """
    root, matcher = search.root, search.matcher
    if isinstance(root, Url):
        names = set() if search.pattern else other_tops
    else:
        names = {
            it.name
            for it in root.iterdir()
            if os.path.isdir(it)
            and matcher.inside(matcher.start, it.name, is_hidden_or_junk(it.name))
            and (not search.pattern or all(map(is_hidden_or_junk, os.listdir(it))))
        }
    return names - {store.partition("/")[0] for store in search.stores}


def _label_by_folder(
    search: FileSearch, catalog: SampleCatalog, other_tops: set[str]
) -> tuple[SampleCatalog, tuple[str, ...]]:
    """Label each sample by its top folder, with notes. `other_tops` hold only other files."""
    root, in_folder = search.root, _CountingFilter(lambda key: "/" in key)
    folders = {key.partition("/")[0] for key in filter(in_folder, iter_strings(catalog.keys))}
    if not folders:
        catalog = replace(catalog, labels=np.zeros(len(catalog), np.int32), classes=(root.name,))
        return catalog, (f"{root} has no class folders, so every sample has label 0.",)
    loose, example = in_folder.rejected, in_folder.example
    if loose > max((len(catalog) - loose) / len(folders) / 2, 2):  # more than a README or cover
        raise InputError(
            f"{root} has {format_count(loose, 'sample')} outside its class folders, such as "
            f"{example}. Move them into one, leave them out with {root}/*/**, or set labels: none."
        )
    if loose:
        catalog = SampleCatalog.of(key for key in iter_strings(catalog.keys) if "/" in key)
    classes = sorted(folders | _empty_classes(search, other_tops))
    label_of = {name: label for label, name in enumerate(classes)}
    labels = (label_of[key.partition("/")[0]] for key in iter_strings(catalog.keys))
    catalog = replace(catalog, labels=np.fromiter(labels, np.int32), classes=tuple(classes))
    return catalog, ignored_note(loose, "file", " outside the class folders", example)


def refuse_store_in_empty_class(listing: SourceListing, store: Location) -> None:
    """Refuse a store in an empty class's folder: that would be no class, shifting labels."""
    labels, classes = listing.catalog.labels, listing.catalog.classes
    if isinstance(store, Url) or labels is None or not listing.spans or listing.records:
        return
    root, place = Path(os.path.realpath(listing.root)), Path(os.path.realpath(store))
    name = place.relative_to(root).parts[0] if root in place.parents else ""
    is_class = name and name in classes and os.path.isdir(root / name)
    if is_class and classes.index(name) not in labels:
        raise InputError(
            f"{root / name} is a class without samples, and a store in it would shift the labels. "
            "Build elsewhere, or if it is no class, remove that folder first."
        )


def list_file_list(source: FileList) -> SourceListing:
    names, labels = zip(*source.samples, strict=True)
    catalog = SampleCatalog.of(deduplicate_keys(names), labels, source.classes)
    files = FileField(source.field, source.path, string_array(names))
    return SourceListing(catalog, source.path, (files,))
