"""The `ppa build` command."""

from typing import Annotated, Any

import ppa
from ppa.cli import shared
from ppa.reporting.console import make_console, print_line

EXAMPLES = [
    "ppa build pipelines/images.yaml --data photos --out store --split resize",
    "ppa build spec.yaml --out s3://bucket/store --ray auto",
]


@shared.with_flags_of(ppa.build)
def command(
    spec: shared.SpecArgument,
    out: Annotated[str, shared.option("DIR|URL", "The store's folder.")],
    data: shared.DataOption = None,
    no_swap: shared.NoSwapOption = False,
    *,
    db: shared.DbOption = None,
    as_json: shared.JsonOption = False,
    **options: Any,
) -> None:
    """Run the offline stages over the whole source, and store their output. It resumes."""
    from ppa.reporting.next_steps import format_load_call
    from ppa.reporting.stores import build_json, print_build

    store = ppa.build(ppa.load(spec, data, swap=not no_swap), out, db=db, **options)
    if as_json:
        shared.print_json(build_json(store))
        return
    print_build(terminal := make_console(), store, out)
    load_call = format_load_call(str(spec), data, not no_swap)
    print_line(terminal, f"Next: ppa.Loader({load_call}, store={out!r})")
