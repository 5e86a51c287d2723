"""Measuring how much Pillow-SIMD, kept in a side folder, would speed up stages that use PIL."""

import contextlib
import os
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import FrameType

import numpy as np
import PIL
from numpy.typing import NDArray

from ppa.engine.stage_profile import StageTimer
from ppa.errors import Error
from ppa.pipeline.pipeline import Pipeline
from ppa.profiling.process import MeasuringProcess
from ppa.results.records import Finding, StageRecord
from ppa.sources.listing import SourceListing
from ppa.units import format_number

ROUNDS, _SAMPLES = 5, 16
_WORTH_IT = 1.1
_RULE = "pillow_simd"


def _side_folder() -> Path:
    return Path(os.environ.get("PPA_PILLOW_SIMD") or "~/.cache/ppa/pillow-simd").expanduser()


def _simd_version() -> str | None:
    """Pillow-SIMD's version, if that is this process's PIL."""
    return PIL.__version__ if ".post" in PIL.__version__ else None


def _stages_using_pil(pipeline: Pipeline, sample: SourceListing) -> set[int]:
    """The ordinals of the stages that call into PIL, on the first few samples."""
    timer, found, calls = StageTimer(pipeline, sample), set(), list[bool]()

    def watch(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and str(frame.f_globals.get("__name__")).startswith("PIL."):
            calls.append(True)

    sys.setprofile(watch)
    try:
        for position in range(min(len(sample), 4)):
            for ordinal, _ in enumerate(timer.steps(position)):
                if calls:
                    found.add(ordinal)
                calls.clear()
    finally:
        sys.setprofile(None)
    return found


def _stage_times_ns(pipeline: Pipeline, sample: SourceListing) -> NDArray[np.int64]:
    timer = StageTimer(pipeline, sample)
    list(timer.steps(0))  # a new process has much to load
    rows = [[ns for ns, _ in timer.steps(position)] for position in range(len(sample))]
    return np.array(np.sum(rows, axis=0) + 1)


def _time_ratios(stock: MeasuringProcess, sample: SourceListing, seconds: float) -> list[float]:
    """Each stage's time with Pillow-SIMD ÷ its time without, from paired rounds."""
    pipeline = stock.pipeline
    with contextlib.closing(MeasuringProcess(pipeline, first_on_path=_side_folder())) as simd:
        if not simd.call(_simd_version):
            raise Error("the PIL there is not Pillow-SIMD")
        started, first = time.monotonic(), sample.take(np.arange(1))
        stock.run_stages(_stage_times_ns, pipeline, first)
        count = seconds / (2 * ROUNDS) / (time.monotonic() - started)
        few = sample.take(np.arange(int(np.clip(count, 1, min(_SAMPLES, len(sample))))))
        rounds = []
        for _ in range(ROUNDS):
            with_simd = simd.run_stages(_stage_times_ns, pipeline, few)
            rounds.append(with_simd / stock.run_stages(_stage_times_ns, pipeline, few))
        return list(np.median(rounds, axis=0))


def compare_with_pillow(
    stock: MeasuringProcess, sample: SourceListing, stages: list[StageRecord], seconds: float
) -> tuple[list[StageRecord], Finding]:
    """The stages with their `pillow_simd_us`, and a finding on whether the change is worth it."""
    if version := _simd_version():
        return stages, Finding(_RULE, "passed", f"Pillow-SIMD {version} is in use.")
    if not (users := stock.run_stages(_stages_using_pil, stock.pipeline, sample)):
        return stages, Finding(_RULE, "not_applicable", "No stage uses PIL.")
    folder = shlex.quote(str(_side_folder()))
    install = f'CC="cc -mavx2" pip install --no-deps --upgrade --target {folder} pillow-simd'
    if not (_side_folder() / "PIL").is_dir():
        names = ", ".join(stages[ordinal].stage for ordinal in sorted(users))
        message = f"Pillow-SIMD may speed up {names}."
        return stages, Finding(_RULE, "not_applicable", message, f"To have it timed: {install}")
    try:
        ratios = _time_ratios(stock, sample, seconds)
    except Exception as error:  # a broken side folder must not end the profile
        message = f"Pillow-SIMD in {folder} could not be timed: {error}".rstrip(".")
        return stages, Finding(_RULE, "fired", f"{message}.", f"To build it again: {install}")

    stages = [
        replace(it, pillow_simd_us=it.cpu_us * ratios[n]) if n in users else it
        for n, it in enumerate(stages)
    ]
    gain = sum(it.cpu_us for it in stages) / sum(it.pillow_simd_us or it.cpu_us for it in stages)
    each = "; ".join(
        f"{it.stage} from {format_number(it.cpu_us)} to {format_number(it.pillow_simd_us)} µs"
        for it in stages
        if it.pillow_simd_us
    )
    message = f"Pillow-SIMD would take {each}: {gain:.2f}× as fast over all stages."
    if gain < _WORTH_IT:
        return stages, Finding(_RULE, "passed", message, "It is not worth a change.")
    return stages, Finding(_RULE, "fired", message, f"To use it, set PYTHONPATH={folder}.")
