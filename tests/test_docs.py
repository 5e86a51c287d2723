import keyword
import re

import pytest
import typer.main

import ppa
from conftest import ROOT, ok, write_photos
from planted import plant
from ppa.cli.main import app
from ppa.flags import DISK_PRESETS
from ppa.jobs.watch.rules.rule_set import BUILT_IN_RULES, RuleSet, thresholds_of
from ppa.pipeline.definitions import SOURCES, Stage, is_built_in, registered_ops
from ppa.results.records import Finding
from training_jobs import record

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


def page(name):
    return (ROOT / "docs" / "reference" / f"{name}.md").read_text()


def section(name, heading):
    return re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", page(name), re.M | re.S)[1]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_flag_is_documented(name):
    flags = {p.opts[0] for p in COMMANDS[name].params if p.opts[0].startswith("--")}
    assert flags - {"--json", "--db", "--no-swap"} <= set(
        re.findall(r"--[a-z-]+", section("commands", f"ppa {name}"))
    )
    assert f"Example: ppa {name}" in COMMANDS[name].epilog
    assert callable(getattr(ppa, name + "_" * keyword.iskeyword(name)))


def test_every_op_source_and_option_is_documented():
    text = "".join(
        path.read_text() for path in PAGES if path.stem not in ("benchmarks", "code", "CHANGELOG")
    )
    for key, declared in {**registered_ops(), **SOURCES}.items():
        if not is_built_in(declared):  # other tests define ops
            continue
        options = set(declared.model_fields) - set(Stage.model_fields)
        assert [word for word in (key, *options) if f"`{word}`" not in text] == []
    assert all(f"`{preset}`" in section("model", "Disks") for preset in DISK_PRESETS)


@pytest.mark.parametrize("name", BUILT_IN_RULES)
def test_every_rule_is_documented_with_its_thresholds(name):
    listed = re.search(rf"^\| `{name}` \|.*\| (.*) \|$", section("watch", "Rules"), re.M)[1]
    settings = [f"{name}.{key}={value}" for key, value in re.findall(r"`(\w+)` ([^,]+)", listed)]
    defaults = {f"{name}.{key}": it for key, it in thresholds_of(BUILT_IN_RULES[name]).items()}
    assert RuleSet.of(settings=settings).settings == defaults


def test_every_view_and_column_is_documented_and_every_query_runs(tmp_path):
    for _ in range(2):
        plant(
            tmp_path / "ppa.duckdb", rounds=2, more=[Finding("noise", "fired", "Noisy.", "Wait.")]
        )
    record(tmp_path / "ppa.duckdb")
    query = """SELECT table_name, column_name FROM duckdb_columns()
        WHERE NOT internal AND NOT starts_with(table_name, '_') AND column_name != 'run_id'"""
    columns = [tuple(row.values()) for row in ppa.sql(query).to_pylist()]
    assert columns
    assert [pair for pair in columns if f"`{pair[1]}`" not in section("sql", pair[0])] == []
    assert len(blocks(section("sql", "Ten questions"), "sql")) == 10
    assert [query for query in blocks(page("sql"), "sql") if not len(ppa.sql(query))] == []


@pytest.mark.parametrize("name", ["specs", "loader", "stores", "watch"])
def test_the_python_examples_run(name, tmp_path):
    (tmp_path / "pipelines").symlink_to(ROOT / "pipelines")
    ppa.build(
        ppa.load("pipelines/images.yaml", write_photos(tmp_path / "photos", 6)),
        "store",
        split="resize",
    )
    scope = {}
    for code in blocks(page(name), "python"):
        exec(code, scope)
    assert scope.keys() & {"loader", "pipeline", "diagnosis"}


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [it.name for it in PAGES[1:] if f"]({it.relative_to(ROOT)})" not in readme] == []


def test_help_lists_the_main_job_first():
    listed = re.findall(r"^\W ([a-z]+)  ", ok("--help"), re.M)
    assert listed[:4] == ["profile", "recommend", "build", "watch"]
    assert sorted(listed) == sorted(COMMANDS)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = target or path.name
        assert (path.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (path.parent / target).read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_code_map_names_files_that_exist():
    files = [
        path.as_posix()
        for top in ("ppa", "tests", "benchmarks")
        for path in (ROOT / top).rglob("*.py*")
    ]
    named = re.findall(r"`([\w/]+\.pyi?)`", (ROOT / "docs/code.md").read_text())
    assert len(named) > 20
    assert [name for name in named if not any(it.endswith(f"/{name}") for it in files)] == []
