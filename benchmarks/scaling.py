"""Five networks on one and two ranks, and how well the second is predicted from the first."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from common import arguments, log, paired, save

import ppa
from ppa.jobs.ranks.task import UPDATE_METHODS
from ppa.jobs.scaling.communication import NetworkLink, predict_step
from ppa.jobs.scaling.measurements import median_timing

BATCH_SIZES = {"lenet": 256, "alexnet": 4, "googlenet": 4, "inception_v3": 2, "resnet50": 4}


def network(name: str, rounds: int, db: Path) -> dict[str, Any]:
    found = ppa.scale(
        name,
        ranks="1,2",
        batch_sizes=BATCH_SIZES[name],
        scaling="weak",
        rounds=rounds,
        db=db,
        quiet=True,
    )
    measured, size = found.measurements, found.measurements.gradient_bytes

    def trials(ranks: int, method: str) -> list[dict[str, Any]]:
        return [it for it in measured.trials if (it["ranks"], it["method"]) == (ranks, method)]

    def predicted_to_measured(method: str) -> dict[str, Any]:
        """Each round's prediction has only that round's one rank and probe."""
        links = [it for it in measured.links if it["method"] == method]
        links = [
            NetworkLink(it["latency_s"], it["bytes_per_s"], measured.options.on_gpu) for it in links
        ]
        predictions = [
            predict_step(median_timing([alone]), method, 2, size, link).step_ms
            for alone, link in zip(trials(1, method), links, strict=True)
        ]
        return paired(predictions, [it["step_ms"] for it in trials(2, method)])

    ratios = {method: predicted_to_measured(method) for method in UPDATE_METHODS}
    log(f"{name}: { {method: it['median'] for method, it in ratios.items()} }")
    return {
        "gradient_bytes": size,
        "rows": found.rows,
        "predicted_to_measured": ratios,
        # On one rank, both methods run the same forward and backward pass.
        "control": paired(
            *([it["compute_ms"] for it in trials(1, method)] for method in UPDATE_METHODS)
        ),
    }


def main() -> None:
    args = arguments(__doc__, "scaling", data=None).parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        networks = {name: network(name, args.rounds, Path(folder, "db")) for name in BATCH_SIZES}
    ratios = [it for each in networks.values() for it in each["predicted_to_measured"].values()]
    errors = [abs(it["median"] - 1) for it in ratios]
    summary = {"median_error": statistics.median(errors), "worst_error": max(errors)}
    save(args.out, summary | {"networks": networks})


if __name__ == "__main__":
    main()
