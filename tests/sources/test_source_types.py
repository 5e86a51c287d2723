import io
import os
import struct
import tarfile
from pathlib import Path

import pytest

import ppa
from conftest import STAGES, only_batch, pipeline_on, same, write_photos
from ppa.sources import tfds

FIXED = [*STAGES[:2], {"center_crop": {"size": 32}}]


@pytest.fixture
def rows(tmp_path):
    paths = sorted(write_photos(tmp_path / "data", 6).glob("*/*.jpg"))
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


def write_tar(path, rows, mode="w"):
    with tarfile.open(path, mode) as tar:
        for label, name, data in rows:
            number = str(["cat", "dog", "émeu"].index(label)).encode()
            for ending, content in (
                ("JPG", data),
                ("cls", number + b"\n"),
                ("txt", label.encode()),
            ):
                member = tarfile.TarInfo(f"{name[:-3]}{ending}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


@pytest.mark.slow
def test_webdataset_shards_are_read_in_place(rows, tmp_path, s3):
    (tmp_path / "tars").mkdir()
    write_tar("tars/part-00.tar", rows[:4])
    write_tar("tars/part-01.tar", rows[4:])
    assert_gives_the_photos(ppa.WebDataset(path="tars/part-{00..01}.tar", labels="cls"))
    stages = [*FIXED, {"decode_text": {"field": "txt"}}]
    captioned = ppa.Pipeline(source=ppa.WebDataset(path="tars", extras=["txt"]), stages=stages)
    assert only_batch(captioned)["txt"] == [label for label, _, _ in rows]
    assert_init_finds("tars", "webdataset")
    assert_reads_the_same_from_s3(s3, ppa.WebDataset(path="tars", labels="cls"))


def test_a_tar_that_is_compressed_cut_or_missing_is_named(rows, tmp_path):
    write_tar("a.tar.gz", rows, "w:gz")
    write_tar("b0.tar", rows)
    (tmp_path / "cut.tar").write_bytes((tmp_path / "b0.tar").read_bytes()[:4608])
    for path, message in (
        ("a.tar.gz", "gunzip"),
        ("cut.tar", "not a whole"),
        ("b{0..1}.tar", "b1.tar does not exist"),
    ):
        with pytest.raises(ppa.InputError, match=message):
            ppa.check(ppa.Pipeline(source=ppa.WebDataset(path=path), stages=FIXED))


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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["array_record", "tfrecord"])
def test_a_dataset_that_tfds_prepared_is_read_without_decoding_it(
    rows, tmp_path, monkeypatch, s3, kind
):
    library = tfds.import_tfds()

    class Pets(library.core.GeneratorBasedBuilder):
        name = f"pets_{kind}"
        VERSION = library.core.Version("1.0.0")

        def _info(self):
            label = library.features.ClassLabel(names=["cat", "dog", "émeu"])
            features = library.features.FeaturesDict(
                {"image": library.features.Image(), "label": label}
            )
            return library.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((name, {"image": f"data/{name}", "label": label}) for label, name, _ in rows)

    def frame(_adapter, path, examples):
        """The library leaves only this to TensorFlow."""
        Path(path).write_bytes(b"".join(framed(it) for _, it in examples))

    monkeypatch.setattr(
        library.core.file_adapters.TfRecordFileAdapter, "write_examples", classmethod(frame)
    )
    offline = library.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    Pets(data_dir=tmp_path / "prepared", file_format=kind).download_and_prepare(
        download_config=offline
    )
    source = ppa.Tfds(path="prepared", labels="label")
    assert assert_gives_the_photos(source, in_order=False) == ["cat", "dog", "émeu"]
    encoded = only_batch(ppa.Pipeline(source=source, stages=[]))["image"]
    assert sorted(encoded) == sorted(data for _, _, data in rows)
    assert_init_finds("prepared", "tfds")
    if kind == "tfrecord":
        assert_reads_the_same_from_s3(s3, source)
    else:
        with pytest.raises(ppa.InputError, match="ArrayRecord, whose library reads only files"):
            assert_reads_the_same_from_s3(s3, source)
    assert_damage_is_named(source, max(Path("prepared").rglob(f"*.{kind}-*"), key=os.path.getsize))


def assert_damage_is_named(source, shard):
    whole, pipeline = shard.read_bytes(), ppa.Pipeline(source=source, stages=[])
    flipped = bytearray(whole)
    flipped[1000] ^= 1
    for damaged in (flipped, whole[: len(whole) // 2], b""):
        shard.write_bytes(damaged)
        with pytest.raises(ppa.ReadError, match=shard.name):
            only_batch(pipeline)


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
