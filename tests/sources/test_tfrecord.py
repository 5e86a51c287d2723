"""A TFRecord's checksums are always checked."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppa
from ppa.sources.tfrecord import checksum, read_record, scan_records
from source_checks import framed, masked_crc

RECORDS = [b"", b"first", bytes(range(40))]
FILE = b"".join(map(framed, RECORDS))


def records(data):
    Path("a.tfrecord").write_bytes(data)
    return [read_record("a.tfrecord", *place) for place in scan_records("a.tfrecord")]


@given(st.binary(max_size=100))
def test_the_checksum_is_the_masked_crc32c(data):
    assert checksum(data) == masked_crc(data)


def test_every_flipped_bit_is_noticed():
    assert records(FILE) == RECORDS
    for bit in range(8 * len(FILE)):
        damaged = bytearray(FILE)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ppa.ReadError, match=r"a\.tfrecord .*damaged"):
            records(damaged)


def test_a_file_that_ends_inside_a_record_is_named():
    for lost in range(1, len(framed(RECORDS[-1]))):
        with pytest.raises(ppa.ReadError, match="ends early"):
            records(FILE[:-lost])


def test_a_sound_record_in_the_place_of_the_listed_one_is_refused():
    Path("a.tfrecord").write_bytes(framed(b"old"))
    (place,) = scan_records("a.tfrecord")
    Path("a.tfrecord").write_bytes(framed(b"new"))
    with pytest.raises(ppa.ReadError, match="changed since it was listed"):
        read_record("a.tfrecord", *place)
