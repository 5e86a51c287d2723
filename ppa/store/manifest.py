"""The manifest: what a store holds and what made it. It is written last."""

import contextlib
import json
from typing import Any

import xxhash
from pydantic import BaseModel

from ppa.errors import Error, StoreError
from ppa.pipeline.strategy import Strategy
from ppa.storage import durable
from ppa.storage.locations import Location, storage_path
from ppa.store.seek_tables import seek_column

FORMAT = "ppa-store"
VERSION = 2
MANIFEST_NAME = "manifest.json"
EXPORT_FORMAT = "ppa-export"
EXPORT_INFO_NAME = "_info.json"
"""What an export has in place of a manifest. Readers of Parquet pass over a name with "_"."""


class DamagedManifestError(StoreError):
    """A manifest is there, but it is not what a build wrote."""


def damaged_manifest_error(folder: Location) -> DamagedManifestError:
    return DamagedManifestError(
        f"{folder / MANIFEST_NAME} is damaged, or not ppa's. Restore it, or if the folder is a "
        "store, build it again with --overwrite."
    )


def read_export_info(folder: Location) -> dict[str, Any] | None:
    """The description of the export that the folder holds, if it holds one."""
    with contextlib.suppress(OSError, Error, ValueError, KeyError, TypeError):
        info: dict[str, Any] = json.loads((folder / EXPORT_INFO_NAME).read_bytes())
        return info if info["made_by"] == EXPORT_FORMAT else None
    return None


def _checksum(data: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(data, sort_keys=True).encode())


class StoreFile(BaseModel, frozen=True):
    """The name and size of one of a store's files."""

    name: str
    bytes: int


class StorePart(BaseModel, frozen=True):
    """The manifest's entry for one split: its codec, fields, shards and fingerprint.

    Samples at `none` stay in the source, and have no shards.
    """

    split: str
    codec: str
    samples: int
    fingerprint: str
    recipe: list[dict[str, Any]]
    """The source's kind and the offline stages, from which the fingerprint is made."""
    fields: list[str]
    shards: list[StoreFile]
    libraries: dict[str, str] = {}
    """The version of each installed package that the user's offline code uses."""
    seek_tables: list[str] = []
    """The fields whose JPEG files have seek tables. Format 1 has none."""

    @property
    def columns(self) -> list[str]:
        """All that its shards hold values of: the fields, and their seek tables."""
        return [*self.fields, *map(seek_column, self.seek_tables)]


class RejectedSample(BaseModel, frozen=True):
    """A source sample that the build left out, because a stage failed on it."""

    key: str
    stage: str
    reason: str


class Manifest(BaseModel, frozen=True):
    """The contents of manifest.json: a store's files, and the pipeline that made them."""

    format: str = FORMAT
    version: int = VERSION
    pipeline: dict[str, Any]
    listing: str
    """A digest of the source's names, sizes and times of change."""
    members: str | None
    """A digest of the files that a torch dataset listed."""
    strategy: dict[str, Any]
    versions: dict[str, str]
    source_samples: int
    samples: int
    classes: list[str]
    index: StoreFile
    parts: list[StorePart]
    rejects: list[RejectedSample]
    inputs: StoreFile | None = None
    """The table of the files that it was made from. Format 1 has none."""
    sizes: str | None = None
    """If the index has the sizes that batches are grouped by: a digest of how they were taken."""
    origin: dict[str, Any] | None = None
    """If it is from `from_torch`: all that loading it needs of the dataset, other than code."""
    stream: str | None = None
    """If the source was read in one pass: a digest that shows a change without another, or ""."""

    @property
    def shards(self) -> list[StoreFile]:
        """All parts' shards, in the order by which the index numbers them."""
        return [shard for part in self.parts for shard in part.shards]

    @property
    def files(self) -> list[StoreFile]:
        return [self.index, *self.shards, *filter(None, [self.inputs])]

    @property
    def offline_stages(self) -> int:
        """The most stages that any part ran offline. −1 if every sample stays in the source."""
        return max(len(part.recipe) - 1 if part.shards else -1 for part in self.parts)

    def chosen_strategy(self) -> Strategy:
        return Strategy.from_dict(self.strategy)

    def write(self, folder: Location) -> None:
        data = json.loads(json.dumps(self.model_dump()))
        text = json.dumps(data | {"checksum": _checksum(data)}, indent=2)
        with storage_path(folder).staging_file(f"{MANIFEST_NAME}.partial") as file:
            file.write(f"{text}\n".encode())
            storage_path(folder / MANIFEST_NAME).commit(file)

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        try:
            data = json.loads((folder / MANIFEST_NAME).read_bytes())
            if data["format"] != FORMAT:
                raise ValueError(FORMAT)
            if data["version"] > VERSION:
                raise StoreError(
                    f"{folder} is a store of format {data['version']}, and this release reads up "
                    f"to {VERSION}. Upgrade ppa."
                )
            checksum = data.pop("checksum", None)
            if (checksum or data["version"] != 1) and checksum != _checksum(data):
                raise ValueError("it does not match its checksum")
            manifest = cls.model_validate(data)
            if not all(durable.FINISHED_NAME.fullmatch(file.name) for file in manifest.files):
                raise ValueError("a store's files lie in its folder")
        except OSError as error:
            if info := read_export_info(folder):
                raise StoreError(
                    f"{folder} is an export in the format {info.get('format')}, for a loader of "
                    "your own, and not a store. To load it with ppa, build it without a format."
                ) from None
            raise StoreError(
                f"{folder} is not a finished store ({MANIFEST_NAME}: {error.strerror}). "
                "Run `ppa build`."
            ) from None
        except (ValueError, KeyError, TypeError):
            raise damaged_manifest_error(folder) from None
        return manifest
