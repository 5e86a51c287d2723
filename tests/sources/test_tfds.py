"""Datasets that tensorflow-datasets has prepared."""

import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import ppa
import servers
from conftest import only_batch
from ppa.sources import tfds
from source_checks import (
    assert_gives_the_photos,
    assert_init_finds,
    assert_reads_the_same_from_s3,
    framed,
    photo_rows,
)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["array_record", "tfrecord"])
def test_a_dataset_that_tfds_prepared_is_read_without_decoding_it(s3, kind):
    """In a child: a process that has loaded ArrayRecord spawns all later workers, which is slow."""
    arguments = (kind, s3.server, s3.url, s3.behave, dict(os.environ))
    child = multiprocessing.get_context("spawn").Process(target=check_prepared, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0


def check_prepared(kind, server, url, behave, environment):
    os.environ.update(environment)  # importing conftest has cleared the endpoint
    rows, client = photo_rows(), servers.s3_client(server)
    s3 = SimpleNamespace(
        behave=behave, upload=lambda folder, name: servers.upload(client, folder, f"{url}/{name}")
    )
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

    library.core.file_adapters.TfRecordFileAdapter.write_examples = classmethod(frame)
    offline = library.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    Pets(data_dir=Path("prepared").absolute(), file_format=kind).download_and_prepare(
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
