"""The results of `recipes.py` as Markdown tables."""

from typing import Any


def _table(rows: dict[str, dict[str, str]], corner: str) -> str:
    header = [corner, *next(iter(rows.values()))]
    lines = [header, ["---"] * len(header), *([f"`{k}`", *it.values()] for k, it in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _rates(found: dict[str, Any]) -> dict[str, str]:
    figures = found["contenders"]
    return {name: f"{it['samples_per_s']['median']:,.0f}" for name, it in figures.items()}


def _summary(found: dict[str, Any]) -> dict[str, str]:
    """A cell is empty if a contender that it needs was left out."""

    def ratio(name: str, against: str | None) -> str:
        pair = found["ratios"].get(f"{name} ÷ {against}")
        return f"{pair['median']:.2f}" if pair else ""

    def memory(name: str) -> str:
        share = found["contenders"].get(name, {}).get("peak_to_dataloader")
        return f"{share:.2f}" if share else ""

    first_use = found["first_use"]
    return {
        "Best split": found["split"] or "",
        "ppa ÷ DataLoader: no store": ratio("ppa_none", "dataloader"),
        "best split": ratio("ppa_best", "dataloader"),
        "The split alone": ratio("dataloader_pixels", "dataloader"),
        "Best peer": found["best_peer"] or "",
        "ppa ÷ it": ratio("ppa_best", found["best_peer"]),
        "Control": ratio("ppa_best_again", "ppa_best"),
        "Peak memory ÷ DataLoader's: no store": memory("ppa_none"),
        "from the store": memory("ppa_best"),
        "Compiling, s": f"{first_use['compiling_s']:.1f}" if first_use else "",
    }


def tables(results: dict[str, dict[str, Any]]) -> str:
    rates = _table({name: _rates(it) for name, it in results.items()}, "Samples/s")
    return rates + "\n\n" + _table({name: _summary(it) for name, it in results.items()}, "Recipe")
