"""Kernel models on recorded V100 and T4 timings, and a V100 forecast against a recorded job."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import arguments, error_summary, log, save

import ppa
from ppa.jobs.forecast.kernels.kernel_model import KernelModel, KernelTiming, median_timings
from ppa.jobs.forecast.kernels.timing_tables import TABLE_OPERATORS, read_timing_table


def tested(seen: list[KernelTiming], unseen: list[KernelTiming]) -> dict[str, Any]:
    model, works = KernelModel.fit(seen, with_call=True), [it.work for it in unseen]
    us, places = np.array([it[1:] for it in unseen]).T
    predicted = model.timed_us(works)
    found = {
        "rows": [len(seen), len(unseen)],
        "from_the_shape": error_summary((predicted + model.drift_us / 2) / us - 1),
        "roofline_alone": error_summary((model.roofline.us(works) + model.drift_us / 2) / us - 1),
    }
    if model.drift_us:
        with_place = error_summary((predicted + model.drift_us * places) / us - 1)
        found |= {"drift_us": model.drift_us, "with_the_rows_place": with_place}
    return found


def splits(timings: list[KernelTiming]) -> dict[str, Any]:
    shuffled = [timings[it] for it in np.random.default_rng(2026).permutation(len(timings))]
    by_size, fifth = sorted(timings, key=lambda it: it.work.flops), len(timings) // 5
    return {
        "a_random_fifth": tested(shuffled[fifth:], shuffled[:fifth]),
        "the_larger_half": tested(by_size[: len(timings) // 2], by_size[len(timings) // 2 :]),
    }


def resnet50(data: Path, folder: Path) -> dict[str, Any]:
    """The trace is of batches of 32 on another V100, and no part of the profile."""
    out, db = folder / "v100.json", folder / "db"
    ppa.calibrate(
        *sorted((data / "kernels").glob("*.csv.gz")), device="V100", out=out, db=db, quiet=True
    )
    made = ppa.forecast("resnet50", batch_size=32, device_profile=out, db=db)
    ppa.trace(*(data / "traces").glob("resnet50-v100-workers0*"), db=db, quiet=True)
    (seen,) = ppa.sql("SELECT compute_ms / steps AS ms FROM traces", db=db).to_pylist()
    kept = ("active_ms", "step_ms", "low_ms", "high_ms", "fallback_share")
    return {"recorded_kernels_ms": seen["ms"], **{key: getattr(made, key) for key in kept}}


def main() -> None:
    args = arguments(__doc__, "kernels", data="the folder of kernels/ and traces/").parse_args()
    tables: dict[str, Any] = {}
    for operator in TABLE_OPERATORS:
        for device, timings in read_timing_table(
            args.data / "kernels" / f"{operator}.csv.gz"
        ).items():
            tables[name := f"{operator} on {device}"] = found = splits(median_timings(timings))
            log(f"{name}: {json.dumps(found['a_random_fifth']['from_the_shape'])}")
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        save(args.out, {"tables": tables, "resnet50_on_a_v100": resnet50(args.data, Path(folder))})


if __name__ == "__main__":
    main()
