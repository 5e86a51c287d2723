"""Results as Arrow tables, pandas frames and tables in a notebook."""

import ppa
from planted import plant


def test_results_convert_to_arrow_and_pandas(tmp_path):
    runs = [plant(tmp_path / "ppa.duckdb", rounds=2) for _ in range(2)]
    advice = ppa.recommend(runs[0])
    frame = advice.to_pandas()
    assert frame.loc[frame.samples_per_s.idxmax(), "strategy_id"] == advice.best.strategy_id
    assert runs[0].to_arrow()["samples_per_s"].to_pylist() == [
        row["samples_per_s"] for row in runs[0].strategies
    ]
    assert list(ppa.runs().to_pandas().run_id) == [run.run_id for run in reversed(runs)]
    assert set(ppa.compare(*runs).to_pandas().ratio) == {1.0}


def test_results_show_as_tables_in_a_notebook_where_text_stays_text(tmp_path):
    a, b = (plant(tmp_path / "ppa.duckdb", rounds=1, name="</script><b>") for _ in range(2))
    for result in (a, ppa.runs(), ppa.recommend(a), ppa.compare(a, b)):
        shown = result._repr_html_()
        assert shown.count("<tr>") == 1 + len(result.to_arrow()) > 2
        assert "<b>" not in shown
    assert "&lt;/script&gt;&lt;b&gt;" in ppa.runs()._repr_html_()
