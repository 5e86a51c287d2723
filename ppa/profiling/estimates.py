"""What each stage costs, and what each split would store under each codec."""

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


def stage_records(pipeline: Pipeline, survey: StageProfile) -> list[StageRecord]:
    """A type that the spec settles shows which axes vary. For others, an example stands in."""
    records = []
    for ordinal, cost in enumerate(survey.costs(pipeline)):
        kinds = pipeline.fields(ordinal).values()
        output = cost.output if any(kind.guessed for kind in kinds) else ", ".join(map(str, kinds))
        variation = _variation(survey.cpu_us[:, ordinal])
        records.append(StageRecord(ordinal, *cost._replace(output=output), variation))
    return records


def _variation(values: NDArray[np.float64]) -> float:
    return float(values.std() / values.mean()) if values.any() else 0.0


def _executors(pipeline: Pipeline, split: Split, options: ProfileOptions) -> str:
    """Those worth timing at this split, with the plainest first."""
    start, starts_workers = split.offline_stages, pipeline.origin and pipeline.origin.worker_init
    if options.inline:  # the executor of processes then starts none
        return "processes" if starts_workers or pipeline.runs_users_code(start) else "threads"
    in_processes = starts_workers or pipeline.barring_threads(start)
    possible = ["processes"] if in_processes else ["threads", "processes"]
    kinds = pipeline.fields().values()
    ragged = any(pipeline.inspection.ragged.values() if pipeline.inspection else ()) or any(
        k.ragged_axes for k in kinds if not k.guessed
    )
    collatable = not ragged or bool(pipeline.origin and pipeline.origin.collate)
    possible += ["dataloader"] * (collatable and not pipeline.recounting(start))
    if options.executors:
        return ",".join([name for name in possible if name in options.executors] or possible[:1])
    contended = options.cores >= _MANY_CORES or any(s.holds_gil for s in pipeline.between(start))
    return ",".join(possible[: 1 + (contended and possible[0] == "threads" and options.cores > 1)])


def split_records(
    pipeline: Pipeline, options: ProfileOptions, survey: StageProfile, squeezed: CodecCosts
) -> list[SplitRecord]:
    records = []
    for ordinal, split in enumerate(splits_of(pipeline)):
        done, in_source = max(split.offline_stages, 0), split.name == NONE
        raw = survey.source_bytes if in_source else float(survey.bytes_out[:, done].mean())
        offline_us = float(survey.cpu_us[:, : done + 1].sum(axis=1).mean())
        plain = SplitRecord(
            split=split.name,
            codec="none",
            ordinal=ordinal,
            offline_stages=split.offline_stages,
            eligible=split.objection is None,
            reason=split.objection,
            bytes_per_sample=max(raw, 1),
            raw_bytes_per_sample=max(raw, 1),
            bytes_variation=_variation(survey.bytes_out[:, done]),
            cpu_variation=_variation(survey.cpu_us[:, split.offline_stages + 1 :].sum(axis=1)),
            decompress_us=0.0,
            online_us=float(
                survey.cpu_us[:, max(split.offline_stages + 1, 0) :].sum(axis=1).mean()
            ),
            build_cpu_us=0.0 if in_source else offline_us,
            rows_per_sample=float(survey.rows_out[:, done].mean()),
            executors=_executors(pipeline, split, options),
        )
        if in_source and pipeline.origin:
            own = {
                "split": ORIGINAL,
                "ordinal": -1,
                "offline_stages": -2,
                "executors": "dataloader",
            }
            records.append(replace(plain, **own))  # type: ignore[arg-type]
        if split.name not in options.splits:
            continue
        tried = [codec for codec in options.codecs if codec == "none" or (done, codec) in squeezed]
        for codec in tried if tried and not in_source else ["none"]:
            stored, compress_us, decompress_us = (
                raw * squeezed.get((done, codec), _UNCHANGED)
            ).tolist()
            records.append(
                replace(
                    plain, codec=codec, bytes_per_sample=max(stored, 1),
                    decompress_us=decompress_us, build_cpu_us=plain.build_cpu_us + compress_us,
                )
            )  # fmt: skip
    return records
