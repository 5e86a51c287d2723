"""The specs of the example pipelines that come with ppa."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def bundled_spec_text(name: str) -> str:
    """The spec's text. A wheel has the folder inside the package, and a checkout beside it."""
    inside = _PACKAGE / "pipelines"
    folder = inside if inside.is_dir() else _PACKAGE.parent / "pipelines"
    return (folder / f"{name}.yaml").read_text(encoding="utf-8")


def bundled_stages(name: str) -> str:
    """The spec's text from its key `stages` on."""
    return "stages:" + bundled_spec_text(name).partition("\nstages:")[2]
