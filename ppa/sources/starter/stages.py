"""The stages of a starter spec, for a medium and a task."""

import re
import zipfile

import numpy as np

from ppa.errors import InputError, import_extra
from ppa.sources.bundled_specs import bundled_stages
from ppa.sources.listing import SourceListing
from ppa.sources.starter.yaml_values import to_yaml
from ppa.storage.locations import storage_path

_SPECS = {"image": "images", "audio": "speech-flac", "video": "video"}
SEQUENCE_TASKS = {"speech": ("audio",), "language-model": ("text", "html")}
"""Each has a bundled spec of its name, and is for these media."""


def _first_file(listing: SourceListing) -> str | None:
    """The first sample's file, if each sample is a whole one."""
    is_whole = listing.spans and listing.spans[0].ranges is None
    return listing.spans[0].paths(np.arange(1))[0] if is_whole else None


def _signal_stages(path: str | None) -> str:
    if path:
        h5py = import_extra("h5py", "hdf5")
        try:
            with storage_path(path).open("rb") as raw, h5py.File(raw) as file:
                datasets = [key for key, it in file.items() if getattr(it, "ndim", 0) == 1]
        except OSError as error:
            raise InputError(f"{path} is not HDF5 ({error}). Fix or remove it.") from None
        if not {"voltage", "current"} <= set(datasets):
            return f"stages:\n  - decode_hdf5: {{datasets: {to_yaml(datasets or ['NAME'])}}}\n"
    return bundled_stages("signals")


def _array_stages(path: str | None, has_classes: bool) -> str:
    """A field for each array, if the first file has several."""
    names = []
    if path and path.lower().endswith(".npz"):
        try:
            with storage_path(path).open("rb") as raw, zipfile.ZipFile(raw) as archive:
                names = [name.removesuffix(".npy") for name in archive.namelist()]
        except (OSError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is no .npz file ({error}). Fix or remove it.") from None
    if len(names) < 2:
        return "stages:\n  - decode_numpy\n"
    taken = ("index", "label") if has_classes else ("index",)
    fields = {f"{name}_array" if name in taken else name: name for name in names}
    return (
        f"stages:\n  - unpack_npz: {{arrays: {to_yaml(names if [*fields] == names else fields)}}}\n"
    )


def starter_stages(medium: str | None, task: str | None, listing: SourceListing | None) -> str:
    """The YAML of the key `stages`."""
    if medium is None or listing is None:
        return "stages: []\n"
    if medium == "signal":
        return _signal_stages(_first_file(listing))
    if medium == "array":
        return _array_stages(_first_file(listing), listing.catalog.labels is not None)
    stages = bundled_stages(task if task and task in SEQUENCE_TASKS else _SPECS.get(medium, "text"))
    reader = "decode_text" if medium == "text" else "html_text"
    return re.sub("- (html|decode)_text.*", f"- {reader}", stages)
