"""Writing tar files, and reading them back as a source."""

import io
import tarfile
from pathlib import Path

import ppa
from conftest import only_batch


def write_tar(path, members, kind=tarfile.GNU_FORMAT, mode="w"):
    """A member is its bytes, or its type and the target of its link."""
    with tarfile.open(path, mode, format=kind) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                header.size = len(content)
                tar.addfile(header, io.BytesIO(content))
            else:
                header.type, header.linkname = content
                tar.addfile(header)
    return Path(path)


def on_tar(path, **options):
    return ppa.Pipeline(source=ppa.WebDataset(path=path, endings=["bin"], **options), stages=[])


def tar_values(path):
    return only_batch(on_tar(path))["image"]
