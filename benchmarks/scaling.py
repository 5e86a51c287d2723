"""Five networks on one and two ranks, and how well the second is predicted without running it."""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import arguments, log, paired, save, spread

import ppa
from ppa.jobs.ranks.task import UPDATE_METHODS
from ppa.jobs.scaling.measurements import ScalingMeasurements

BATCH_SIZES = {"lenet": 256, "alexnet": 4, "googlenet": 4, "inception_v3": 2, "resnet50": 4}
NO_INTERFERENCE = {"contention": 0.0, "spread": 0.0}


def predicted_ms(measured: ScalingMeasurements, alone: dict[str, Any]) -> float:
    """What `scale` would give for two ranks, from one trial of one rank and its round's probe."""
    options = replace(measured.options, ranks=(1, 2), methods=(alone["method"],), most_ranks=1)
    links = [it for it in measured.links if it["round"] == alone["round"]]
    _, two = replace(measured, options=options, trials=[alone], links=links).rows()
    return two["step_ms"]


def network(name: str, rounds: int, db: Path) -> dict[str, Any]:
    ranks = 1, 2, 1024  # `scale` times ranks side by side only if it has some to predict
    options = {"scaling": "weak", "duration": "0.5s", "db": db, "quiet": True}
    found = ppa.scale(name, ranks=ranks, batch_sizes=BATCH_SIZES[name], rounds=rounds, **options)
    measured = found.measurements

    def trials(ranks: int, method: str) -> list[dict[str, Any]]:
        return [it for it in measured.trials if (it["ranks"], it["method"]) == (ranks, method)]

    def predicted_to_measured(changes: dict[str, float]) -> dict[str, Any]:
        return {
            method: paired(
                [predicted_ms(measured, it | changes) for it in trials(1, method)],
                [it["step_ms"] for it in trials(2, method)],
            )
            for method in UPDATE_METHODS
        }

    ratios = predicted_to_measured({})
    log(f"{name}: { {method: round(it['median'], 3) for method, it in ratios.items()} }")
    return {
        "gradient_bytes": measured.gradient_bytes,
        "rows": [row for row in found.rows if row["basis"] == "measured"],
        "predicted_to_measured": ratios,
        "without_interference": predicted_to_measured(NO_INTERFERENCE),
        "interference": {
            key: statistics.median(it[key] for it in measured.trials if it["ranks"] == 1)
            for key in NO_INTERFERENCE
        },
        # On one rank, both methods run the same forward and backward pass.
        "control": paired(
            *([it["compute_ms"] for it in trials(1, method)] for method in UPDATE_METHODS)
        ),
    }


def summary(networks: dict[str, Any], key: str) -> dict[str, Any]:
    ratios = [it["median"] for each in networks.values() for it in each[key].values()]
    errors = [abs(it - 1) for it in ratios]
    found = {"median_error": statistics.median(errors), "worst_error": max(errors)}
    return found | {"ratio": spread(ratios)}


def main() -> None:
    parser = arguments(__doc__, "scaling", data=None)
    parser.add_argument("--networks", nargs="+", choices=BATCH_SIZES, default=BATCH_SIZES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        networks = {name: network(name, args.rounds, Path(folder, "db")) for name in args.networks}
    bare = {"without_interference": summary(networks, "without_interference")}
    save(args.out, summary(networks, "predicted_to_measured") | bare | {"networks": networks})


if __name__ == "__main__":
    main()
