"""What each inexact rewrite gains and loses, against its own split left exact."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import PIPELINES, arguments, interleave, log, paired, plain_loop, save

import ppa

SECONDS = 1.0


def compare(name: str, data: Path, scratch: Path, rounds: int) -> dict[str, Any]:
    pipeline = ppa.load(PIPELINES[name], data)
    run = ppa.profile(
        pipeline,
        allow_lossy=True,
        codecs="none",
        cache="warm",
        workers=2,
        budget="30s",
        scratch=scratch,
        db=scratch / "results.duckdb",
        quiet=True,
    )
    lossy = [it for it in ppa.recommend(run).candidates if it.rewrites and it.eligible]
    inexact = [ppa.Strategy.at(it.split, rewrites=it.rewrites) for it in lossy]
    exact = list(dict.fromkeys(replace(it, rewrites="") for it in inexact))
    stores = {
        it.strategy_id: ppa.build(pipeline, scratch / f"{name}{number}", strategy=it, quiet=True)
        for number, it in enumerate(inexact + exact)
    }
    timed = {
        key: functools.partial(plain_loop, ppa.Loader(pipeline, store, workers=2), SECONDS)
        for key, store in stores.items()
    }
    interleave(timed, range(1))
    rates = interleave(timed | {"again": timed[exact[-1].split]}, range(rounds))
    results = {"control": paired(rates["again"], rates[exact[-1].split])}
    for candidate, key in zip(lossy, stores, strict=False):
        results[key] = {
            "speed": paired(rates[key], rates[candidate.split]),
            "bytes": stores[key].bytes_total,
            "exact_bytes": stores[candidate.split].bytes_total,
            "psnr_db": candidate.psnr_db,
            "worst_error": candidate.worst_error,
        }
        log(f"{name} {key}: {results[key]['speed']['median']:.2f}")
    return results


def main() -> None:
    args = arguments(__doc__, "rewrites").parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        found = {name: compare(name, args.data, Path(scratch), args.rounds) for name in PIPELINES}
    save(args.out, {"pipelines": found})


if __name__ == "__main__":
    main()
