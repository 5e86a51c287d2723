"""Arguments, paths and host names that are not UTF-8 never spoil the results file."""

import json
import os
import platform
import shutil
from pathlib import Path

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppa
from conftest import ROOT
from ppa.results import database, schema
from ppa.results.spool import RowSpool
from ppa.results.utf8 import escape_non_utf8_json, unescape_non_utf8_json
from training_jobs import rows

CAFE = os.fsdecode(b"caf\xe9")
AWKWARD = st.lists(
    st.sampled_from(["\\", '"', "u", "é", "😀", "\0", "\1", "\2", "\udce9", "\udc80", "\ud83d "])
).map("".join)


@pytest.fixture(scope="module")
def memory():
    with database.connect_in_memory() as connection:
        schema.migrate(connection, up_to=4)
        yield connection


@given(AWKWARD)
def test_json_is_made_valid_alike_in_python_and_by_the_migration(memory, text):
    stored = escape_non_utf8_json(given := json.dumps({"a": text}))
    macro = schema.MIGRATIONS[4].partition("UPDATE")[0].replace("CREATE", "CREATE OR REPLACE")
    memory.execute(macro)
    found = memory.execute("SELECT $1 ->> 'a', spelled_out($2)", [stored, given]).fetchone()
    assert found == (text.encode(errors="backslashreplace").decode(), stored)


@given(st.binary())
def test_a_path_in_json_comes_back_as_it_was(name):
    given = json.dumps(os.fsdecode(name))
    assert unescape_non_utf8_json(escape_non_utf8_json(given)) == given


def test_a_watched_command_spoils_neither_its_run_nor_later_ones():
    odd = ppa.watch(["true", CAFE, f"{CAFE}.py"], node=CAFE, quiet=True)
    clean = ppa.watch(["true"], quiet=True)
    assert odd.diagnosis.about.name == r"caf\udce9.py"
    assert ppa.diagnose().run_id == clean.run_id
    assert rows("SELECT options ->> 'command', host FROM runs ORDER BY started_at")[0] == (
        r"true 'caf\udce9' 'caf\udce9.py'",
        r"caf\udce9",
    )
    ppa.report(odd.run_id, out="report.html")
    assert r"caf\udce9" in Path("report.html").read_text()


def test_a_profile_keeps_a_path_that_leads_to_its_folder(pipeline, monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: CAFE)
    os.mkdir(CAFE)
    run = ppa.profile(pipeline, budget="1s", splits="packed", scratch=CAFE, quiet=True)
    assert rows("SELECT json_valid(spec) AND json_valid(options) FROM runs") == [(True,)]
    assert os.path.samefile(run.options["scratch"], CAFE)


def test_a_trace_with_such_names_is_saved():
    event = {"ph": "X", "cat": "cpu_op", "dur": 9, "pid": CAFE, "tid": CAFE}
    names = ["ProfilerStep#1", CAFE, "ProfilerStep#2"]
    events = [event | {"name": name, "ts": 10 * n} for n, name in enumerate(names)]
    Path(f"{CAFE}.json").write_text(json.dumps(events))
    ppa.trace(f"{CAFE}.json")
    assert ppa.diagnose().traces[0]["file"].endswith(r"caf\udce9.json")


@pytest.mark.parametrize("through", ["the file", "its spool", "an import"])
def test_a_released_file_that_has_such_a_run_opens_whole(tmp_path, through):
    db = tmp_path / "ppa.duckdb"
    shutil.copyfile(ROOT / "tests" / "fixtures" / "0.1" / "results.duckdb", db)
    expected, runs = ppa.diagnose().to_dict(), rows("SELECT count(*) FROM runs")
    with duckdb.connect(db) as connection:
        (row,) = connection.sql("FROM _runs WHERE kind = 'watch'").to_arrow_table().to_pylist()
        row["options"] = json.dumps(json.loads(row["options"]) | {"command": CAFE})
        if through == "its spool":
            RowSpool(db).add([("_runs", row | {"started_at": str(row["started_at"])})])
        else:
            connection.execute(
                "UPDATE _runs SET options = ? WHERE kind = 'watch'", [row["options"]]
            )
    if through == "an import":
        ppa.import_(db.rename("theirs.duckdb"))
    for _ in range(2):
        assert ppa.diagnose().to_dict() == expected
        assert rows("SELECT count(*) FROM runs") == runs
        assert (r"caf\udce9",) in rows("SELECT options ->> 'command' FROM runs")
        ppa.sql("SELECT 1", write=True)


def test_a_results_file_at_such_a_path_is_refused_before_any_work():
    os.mkdir(CAFE)
    with pytest.raises(ppa.InputError, match=r"caf\\udce9/ppa.duckdb is a path that is not UTF-8"):
        ppa.watch(["touch", "started"], db=f"{CAFE}/ppa.duckdb")
    assert (os.listdir(), os.listdir(CAFE)) == ([CAFE], [])
