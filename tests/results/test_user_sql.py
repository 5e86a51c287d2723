"""`ppa sql` runs any query, and other statements only with `--write`."""

import shutil
from dataclasses import replace

import pytest

import ppa
from planted import plant


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("original") / "ppa.duckdb", rounds=2)


@pytest.fixture
def run(original, tmp_path):
    shutil.copy(original.db, db := tmp_path / "ppa.duckdb")
    return replace(original, db=db)


def count(view):
    return ppa.sql(f"SELECT count(*) AS n FROM {view}")["n"][0].as_py()


@pytest.mark.parametrize(
    "statement",
    [
        "COPY runs TO 'out.csv'",
        "SELECT 1; COPY runs TO 'out.csv'",
        "EXPLAIN ANALYZE COPY runs TO 'out.csv'",
        "EXPLAIN (ANALYZE) COPY runs TO 'out.csv'",
        "EXPORT DATABASE 'out'",
        "ATTACH 'out.duckdb'",
        "DELETE FROM _trials",
    ],
)
def test_only_queries_run_without_write(run, tmp_path, statement):
    with pytest.raises(ppa.InputError, match=r"write=True|SQL failed"):
        ppa.sql(statement)
    assert [path.name for path in tmp_path.iterdir()] == ["ppa.duckdb"]
    assert count("trials") == len(run.trials)


@pytest.mark.parametrize(
    "query",
    ["FROM runs;", "DESCRIBE trials", "EXPLAIN FROM runs", "PIVOT trials ON cache USING count(*)"],
)
def test_any_query_runs_without_write(run, query):
    assert len(ppa.sql(query)) > 0


def test_write_allows_the_rest(run):
    ppa.sql("CREATE TABLE mine AS FROM strategies", write=True)
    assert count("mine") == len(run.strategies)


def test_extensions_are_never_fetched(run):
    setting = ppa.sql("SELECT current_setting('autoinstall_known_extensions') AS fetches")
    assert setting.to_pylist() == [{"fetches": False}]
