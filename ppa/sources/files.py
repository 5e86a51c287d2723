"""The `files` source: a sample for each file in a folder, or for each that a glob matches."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ppa.errors import InputError
from ppa.remote.url import Location, Url
from ppa.sources import heldout
from ppa.sources.catalog import Catalog, distinct, each, texts
from ppa.sources.folders import is_litter
from ppa.sources.listing import Listing, Spans
from ppa.sources.walk import Search, mixed_parts
from ppa.spec.sources import FileList, Files
from ppa.units import count_of


def dotted(endings: Sequence[str]) -> tuple[str, ...]:
    return tuple("." + ending.lower().lstrip(".") for ending in endings)


def _ignored(count: int, why: str, example: str) -> tuple[str, ...]:
    return (f"Ignored {count_of(count, 'file')} {why}, such as {example}.",) if count else ()


@dataclass
class _Sieve:
    """A test of keys that counts those which fail it."""

    passes: Callable[[str], bool]
    held: int = 0
    example: str = ""

    def __call__(self, key: str) -> bool:
        if not (passes := self.passes(key)):
            self.held, self.example = self.held + 1, self.example or key
        return passes


def list_files(source: Files, decodable: Sequence[str]) -> Listing:
    wanted, tops = dotted(source.endings or decodable), set[str]()

    def is_sample(key: str) -> bool:
        if not wanted or key.lower().endswith(wanted):
            return True
        tops.add(key.rpartition("/")[0].partition("/")[0])
        patterns = search.selection.patterns
        return not source.endings and any(it.selects_by_name(key) for it in patterns)

    search = Search(source.path, endings := _Sieve(is_sample))
    catalog, root = Catalog.of(search), search.root
    if not len(catalog):
        seen = f"none of its {count_of(endings.held, 'file')} ends in {', '.join(wanted)}"
        deeper = ", or end the glob in /** to look inside folders" if search.pattern else ""
        raise InputError(
            f"{source.path} holds no samples: {seen if endings.held else 'there are no files'}. "
            f"Pass --data with the folder that has them{deeper}."
        )
    notes = _ignored(endings.held, "with another ending", endings.example)
    notes += _ignored(len(search.passed_over), "with no data", "".join(search.passed_over[:1]))
    _refuse_mixed_parts(search, catalog, source.labels == "folders")
    if source.labels == "folders":
        catalog, said = _labelled(search, catalog, tops - {""})
        notes += said
    spans = Spans(source.field, str(root), catalog.keys).listed(search.statuses)
    return Listing(catalog, str(root), (spans,), notes=notes)


def _all_of(folders: list[str]) -> str:
    """A glob that matches every file, and that names these folders' purposes."""
    return f"/**/{{*,{','.join(sorted(heldout.purposes(folders)))}}}"


def _refuse_mixed_parts(search: Search, catalog: Catalog, labelled: bool) -> None:
    root, meant = search.root, heldout.purposes_named(search.pattern)
    tops = {key.partition("/")[0] for key in each(catalog.keys) if "/" in key} if labelled else ()
    if parts := heldout.parts_among(tops):
        nested = {key.partition("/")[0] for key in each(catalog.keys) if key.count("/") > 1}
        refusal = f"{root} holds {' and '.join(parts)}, which are no classes. Name one of them"
        if nested >= set(parts) and len(parts) * 2 > len(tops):
            raise InputError(f"{refusal}.")
        if not heldout.purposes(parts) <= meant:
            raise InputError(
                f"{refusal}, or if they are classes, end the path in {_all_of(parts)}."
            )
    if mixed := heldout.mixed_folders(each(catalog.keys), meant):
        remedy = (
            "Name one part's folder, or a glob such as **/train/**. To take them all, end the path "
            f"in {_all_of(mixed)}."
        )
        raise mixed_parts(root, mixed, remedy)
    if not heldout.is_one_part(root.name):  # files keep their names when a dataset is split anew
        loose = (key for key in each(catalog.keys) if "/" not in key)
        if mixed := heldout.mixed_files(loose, meant):
            remedy = "Use a glob such as *train*. To take several, name each, as in *{train,val}*."
            raise mixed_parts(root, mixed, remedy)


def _empty_classes(search: Search, other_tops: set[str]) -> set[str]:
    """Folders that are classes even without samples, or labels would shift between two parts.

    A glob leaves out those whose files it does not match, and a store's folder is none.
    """
    root, selection = search.root, search.selection
    if isinstance(root, Url):
        names = set() if search.pattern else other_tops
    else:
        names = {
            it.name
            for it in root.iterdir()
            if os.path.isdir(it)
            and selection.inside(selection.start, it.name, is_litter(it.name))
            and (not search.pattern or all(map(is_litter, os.listdir(it))))
        }
    return names - {store.partition("/")[0] for store in search.stores}


def _labelled(
    search: Search, catalog: Catalog, other_tops: set[str]
) -> tuple[Catalog, tuple[str, ...]]:
    """With each sample's top folder as its class, and notes. `other_tops` hold other files."""
    root, filed = search.root, _Sieve(lambda key: "/" in key)
    folders = {key.partition("/")[0] for key in filter(filed, each(catalog.keys))}
    if not folders:
        catalog = replace(catalog, labels=np.zeros(len(catalog), np.int32), classes=(root.name,))
        return catalog, (f"{root} has no class folders, so every sample has label 0.",)
    if filed.held > max((len(catalog) - filed.held) / len(folders) / 2, 2):  # no README or cover
        raise InputError(
            f"{root} has {count_of(filed.held, 'sample')} outside its class folders, such as "
            f"{filed.example}. Move them into one, leave them out with {root}/*/**, or set "
            "labels: none."
        )
    if filed.held:
        catalog = Catalog.of(key for key in each(catalog.keys) if "/" in key)
    classes = sorted(folders | _empty_classes(search, other_tops))
    label_of = {name: label for label, name in enumerate(classes)}
    labels = (label_of[key.partition("/")[0]] for key in each(catalog.keys))
    catalog = replace(catalog, labels=np.fromiter(labels, np.int32), classes=tuple(classes))
    return catalog, _ignored(filed.held, "outside the class folders", filed.example)


def refuse_store_in_empty_class(listing: Listing, store: Location) -> None:
    """A folder with a store and no samples is no class, so building in one would shift labels."""
    labels, classes = listing.catalog.labels, listing.catalog.classes
    if isinstance(store, Url) or labels is None or not listing.spans or listing.records:
        return
    root, place = Path(os.path.realpath(listing.root)), Path(os.path.realpath(store))
    name = place.relative_to(root).parts[0] if root in place.parents else ""
    if (
        name
        and name in classes
        and os.path.isdir(root / name)
        and classes.index(name) not in labels
    ):
        raise InputError(
            f"{root / name} is a class without samples, and a store in it would shift the labels. "
            "Build elsewhere, or if it is no class, remove that folder first."
        )


def list_file_list(source: FileList) -> Listing:
    names, labels = zip(*source.samples, strict=True)
    catalog = Catalog.of(distinct(names), labels, source.classes)
    return Listing(catalog, source.path, (Spans(source.field, source.path, texts(names)),))
