"""Parsing and formatting sizes, rates and times."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppa import units


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_size, "500GB", 5e11),
        (units.parse_size, "1.5 GiB", 1.5 * 2**30),
        (units.parse_size, "2mb", 2e6),
        (units.parse_rate, "200MB/s", 2e8),
        (units.parse_rate, "10Gbit/s", 1.25e9),
        (units.parse_time, "90s", 90),
        (units.parse_time, "5min", 300),
        (units.parse_time, 12, 12),
    ],
)
def test_a_quantity_is_read_with_its_unit(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize("text", ["200", "0MB/s", "-1MB/s", "200MB", "1Gb/s", "nanMB/s", "", True])
def test_a_rate_that_is_nonsense_or_ambiguous_is_refused(text):
    with pytest.raises(ValueError, match=r"unit|above zero|bits or bytes"):
        units.parse_rate(text)


@given(st.floats(1, 1e17))
def test_a_printed_size_reads_back_to_three_digits(size):
    assert units.parse_size(units.format_size(size)) == pytest.approx(size, rel=0.006)
