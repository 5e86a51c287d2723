"""The commands and Python calls that ppa's output suggests typing next."""

import math
from pathlib import Path

from ppa.results.database import db_flag
from ppa.wording import spell_command


def format_load_call(spec: str, data: str | None, swap: bool) -> str:
    given = [repr(spec)]
    given += [f"data={data!r}"] if data else []
    given += [] if swap else ["swap=False"]
    return f"ppa.load({', '.join(given)})"


def format_recommend_command(target: float, db: Path) -> str:
    return spell_command("ppa", "recommend", "--target", str(math.ceil(target)), *db_flag(db))
