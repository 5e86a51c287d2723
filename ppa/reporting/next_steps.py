"""What to type next."""

import math
import shlex
from pathlib import Path

from ppa.results.database import db_flag


def format_load_call(spec: str, data: str | None, swap: bool) -> str:
    given = [repr(spec), *[f"data={data!r}"] * bool(data), *["swap=False"] * (not swap)]
    return f"ppa.load({', '.join(given)})"


def format_recommend_command(target: float, db: Path) -> str:
    return shlex.join(["ppa", "recommend", "--target", str(math.ceil(target)), *db_flag(db)])
