import gc
import io
import json
import shlex
import shutil
import subprocess
import sys

import pyarrow.parquet
import pytest

from conftest import ok, run_ppa, write_photos
from planted import plant
from ppa.cli.main import run_command

CANDIDATE_KEYS = (
    "strategy_id split shares codec workers executor cache samples_per_s low high basis bottleneck "
    "bytes_total build_s eligible reason"
)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("planted") / "ppa.duckdb")


@pytest.fixture
def command_line(planted, capfdbinary):
    """Runs a command in this process, on the planted run, for its status, output and errors."""
    shutil.copy(planted.db, "ppa.duckdb")
    yield lambda *arguments: (run_command(list(arguments)), *capfdbinary.readouterr())
    gc.unfreeze()  # `ppa recommend` expects its process to end
    gc.enable()


@pytest.mark.slow
def test_a_new_user_gets_from_a_folder_to_a_loader_by_following_the_output(tmp_path):
    write_photos(tmp_path / "mes photos [é]", 30)
    assert "30 samples in 3 classes" in ok("init", "mes photos [é]")
    assert "float32 3×224×224" in ok("check", "pipeline.yaml")
    printed = ok(
        "profile", "pipeline.yaml", "--budget", "3s", "--splits", "resize", "--batch-size", 4
    )
    assert printed.splitlines()[1].startswith("Do: store the output of resize")
    build, loader = printed.split("Next:\n")[1].splitlines()
    assert "holds 30 samples at resize" in ok(*shlex.split(build)[1:])
    code = f"import ppa; print(sum(len(batch['label']) for batch in {loader.strip()}))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"30\n"
    assert json.loads(ok("runs", "--json"))[0]["name"] == "mes photos [é]"


@pytest.mark.slow
def test_the_demo_says_that_its_images_are_generated_and_writes_its_report(tmp_path):
    done = run_ppa("demo", "--budget", "1s", "--json")
    assert "generated JPEGs" in done.stderr
    result = json.loads(done.stdout)
    assert result["stages"][0]["bytes_out"] == pytest.approx(110_000, rel=0.15)
    assert result["best"]["eligible"]
    assert f"run {result['run']}" in (tmp_path / "ppa-demo/report.html").read_text()


def test_recommend_prints_only_json_with_the_promised_keys(planted, command_line):
    status, out, _ = command_line("recommend", "--cpus=2", "--disk=2Gbit/s", "--mix", "--json")
    result, keys = json.loads(out), set(CANDIDATE_KEYS.split())
    assert (status, result["run"], result["verdict"]) == (0, planted.run_id, "clear")
    assert all(set(it) >= keys for it in [result["best"], *result["candidates"]])
    assert len(result["best"]["shares"]) == 2


def test_sql_gives_each_format_and_text_stays_text(command_line):
    def printed(*flags):
        query = "SELECT '=1+1' AS a, '[red]x' || chr(27) AS b, -2 AS c"
        status, out, _ = command_line("sql", query, *flags)
        assert status == 0
        return out

    row = {"a": "=1+1", "b": "[red]x\x1b", "c": -2}
    assert json.loads(printed("--format", "json")) == [row]
    assert printed("--format", "csv") == b"a,b,c\n'=1+1,[red]x\x1b,-2\n"
    assert rb"[red]x\x1b" in printed()
    parquet = printed("--format", "parquet")
    assert pyarrow.parquet.read_table(io.BytesIO(parquet)).to_pylist() == [row]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check nowhere.yaml", "nowhere.yaml: No such file"),
        ("check typo.yaml", 'typo.yaml:2: stage "decode_imag" is not known'),
        ("init nowhere", "nowhere does not exist"),
        ("profile good.yaml --budget 5parsecs", "--budget takes a number with a unit"),
        ("profile good.yaml --splits pakced", 'Did you mean "packed"'),
        ("profile good.yaml --db good.yaml", "not a ppa results file"),
        ("build good.yaml --out store", "no --split was given"),
        ("recommend --disk 200", "--disk takes a number with a unit"),
        ("recommend zzz", "no run whose id starts with"),
        ("report -o good.yaml", "good.yaml is not a ppa report, so it stays"),
        ("report --cpus many", "--cpus"),
        ("compare", "Name two runs"),
        ("export -o good.yaml", "exists already"),
        ("import good.yaml", "not a ppa results file"),
        ("import nowhere", "neither a folder"),
        ("sql 'SELEC 1'", "the SQL failed"),
        ("sql 'DROP VIEW runs'", "--write"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(tmp_path, photos, command_line, command, message):
    for name, stage in (("good", "decode_image"), ("typo", "decode_imag")):
        (tmp_path / f"{name}.yaml").write_text(f"source: {{path: {photos}}}\nstages: [{stage}]")
    status, out, errors = command_line(*shlex.split(command))
    assert (status, out) == (2, b"")
    assert message in errors.decode()
    assert b"Traceback" not in errors


def test_the_process_exits_with_the_status_of_its_command():
    done = run_ppa("init", "nowhere")
    assert (done.returncode, done.stdout) == (2, "")


def test_help_loads_neither_torch_nor_duckdb():
    command = [sys.executable, "-X", "importtime", "-m", "ppa", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "duckdb", "numba"}
