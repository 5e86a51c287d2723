"""Measuring each inexact rewrite on a few samples: its stored size, its cost and its error."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppa.engine.collate import as_numbers
from ppa.engine.readers.base import stored_size
from ppa.engine.rewrites import apply_rewrites, promising_rewrites, rewrites_fit
from ppa.engine.stage_profile import StageTimer, build_ns
from ppa.errors import InputError, SampleError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split, find_split
from ppa.pipeline.strategy import Strategy
from ppa.results.records import Finding, SplitRecord
from ppa.sources.listing import SourceListing

Variants = Sequence[tuple[Split, str]]
"""Splits, each with the rewrites to try at it."""
_FEWEST, _MOST = 4, 64


def choose_variants(pipeline: Pipeline, splits: Sequence[Split], asked: Sequence[str]) -> Variants:
    """The rewrites that were asked for, at each split where they fit, or else promising ones."""
    if not asked:
        return promising_rewrites(pipeline, splits)
    found = [(it, name) for name in asked for it in splits if rewrites_fit(pipeline, it, name)]
    for name in set(asked) - {name for _, name in found}:
        apply_rewrites(pipeline, Strategy.at(splits[-1].name, rewrites=name))  # which says why not
    return found


def untried_finding(variants: Variants) -> Finding:
    names = ", ".join(name for _, name in variants if "+" not in name)
    message = f"Inexact rewrites may be faster or smaller ({names})."
    remedy = "--allow-lossy times them, with their error."
    return Finding("lossy", "not_applicable", message, remedy)


@dataclass
class _RewriteTotals:
    """A rewritten pipeline's sizes, times and errors, summed over the samples run so far."""

    timer: StageTimer
    offline: int
    """How many of its stages come before the split."""
    stored_bytes: float = 0.0
    offline_ns: float = 0.0
    online_ns: float = 0.0
    squared_error: float = 0.0
    numbers: int = 0
    worst: float = 0.0
    failure: SampleError | None = None

    def run(self, position: int, field: str) -> list[Any]:
        steps = list(self.timer.steps(position))
        _, stored = steps[self.offline]
        self.stored_bytes += sum(stored_size(value) for it in stored for value in it.values())
        self.offline_ns += build_ns(steps[: self.offline + 1])
        self.online_ns += sum(ns for ns, _ in steps[self.offline + 1 :])
        return [as_numbers(sample.get(field)) for sample in steps[-1][1]]

    def compare(self, made: Any, exact: Any) -> None:
        """Add one output's error. If a side is a pixel off, the part that both have counts."""
        both = tuple(map(slice, np.minimum(made.shape, exact.shape)))
        error = np.abs(made[both].astype(np.float64) - exact[both])
        self.squared_error += float(np.nansum(error**2))
        self.numbers += error.size
        self.worst = max(self.worst, float(np.fmax.reduce(error, None, initial=0)))


def measure_variants(
    pipeline: Pipeline,
    sample: SourceListing,
    variants: Variants,
    exact: Sequence[SplitRecord],
    seconds: float,
) -> list[SplitRecord]:
    """Each split's record, as the rewrite changes it. Those that change nothing are left out."""
    field, measured, plain = pipeline.source.field, [], StageTimer(pipeline, sample)
    for split, rewrites in variants:
        changed = apply_rewrites(pipeline, Strategy.at(split.name, rewrites=rewrites))
        offline = find_split(changed, split.name, allow_frozen=True).offline_stages
        measured.append(_RewriteTotals(StageTimer(changed, sample), max(offline, 0)))

    low, high, outputs, deadline = math.inf, -math.inf, 0, math.inf
    for tried, position in enumerate(np.random.default_rng(0).permutation(len(sample))[:_MOST]):
        if tried > _FEWEST and outputs and time.monotonic() > deadline:
            break
        truths = _RewriteTotals(plain, 0).run(position, field)
        for totals in measured:
            try:
                if not tried:  # so that loading its kernels is not taken for its cost
                    replace(totals).run(position, field)
                for made, truth in zip(totals.run(position, field), truths, strict=False):
                    if made is not None and truth is not None and made.ndim == truth.ndim:
                        totals.compare(made, truth)
            except SampleError as error:
                totals.failure = error
        for finite in (truth[np.isfinite(truth)] * 1.0 for truth in truths if truth is not None):
            low, high = finite.min(initial=low), finite.max(initial=high)
        outputs, deadline = outputs + len(truths), min(deadline, time.monotonic() + seconds)
    if not outputs:
        raise InputError("no sample gave an output to compare rewrites on. Try more --samples.")

    records = {record.split: record for record in reversed(exact)}
    return [
        record
        for (split, rewrites), totals in zip(variants, measured, strict=True)
        if (record := _record(records[split.name], rewrites, totals, outputs, float(high - low)))
    ]


def _record(
    exact: SplitRecord, rewrites: str, totals: _RewriteTotals, outputs: int, span: float
) -> SplitRecord | None:
    record = replace(exact, rewrites=rewrites, codec="none", decompress_us=0.0)
    if totals.failure or not totals.numbers:
        failed = totals.failure and f"it fails on {totals.failure.sample}: {totals.failure.reason}"
        reason = failed or "the output has no numbers by which to measure its error"
        return replace(record, eligible=False, reason=reason)
    if not totals.squared_error and rewrites.startswith(("scale", "cap")):
        return None  # no image was large enough
    stores = exact.build_cpu_us > 0
    size = totals.stored_bytes / outputs if stores else exact.bytes_per_sample
    error = math.sqrt(totals.squared_error / totals.numbers)
    return replace(
        record,
        bytes_per_sample=max(size, 1),
        raw_bytes_per_sample=max(size, 1),
        build_cpu_us=totals.offline_ns / 1000 / outputs if stores else 0.0,
        online_us=totals.online_ns / 1000 / outputs,
        psnr_db=20 * math.log10((span or 1) / error) if error else None,
        worst_error=totals.worst / (span or 1),
    )
