"""Streaming a trace's JSON."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppa.jobs.traces import json_reader

VALUES = st.recursive(
    st.integers() | st.floats(-1e9, 1e9) | st.text() | st.none(), st.lists, max_leaves=5
)


@given(
    st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4), VALUES, st.integers(1, 40)
)
def test_a_file_reads_the_same_wherever_its_pieces_end(events, other, piece):
    Path("t.json").write_text(json.dumps({"a": other, "traceEvents": events, "z": other}, indent=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "_CHUNK_CHARS", piece)
        assert list(json_reader.read_events(Path("t.json"), about := {})) == events
    assert about == {"a": other, "z": other}


def test_raw_control_characters_and_bytes_that_are_not_utf8_are_read():
    Path("t.json").write_bytes(b'[{"name": "a\tb\xff"}]')
    assert list(json_reader.read_events(Path("t.json"), {})) == [{"name": "a\tb\ufffd"}]
