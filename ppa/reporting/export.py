"""Rendering the result of `ppa build --format`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from rich.console import Console

from ppa.reporting.console import print_line
from ppa.units import format_count, format_size, format_time

if TYPE_CHECKING:
    from ppa.building.export.export import Export


def _stage_text(spec: dict[str, Any]) -> str:
    ((op, options),) = spec.items()
    name = options.get("call", op)
    shown = {k: it for k, it in options.items() if k not in ("name", "call", "returns")}
    return f"{name} {json.dumps(shown)}" if shown else str(name)


def _reading_call(export: Export) -> str:
    if export.format == "parquet":
        files = f"{export.path}/*.parquet"
        return f"datasets.load_dataset('parquet', data_files={files!r}, split='train')"
    count = len(export.shards)
    urls = f"{export.path}/shard-{{00000..{count - 1:05d}}}-of-{count:05d}.tar"
    urls = f"pipe:aws s3 cp {urls} -" if urls.startswith("s3://") else urls
    return f"webdataset.WebDataset({urls!r}, shardshuffle=100).decode('pil')"


def print_export(out: Console, export: Export) -> None:
    held = f"{format_count(export.samples, 'sample')} at {export.split}"
    held += f", made inexact by {export.rewrites}" if export.rewrites else ""
    files = format_count(len(export.shards), "tar" if export.format == "webdataset" else "file")
    size, took = format_size(export.bytes_total), format_time(export.build_s)
    print_line(out, f"{export.path} holds {held}: {files}, {size}, in {took}.", "bold green")
    places = (name if name == it else f"{name} in .{it}" for name, it in export.fields.items())
    print_line(out, f"Each sample has: {', '.join(places)}.")
    if rejects := export.rejects:
        first = "{key}: {stage} failed: {reason}".format(**rejects[0])
        skipped = format_count(len(rejects), "sample")
        print_line(out, f"! Skipped {skipped}, listed in _info.json. {first}.", "yellow")
    remaining = export.remaining_stages
    print_line(out, "Left for your loader to do:" if remaining else "No stage is left to do.")
    for spec in remaining:
        print_line(out, f"  {_stage_text(spec)}")
    print_line(out, f"Next: {_reading_call(export)}")
