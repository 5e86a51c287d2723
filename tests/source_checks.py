"""Files and checks that the tests of several source types share."""

import struct
from pathlib import Path

import ppa
from conftest import STAGES, only_batch, pipeline_on, same, write_photos
from ppa.sources.catalog import iter_strings
from ppa.sources.dispatch import list_source


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(b"x")


def listing_of(path, **options):
    source = ppa.Files(path=path, **options)
    return list_source(ppa.Pipeline(source=source, stages=["decode_image"]))


def keys(path, **options):
    return list(iter_strings(listing_of(path, **options).catalog.keys))


FIXED = [*STAGES[:2], {"center_crop": {"size": 32}}]


def photo_rows():
    """Write six photos into `data`, and give the class, name and bytes of each."""
    paths = sorted(write_photos(Path("data"), 6).glob("*/*.jpg"))
    return [
        (path.parent.name, f"{path.parent.name}/{path.name}", path.read_bytes()) for path in paths
    ]


def assert_gives_the_photos(source, in_order=True):
    expected, pipeline = (
        only_batch(pipeline_on("data", FIXED)),
        ppa.Pipeline(source=source, stages=FIXED),
    )

    def pairs(batch):
        found = [
            (label, image.tolist())
            for label, image in zip(batch["label"].tolist(), batch["image"], strict=True)
        ]
        return found if in_order else sorted(found)

    store = ppa.build(pipeline, "store", split="none=0.5,resize=0.5", overwrite=True)
    for options in ({}, {"store": store, "executor": "processes"}, {"cache": "memory"}):
        assert pairs(only_batch(pipeline, **options)) == pairs(expected)
    assert ppa.verify(store, pipeline).ok
    return ppa.Loader(pipeline, store).classes


def assert_reads_the_same_from_s3(s3, source):
    local = ppa.Pipeline(source=source, stages=FIXED)
    url = s3.upload(".", "all") + local.source.path.removeprefix(str(Path.cwd()))
    s3.behave(fail=0.1, cut=0.05)
    store = ppa.build(remote := local.with_data(url), "mix", split="none=0.5,resize=0.5")
    assert same(only_batch(remote, store), only_batch(local))
    assert ppa.profile(remote, budget="1s", splits="none", quiet=True).disks[0]["source_latency_s"]
    assert len(ppa.init(url.rpartition("/")[0] if "*" in url else url, "remote.yaml")) == 6


def assert_init_finds(place, kind):
    assert len(ppa.init(place)) == 6
    assert ppa.load("pipeline.yaml").source.key == kind
    assert only_batch(ppa.load("pipeline.yaml"))["label"].sum() == 6


def masked_crc(data):
    """A bit at a time, from the definition."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def framed(record):
    parts = struct.pack("<Q", len(record)), record
    return b"".join(part + struct.pack("<I", masked_crc(part)) for part in parts)
