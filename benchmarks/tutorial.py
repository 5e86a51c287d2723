"""The tutorial's job before and after it follows the advice, as `ppa watch` sees it."""

import contextlib
import functools
import runpy
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from common import ROOT, arguments, interleave, jpegs_in, paired, save, spread

import ppa


def run(line: str) -> None:
    words = [sys.executable if it == "python" else it for it in shlex.split(line)]
    subprocess.run([sys.executable, "-m", *words], check=True, capture_output=True)


def link_by_class(files: list[Path], folder: Path) -> None:
    for file in files:  # its name starts with its class
        (own := folder / file.name.partition("_")[0]).mkdir(parents=True, exist_ok=True)
        (own / file.name).symlink_to(file)


def main() -> None:
    args, waits = arguments(__doc__, "tutorial").parse_args(), defaultdict(list)
    files, out = jpegs_in(args.data.resolve()), args.out.resolve()

    def rate(name: str, script: str, _: int) -> float:
        Path("train.py").write_text(script)
        pace = ppa.watch([sys.executable, "train.py"], quiet=True).diagnosis.pace
        waits[name].append(pace.data_share)
        return pace.samples_per_s

    with tempfile.TemporaryDirectory(dir=args.scratch) as folder, contextlib.chdir(folder):
        link_by_class(files, Path("photos"))
        before, after = runpy.run_path(str(ROOT / "tests/tutorial.py"))["walk"](Path(), run)
        scripts = {"before": before, "after": after, "again": after}
        contenders = {name: functools.partial(rate, name, it) for name, it in scripts.items()}
        rates, split = interleave(contenders, range(args.rounds)), ppa.Store("store").strategy.split
    jobs = {it: {"samples_per_s": spread(rates[it]), "waits": spread(waits[it])} for it in rates}
    gain, control = paired(rates["after"], rates["before"]), paired(rates["again"], rates["after"])
    save(out, {"split": split, "gain": gain, "control": control, "jobs": jobs})


if __name__ == "__main__":
    main()
