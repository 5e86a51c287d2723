"""A `python` source in a spec."""

import ppa
from conftest import only_batch


def test_a_python_source_in_a_spec_gets_its_options_and_init_runs_nothing(tmp_path):
    code = (
        "open('ran', 'w')\ndef my_data(count=3): return [([1] * (n + 1), n) for n in range(count)]"
    )
    (tmp_path / "mine.py").write_text(code)
    assert ppa.init("mine.py") is None
    assert not (tmp_path / "ran").exists()
    spec = tmp_path / "pipeline.yaml"
    spec.write_text(spec.read_text().replace("field:", "count: 2, field:"))
    batch = {name: value.tolist() for name, value in only_batch(ppa.load(spec)).items()}
    assert batch == {"value": [[1, 0], [1, 1]], "value_length": [1, 2], "label": [0, 1]}
