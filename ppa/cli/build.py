from typing import Annotated

import typer

import ppa
from ppa.cli.shared import (
    AllowFrozenOption,
    DataOption,
    DbOption,
    JsonOption,
    NoSwapOption,
    SpecArgument,
    option,
    print_json,
)
from ppa.reporting.console import make_console, print_line

EXAMPLES = [
    "ppa build pipelines/images.yaml --data photos --out store --split resize",
    "ppa build spec.yaml --out s3://bucket/store --ray auto",
]


def command(
    spec: SpecArgument,
    out: Annotated[str, option("DIR|URL", "The store's folder.")],
    data: DataOption = None,
    no_swap: NoSwapOption = False,
    split: Annotated[
        str | None,
        option("SPLIT", "A split, or a mix such as packed=0.4,resize=0.6; else the latest advice."),
    ] = None,
    rewrites: Annotated[
        str | None, option("A+B", "Inexact ones for that split, such as cap256+jpeg90.")
    ] = None,
    codec: Annotated[str | None, option("NAME", "none, lz4, zstd or gzip.")] = None,
    shard_size: Annotated[
        str | None, option("SIZE", "About how large a shard is; else 256MiB.")
    ] = None,
    shuffle: Annotated[
        str | None, option("MODE", "full or block: what a Loader does by default.")
    ] = None,
    workers: Annotated[str | None, option("N", "How many build; else one for each core.")] = None,
    on_error: Annotated[
        str, option("fail|skip", "What to do with a sample that a stage fails on.")
    ] = "fail",
    max_rejects: Annotated[
        str | None, option("N", "The most to skip, or a share such as 5%; else 1%, or 10.")
    ] = None,
    allow_frozen: AllowFrozenOption = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Build every sample anew, over any store there.")
    ] = False,
    allow_drop: Annotated[
        bool, typer.Option("--allow-drop", help="Let an update remove over a tenth of the store.")
    ] = False,
    ray: Annotated[
        str | None, option("ADDRESS", "Build on this Ray cluster; local starts one.")
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the offline stages over the whole source, and store their output. It resumes."""
    from ppa.reporting.next_steps import format_load_call
    from ppa.reporting.stores import build_json, print_build

    store = ppa.build(
        ppa.load(spec, data, swap=not no_swap), out, split=split, rewrites=rewrites, codec=codec,
        shard_size=shard_size, shuffle=shuffle, workers=workers, on_error=on_error,
        max_rejects=max_rejects, allow_frozen=allow_frozen, overwrite=overwrite,
        allow_drop=allow_drop, ray=ray, db=db,
    )  # fmt: skip
    if as_json:
        print_json(build_json(store))
        return
    print_build(terminal := make_console(), store, out)
    print_line(
        terminal,
        f"Next: ppa.Loader({format_load_call(str(spec), data, not no_swap)}, store={out!r})",
    )
