"""Each inexact rewrite on a few samples: what it stores and costs, and how far it strays."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppa.engine.collate import as_numbers
from ppa.engine.readers.base import stored_size
from ppa.engine.rewrites import apply_rewrites, promising_rewrites, rewrites_fit
from ppa.engine.stage_profile import StageStepper
from ppa.errors import InputError, SampleError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split, find_split
from ppa.pipeline.strategy import Strategy
from ppa.profiling.options import ProfileOptions
from ppa.results.records import Finding, SplitRecord
from ppa.sources.listing import SourceListing

_FEWEST, _MOST = 4, 64


def wanted(
    pipeline: Pipeline, splits: Sequence[Split], options: ProfileOptions
) -> list[tuple[Split, str]]:
    if not options.rewrites:
        return promising_rewrites(pipeline, splits)
    found = [
        (it, name) for name in options.rewrites for it in splits if rewrites_fit(pipeline, it, name)
    ]
    for name in set(options.rewrites) - {name for _, name in found}:
        apply_rewrites(pipeline, Strategy.at(splits[-1].name, rewrites=name))  # which says why not
    return found


def hint(variants: Sequence[tuple[Split, str]]) -> Finding:
    names = ", ".join(name for _, name in variants if "+" not in name)
    message = f"Inexact rewrites may be faster or smaller ({names})."
    return Finding(
        "lossy", "not_applicable", message, "--allow-lossy times them, with their error."
    )


@dataclass
class _Tally:
    """Sums over the samples, for one pipeline that is split after `offline` stages."""

    stepper: StageStepper
    offline: int
    stored_bytes: float = 0.0
    offline_ns: float = 0.0
    online_ns: float = 0.0
    squares: float = 0.0
    numbers: int = 0
    worst: float = 0.0
    failure: SampleError | None = None

    def run(self, position: int, field: str) -> list[Any]:
        steps = list(self.stepper.steps(position))
        self.stored_bytes += sum(
            stored_size(v) for it in steps[self.offline][1] for v in it.values()
        )
        self.offline_ns += sum(ns for ns, _ in steps[: self.offline + 1])
        self.online_ns += sum(ns for ns, _ in steps[self.offline + 1 :])
        return [as_numbers(sample.get(field)) for sample in steps[-1][1]]

    def compare(self, made: Any, exact: Any) -> None:
        """A side may be a pixel longer or shorter, and then the part that both have counts."""
        both = tuple(map(slice, np.minimum(made.shape, exact.shape)))
        error = np.abs(made[both].astype(np.float64) - exact[both])
        self.squares += float(np.nansum(error**2))
        self.numbers += error.size
        self.worst = max(self.worst, float(np.fmax.reduce(error, None, initial=0)))


def try_rewrites(
    pipeline: Pipeline, sample: SourceListing, variants: Sequence[tuple[Split, str]],
    exact: Sequence[SplitRecord], seconds: float,
) -> list[SplitRecord]:  # fmt: skip
    """Each split's record, as the rewrite changes it. Those that change nothing are left out."""
    field, tallies, plain = pipeline.source.field, [], StageStepper(pipeline, sample)
    for split, rewrites in variants:
        changed = apply_rewrites(pipeline, Strategy.at(split.name, rewrites=rewrites))
        offline = find_split(changed, split.name, allow_frozen=True).offline_stages
        tallies.append(_Tally(StageStepper(changed, sample), max(offline, 0)))

    low, high, outputs, deadline = math.inf, -math.inf, 0, math.inf
    for tried, position in enumerate(np.random.default_rng(0).permutation(len(sample))[:_MOST]):
        if tried > _FEWEST and outputs and time.monotonic() > deadline:
            break
        truths = _Tally(plain, 0).run(position, field)
        for tally in tallies:
            try:
                if not tried:  # so that loading its kernels is not taken for its cost
                    replace(tally).run(position, field)
                for made, truth in zip(tally.run(position, field), truths, strict=False):
                    if made is not None and truth is not None and made.ndim == truth.ndim:
                        tally.compare(made, truth)
            except SampleError as error:
                tally.failure = error
        for finite in (truth[np.isfinite(truth)] * 1.0 for truth in truths if truth is not None):
            low, high = finite.min(initial=low), finite.max(initial=high)
        outputs, deadline = outputs + len(truths), min(deadline, time.monotonic() + seconds)
    if not outputs:
        raise InputError("no sample gave an output to compare rewrites on. Try more --samples.")

    records = {record.split: record for record in reversed(exact)}
    return [
        record
        for (split, rewrites), tally in zip(variants, tallies, strict=True)
        if (record := _record(records[split.name], rewrites, tally, outputs, float(high - low)))
    ]


def _record(
    exact: SplitRecord, rewrites: str, tally: _Tally, outputs: int, span: float
) -> SplitRecord | None:
    record = replace(exact, rewrites=rewrites, codec="none", decompress_us=0.0)
    if tally.failure or not tally.numbers:
        failed = tally.failure and f"it fails on {tally.failure.sample}: {tally.failure.reason}"
        reason = failed or "the output has no numbers by which to measure its error"
        return replace(record, eligible=False, reason=reason)
    if not tally.squares and rewrites.startswith(("scale", "cap")):
        return None  # no image was large enough
    stores = exact.build_cpu_us > 0
    size = tally.stored_bytes / outputs if stores else exact.bytes_per_sample
    error = math.sqrt(tally.squares / tally.numbers)
    return replace(
        record,
        bytes_per_sample=max(size, 1),
        raw_bytes_per_sample=max(size, 1),
        build_cpu_us=stores * tally.offline_ns / 1000 / outputs,
        online_us=tally.online_ns / 1000 / outputs,
        psnr_db=20 * math.log10((span or 1) / error) if error else None,
        worst_error=tally.worst / (span or 1),
    )
