"""Estimating each stage's cost, and each split's size under each codec, before any trial runs."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ppa.engine.stage_profile import StageProfile
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split, splits_of
from ppa.pipeline.strategy import NONE, ORIGINAL
from ppa.profiling.compression import CodecCosts
from ppa.profiling.options import ProfileOptions
from ppa.results.records import SplitRecord, StageRecord

_MANY_CORES = 8
"""From here on, even the little Python round ppa's own ops may make threads wait for the GIL."""
_UNCHANGED = np.array([1.0, 0.0, 0.0])


def stage_records(pipeline: Pipeline, profile: StageProfile) -> list[StageRecord]:
    """A record for each stage. Its output is the declared type, or else an example's."""
    records = []
    for ordinal, cost in enumerate(profile.costs(pipeline)):
        kinds = pipeline.fields(ordinal).values()
        output = cost.output if any(kind.guessed for kind in kinds) else ", ".join(map(str, kinds))
        variation = _variation(profile.cpu_us[:, ordinal])
        records.append(StageRecord(ordinal, *cost._replace(output=output), variation))
    return records


def _variation(values: NDArray[np.float64]) -> float:
    return float(values.std() / values.mean()) if values.any() else 0.0


def _residual(values: NDArray[np.float64], file_sizes: NDArray[np.float64]) -> float:
    """Deviation ÷ mean among samples of about one file size, by successive differences."""
    steps = np.diff(values[np.argsort(file_sizes, kind="stable")])
    return float(np.sqrt(np.mean(steps**2) / 2) / values.mean()) if steps.any() else 0.0


def _executors(pipeline: Pipeline, split: Split, options: ProfileOptions) -> str:
    """The executors worth timing at this split, the plainest first, joined by commas."""
    start, starts_workers = split.offline_stages, pipeline.origin and pipeline.origin.worker_init
    if options.inline:  # the executor of processes then starts none
        return "processes" if starts_workers or pipeline.runs_users_code(start) else "threads"
    in_processes = starts_workers or pipeline.barring_threads(start)
    possible = ["processes"] if in_processes else ["threads", "processes"]
    seen_ragged = pipeline.inspection and any(pipeline.inspection.ragged.values())
    ragged = seen_ragged or any(k.ragged_axes for k in pipeline.fields().values() if not k.guessed)
    collatable = not ragged or (pipeline.origin and pipeline.origin.collate)
    if collatable and not pipeline.recounting(start):
        possible.append("dataloader")
    if options.executors:
        return ",".join([name for name in possible if name in options.executors] or possible[:1])
    contended = options.cores >= _MANY_CORES or any(s.holds_gil for s in pipeline.between(start))
    both = contended and options.cores > 1 and not in_processes
    return "threads,processes" if both else possible[0]


def split_records(
    pipeline: Pipeline,
    options: ProfileOptions,
    profile: StageProfile,
    codecs: CodecCosts,
    stratified: bool,
) -> list[SplitRecord]:
    """A record for each split and codec to consider, estimated from the stages' profile.

    `stratified` is whether the sample was spread evenly over the files' sizes.
    """
    records = []
    for ordinal, split in enumerate(splits_of(pipeline)):
        done, in_source = max(split.offline_stages, 0), split.name == NONE
        raw = profile.source_bytes if in_source else float(profile.bytes_out[:, done].mean())
        offline_us = float(profile.build_us[:, done].mean())
        online_us = profile.cpu_us[:, max(split.offline_stages + 1, 0) :].sum(axis=1)
        plain = SplitRecord(
            split=split.name,
            codec="none",
            ordinal=ordinal,
            offline_stages=split.offline_stages,
            eligible=split.objection is None,
            reason=split.objection,
            bytes_per_sample=max(raw, 1),
            raw_bytes_per_sample=max(raw, 1),
            bytes_variation=_variation(profile.bytes_out[:, done]),
            cpu_variation=_variation(profile.cpu_us[:, split.offline_stages + 1 :].sum(axis=1)),
            decompress_us=0.0,
            online_us=float(online_us.mean()),
            build_cpu_us=0.0 if in_source else offline_us,
            rows_per_sample=float(profile.rows_out[:, done].mean()),
            executors=_executors(pipeline, split, options),
            read_share=profile.read_share(done),
        )
        if stratified:
            plain = replace(
                plain,
                bytes_residual=_residual(profile.bytes_out[:, done], profile.bytes_out[:, 0]),
                cpu_residual=_residual(online_us, profile.bytes_out[:, 0]),
            )
        if in_source and pipeline.origin:
            original = replace(plain, split=ORIGINAL, ordinal=-1, offline_stages=-2)
            records.append(replace(original, executors="dataloader"))
        if split.name not in options.splits:
            continue
        tried = [codec for codec in options.codecs if codec == "none" or (done, codec) in codecs]
        for codec in tried if tried and not in_source else ["none"]:
            per_byte = codecs.get((done, codec), _UNCHANGED)
            stored, compress_us, decompress_us = (raw * per_byte).tolist()
            sized = replace(plain, codec=codec, bytes_per_sample=max(stored, 1))
            decompress_us *= plain.read_share
            build_us = plain.build_cpu_us + compress_us
            records.append(replace(sized, decompress_us=decompress_us, build_cpu_us=build_us))
    return records
