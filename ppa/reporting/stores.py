"""Rendering the results of `ppa build`, `ppa verify` and `ppa clean`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rich.console import Console

from ppa.reporting.console import make_table, print_line
from ppa.units import format_count, format_number, format_size, format_time

if TYPE_CHECKING:
    from ppa.building.build import BuiltStore
    from ppa.building.clean import Leftover
    from ppa.building.verify import Verification


def build_json(store: BuiltStore) -> dict[str, Any]:
    outcome, strategy = store.outcome, store.strategy
    return {
        "path": str(store.path),
        "strategy_id": strategy.strategy_id,
        "split": strategy.split,
        **strategy.to_dict(),
        "samples": len(store),
        "built": outcome.built,
        "bytes_total": store.bytes_total,
        "build_s": outcome.build_s,
        "samples_per_s": outcome.samples_per_s,
        "predicted": outcome.predicted and outcome.predicted.to_dict(),
        "rejects": [reject.model_dump() for reject in store.manifest.rejects],
    }


def print_build(out: Console, store: BuiltStore, name: str) -> None:
    outcome, manifest = store.outcome, store.manifest
    held = f"{format_count(len(store), 'sample')} at {store.strategy.split}"
    held += f", made inexact by {store.strategy.rewrites}" if store.strategy.rewrites else ""
    size, took = format_size(store.bytes_total), format_time(outcome.build_s)
    print_line(out, f"{name} holds {held}: {size}, in {took}.", "bold green")
    whole = outcome.built == manifest.source_samples
    if outcome.built and not whole:
        share = f"{outcome.built:,} of the source's {manifest.source_samples:,}"
        print_line(out, f"{share} had to be built.")
    if (predicted := outcome.predicted) and outcome.built:
        rows = [("size", size, format_size(predicted.bytes_total))]
        if whole:
            rows.append(("time to build", took, format_time(predicted.build_s)))
        if outcome.samples_per_s:
            rates = map(format_number, (outcome.samples_per_s, predicted.samples_per_s))
            rows.append(("samples/s loaded", next(rates), next(rates)))
        headers = ["", "achieved", "predicted"]
        out.print("", make_table(headers, rows, right=headers[1:]))
        caveat = "Loading was timed once, for a second, with the cache as the build left it.\n"
        print_line(out, caveat, "dim")
    if rejects := manifest.rejects:
        first = f"{rejects[0].key}: {rejects[0].stage} failed: {rejects[0].reason}"
        skipped = format_count(len(rejects), "sample")
        print_line(out, f"! Skipped {skipped}, listed in manifest.json. {first}.", "yellow")


def print_verification(out: Console, found: Verification) -> None:
    if not found.ok:
        state = "not sound"
    elif found.rebuilt is None:
        state = f"sound: all {found.files:,} files match their checksums"
    else:
        state = f"repaired: {format_count(found.rebuilt, 'sample')} rebuilt"
    print_line(out, f"{found.path} is {state}.", "bold green" if found.ok else "bold red")
    for name, fault in found.damaged.items():
        print_line(out, f"! {name} {fault}.", "yellow")
    if found.source:
        print_line(
            out, f"! The source differs from the one that was built: {found.source}.", "yellow"
        )
    elif found.source_checked:
        print_line(out, "The source is as it was built.")
    else:
        print_line(out, "The source was not checked; --spec names it.")
    if found.differing:
        count = f"{len(found.differing)} of the {found.recomputed} samples recomputed"
        print_line(
            out,
            f"! {count} differ from those stored, such as {found.differing[0]}. A library or "
            "something else that a stage uses has changed: build with --overwrite.",
            "yellow",
        )
    elif found.recomputed:
        print_line(out, f"The {found.recomputed} samples recomputed equal those stored.")
    elif not found.ok:
        print_line(out, "Run it again with --repair to rebuild only that.")


def print_leftovers(out: Console, leftovers: list[Leftover], removed: bool) -> None:
    if not leftovers:
        print_line(out, "ppa has left nothing here.", "bold green")
        return
    size = format_size(sum(it.bytes for it in leftovers))
    total = f"{format_count(len(leftovers), 'leftover')}, {size}"
    summary = f"Removed {total}." if removed else f"Found {total}. --remove removes them."
    print_line(out, summary, "bold")
    rows = [(it.path, format_size(it.bytes), it.what) for it in leftovers]
    out.print(make_table(["path", "size", "what it is"], rows, right=["size"]))
