"""Messages have flags on the command line, arguments in Python, and keys for a spec."""

import ast
import inspect
import pickle
import re

import pytest
import typer.main

import ppa
from conftest import ROOT, pipeline_on
from planted import plant
from ppa import wording
from ppa.cli.main import app, run_command
from ppa.pipeline.definitions import SOURCES, is_built_in, registered_ops
from ppa.reporting.summary import summarize_advice
from ppa.results.records import Finding
from ppa.wording import HOLE, spell, translate

COMMANDS = typer.main.get_command(app).commands
FLAGS = {it: p for own in COMMANDS.values() for p in own.params for it in p.opts if it[:2] == "--"}
FUNCTIONS = [it for name in ppa.__all__ if name.islower() and callable(it := getattr(ppa, name))]
ARGUMENTS = {name for it in (*FUNCTIONS, ppa.Loader) for name in inspect.signature(it).parameters}
SPELLERS = re.compile(
    r"spell|parse_|counts|refuse_if_read_only|require_int|unknown_name_text|shlex\.join"
)
NO_COMMAND_REACHES = re.compile(r"pytorch/(?!from_torch)|tune|tuning")
BUILD_COMMANDS = {
    "summary.py",
    "calibration.py",
    "database.py",
    "diagnosis.py",
    "resource_forecast.py",
}
"""These collect flags before they give them to `spell_command`."""


@pytest.fixture(scope="module")
def strings():
    """Each string outside `cli/`: its file, its text, and the functions that it is given to."""
    found = []
    for path in (ROOT / "ppa").rglob("*.py"):
        if path.parent.name == "cli" or path.name == "wording.py":
            continue
        tree, calls = ast.parse(path.read_text()), {}
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            function = ast.unparse(call.func)
            for node in ast.walk(call):
                calls[node] = f"{calls.get(node, '')} {function}"
        for node, text in wording.strings_in(tree):
            if not wording.OTHER_PROGRAMS.search(text) and text != "ppa check --show":
                found.append((path.relative_to(ROOT / "ppa"), text, calls.get(node, "")))
    assert len(found) > 5000
    return found


@pytest.fixture
def on_command_line(monkeypatch):
    monkeypatch.setattr(wording.audience, "on_command_line", True)


def flags_in(text):
    return re.findall(r"(?<![\w-])(?<!var\()--[a-z][a-z-]*", text)


def filled(text):
    return text.replace(HOLE, "7")


def test_every_flag_in_a_message_exists_and_has_a_python_argument(strings):
    used = {flag for _, text, _ in strings for flag in flags_in(text)}
    assert len(used) > 50
    assert used - set(FLAGS) == set(), "another program's flags belong in OTHER_PROGRAMS"
    for flag in used:
        name, is_set = re.search(r"(\w+)(=?)\w*`?$", spell(flag)).groups()
        assert name in ARGUMENTS, f"{flag} belongs in ARGUMENTS"
        assert bool(is_set) == FLAGS[flag].is_flag, f"{flag} belongs in SWITCHES"


def test_no_message_gives_a_python_caller_a_flag_or_a_command(strings):
    command = re.compile(rf"(^|[:`] ?)ppa ({'|'.join(COMMANDS)})\b")
    slipped = []
    for path, text, calls in strings:
        if SPELLERS.search(calls) or (text in FLAGS and path.name in BUILD_COMMANDS):
            continue
        is_warning = re.search(r"\bwarn|\bprint$", calls) and "translate" not in calls
        said = filled(text) if is_warning else translate(filled(text))
        if (flags_in(said) or command.search(said)) and path.name != "winners.py":
            slipped.append(f"{path}: {said}")
    assert not slipped, f"put a command in backticks, and `spell` a lone flag or warning: {slipped}"


def test_no_flag_is_formatted_into_a_message_unspelt():
    raw = [path.name for path in (ROOT / "ppa").rglob("*.py") if "{flag}" in path.read_text()]
    assert raw == ["wording.py"], "write {spell(flag)}"


def test_no_message_gives_a_command_an_argument_without_saying_whose(strings, on_command_line):
    argument = re.compile(rf"(?<![\w.(-])({'|'.join(ARGUMENTS)})=")
    messages = [
        (path, translate(filled(text)))
        for path, text, _ in strings
        if argument.search(text)
        and wording.is_sentence(text.replace("=", ""))
        and " " in text
        and not NO_COMMAND_REACHES.search(str(path))
    ]
    assert len(messages) > 5
    says_whose = re.compile(r"ppa\.\w|DataLoader|^\w+\(|packed=0")
    slipped = [it for it in messages if argument.search(it[1]) and not says_whose.search(it[1])]
    assert not slipped, f"name the function that takes it, or add it to _KEYWORD: {slipped}"


def test_no_message_gives_a_python_caller_yaml_or_a_spec_python(strings, monkeypatch):
    declared = filter(is_built_in, {**registered_ops(), **SOURCES}.values())
    options = "|".join({name for it in declared for name in it.model_fields})
    as_yaml = re.compile(rf"[a-z\0] \(?({options}): (true|false|\[|[a-z]\w*[.,]( |$))")
    messages = [(path, text) for path, text, _ in strings if as_yaml.search(text)]
    assert len(messages) > 15
    assert [it for it in messages if as_yaml.search(translate(filled(it[1])))] == []

    monkeypatch.setattr(wording.audience, "has_spec", True)
    classes = [
        it.__name__ for it in registered_ops().values() if re.match(r"\w+[A-Z]", it.__name__)
    ]
    as_python = re.compile(rf" (({options})=|({'|'.join(classes)})\b)")
    of_specs = [it for it in strings if it[0].parts[0] in ("ops", "sources", "pipeline")]
    others = ("page", "timm_config", "policies", "tables/csv_rows")  # HTML, timm's names, SQL
    slipped = [
        (path, text)
        for path, text, _ in of_specs
        if as_python.search(text) and not any(name in str(path) for name in others)
    ]
    assert slipped == []


@pytest.mark.parametrize("caller", ["python", "command line"])
@pytest.mark.parametrize("name", ["--split", "a --overwrite b", "`ppa build`", "swap=False"])
def test_what_is_formatted_into_a_message_is_never_rewritten(strings, caller, name, monkeypatch):
    monkeypatch.setattr(wording.audience, "on_command_line", caller != "python")
    reworded = [text for _, text, _ in strings if wording.is_sentence(text) and spell(text) != text]
    assert len(reworded) > 8
    for text in (it for it in reworded if f"exif: {HOLE}" not in it):  # that value is ppa's own
        said = translate(text.replace(HOLE, name))
        assert said == spell(text).replace(HOLE, name) == translate(said)


def test_one_fault_is_told_to_each_caller_in_their_own_words(pipeline, tmp_path, capfd):
    ppa.build(pipeline, "--split", split="packed", quiet=True)
    with pytest.raises(ppa.StoreError) as raised:
        ppa.build(pipeline, "--split", split="resize", quiet=True)
    sent = pickle.loads(pickle.dumps(raised.value))
    assert re.search(r"--split holds a store .* or pass overwrite=True\.$", str(sent))

    (tmp_path / "s.yaml").write_text(
        f"source: {{path: {pipeline.source.path}}}\nstages: [decode_image]"
    )
    assert run_command(["build", "s.yaml", "--out=--split", "--split", "decode_image"]) == 2
    assert re.search(r"--split holds a store .* or pass --overwrite\.$", capfd.readouterr().err)


def test_a_command_is_told_where_an_argument_without_a_flag_goes(on_command_line):
    from ppa.pytorch.from_torch.untransformed import unsplittable

    assert "to ppa.from_torch, in the function that makes the" in str(unsplittable(3, "differs"))


def test_an_option_is_spelt_as_the_pipeline_was_written(photos, tmp_path):
    with pytest.raises(ppa.SpecError, match="not None"):
        pipeline_on(photos, [{"random_flip": {"p": None}}])
    with pytest.raises(ppa.SpecError, match='Give dtype="int32"'):
        pipeline_on(photos, [ppa.DecodeMask(fill=300, dtype="uint8", field="image")])
    for stage, expected in [
        ("random_flip: {p: null}", "not null"),
        ("decode_mask: {fill: 300, dtype: uint8, field: image}", "Give dtype: int32"),
    ]:
        (tmp_path / "s.yaml").write_text(f"source: {{path: {photos}}}\nstages: [{stage}]")
        with pytest.raises(ppa.SpecError, match=expected):
            ppa.load("s.yaml")


def test_a_saved_finding_is_read_in_the_readers_words(tmp_path, capfd):
    noisy = Finding("noise", "fired", "Noisy.", "Stop other work, or raise --budget.")
    run = plant(tmp_path / "ppa.duckdb", more=[noisy])
    assert "raise `budget`." in next(it for it in run.findings if it.rule == "noise").remedy
    assert "raise `budget`." in ppa.report(run).path.read_text()
    assert not any(map(flags_in, summarize_advice(ppa.recommend(run)).next_steps))
    assert run_command(["report"]) == 0
    assert "raise --budget." in (tmp_path / "report.html").read_text()


def test_a_suggested_command_is_a_call_that_does_the_same(photos, tmp_path):
    (tmp_path / "it's.yaml").write_text("source: {path: nowhere}\nstages: [decode_image]")
    words = ["ppa", "build", "it's.yaml", "--data", str(photos), "--out", "--split"]
    call = wording.spell_command(*words, "--split", "packed", "--overwrite", "--no-swap")
    store = eval(call, {"ppa": ppa})
    assert (len(store), store.strategy.split, store.path.name) == (24, "packed", "--split")
