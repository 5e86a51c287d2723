"""Loading from an S3 server, behind a proxy that misbehaves."""

import signal

import numpy as np
import pytest
import s3fs
import torch
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import ppa
import servers
from conftest import epoch_of, only_batch, pipeline_on, same, write_photos
from ppa.storage.s3 import sign_get
from ppa.store import store as stores

BUILD = {"split": "resize", "shard_size": "25kB", "quiet": True}


@pytest.fixture
def remote(s3, photos):
    return pipeline_on(s3.upload(photos, "photos"))


@pytest.fixture
def built(s3, pipeline):
    return ppa.build(pipeline, f"{s3.url}/store", **BUILD)


def test_a_read_takes_one_request_and_later_ones_skip_botocores_client(s3, remote, monkeypatch):
    loader = ppa.Loader(remote)
    list(loader)
    s3.behave()
    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", None)
    list(loader)
    counts = s3.behave()
    assert (counts.keys(), counts["GET"]) == ({"GET", "bytes"}, 24)


def test_a_read_is_signed_as_botocore_signs_it():
    for token, path in [(None, "a/b.jpg"), (servers.TOKEN, "b/c%2B%C3%A9//./d%20~")]:
        keys, url = Credentials("key", servers.SECRET, token), f"https://b.example:81/{path}"
        headers = {"range": "bytes=1-9", "user-agent": "x", "x-amz-request-payer": "requester"}
        S3SigV4Auth(keys, "s3", "eu-west-1").add_auth(theirs := AWSRequest("GET", url, headers))
        ours = sign_get(url, headers, keys, "eu-west-1", theirs.headers["X-Amz-Date"])
        assert ours["authorization"] == theirs.headers["Authorization"]


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("shuffle", [False, True, "block"])
def test_every_way_of_loading_survives_a_flaky_server(s3, remote, shuffle, executor):
    mix = {**BUILD, "split": "none=0.3,packed=0.3,resize=0.4", "codec": "zstd"}
    options = {"batch_size": 5, "shuffle": shuffle, "executor": executor, "workers": 2}
    expected = list(ppa.Loader(remote, ppa.build(remote, "store", **mix), **options))
    s3.behave(fail=0.15, cut=0.15)
    store = ppa.build(remote, f"{s3.url}/store", **mix)
    assert same(list(ppa.Loader(remote, store, verify=True, **options)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_torchs_workers_each_make_a_client(pipeline, built, method):
    loader = torch.utils.data.DataLoader(
        ppa.Dataset(pipeline, built), 8, num_workers=2, multiprocessing_context=method
    )
    assert np.array_equal(epoch_of(loader), only_batch(pipeline)["image"])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(stores, "BLOCK_BYTES", 16_000)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_block_shuffling_fetches_each_block_once_among_all_ranks(
    s3, tmp_path, small_blocks, executor
):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 300))
    store = ppa.build(pipeline, f"{s3.url}/store", split="resize", shuffle="block", quiet=True)
    options = {"batch_size": 8, "world_size": 2, "with_index": True, "executor": executor}
    # These blocks are so small that a stalled thread would fall behind all that are held.
    options |= {"workers": 1} if executor == "threads" else {"workers": 2, "start_method": "fork"}
    ranks = [ppa.Loader(pipeline, store, rank=rank, **options) for rank in (0, 1)]
    blocks = len(store.blocks[1])
    s3.behave()
    assert sorted(np.concatenate([epoch_of(rank, "index") for rank in ranks])) == list(range(300))
    assert 100 < blocks <= s3.behave()["GET"] <= blocks + 1  # the ranks may meet in one


@pytest.mark.parametrize("fault", ["500", "503", "reset", "stall"])
def test_a_lasting_fault_fails_naming_the_object_and_is_no_bad_sample(
    s3, remote, monkeypatch, fault
):
    monkeypatch.setenv("PPA_PATIENCE", "0.3s")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")  # for a client with that patience
    s3.behave(fail=1, faults=[fault], only="/dog/001.jpg")
    with pytest.raises(ppa.ReadError, match=r"photos/dog/001.jpg: \d+ tries failed.*PPA_PATIENCE"):
        list(ppa.Loader(remote, on_error="skip"))
    with pytest.raises(ppa.ReadError, match=r"dog/001.jpg"):
        ppa.build(remote, "store", on_error="skip", **BUILD)


def test_an_object_that_changed_or_went_is_named(s3, remote):
    loader = ppa.Loader(remote)
    s3.client.put_object(Bucket=s3.bucket, Key="photos/cat/000.jpg", Body=b"shorter")
    with pytest.raises(ppa.ReadError, match=r"cat/000.jpg has 7 bytes"):
        list(loader)
    s3.client.delete_object(Bucket=s3.bucket, Key="photos/cat/000.jpg")
    with pytest.raises(ppa.ReadError, match=r"cat/000.jpg can't be read: it does not exist"):
        list(loader)


def test_a_pass_that_is_left_gives_up_its_requests(s3, pipeline, built):
    loader = ppa.Loader(pipeline, built, batch_size=1, shuffle=False, workers=1)
    last = built.manifest.shards[built.index.fields["image"].extents[built.source_order[-1], 0]]
    s3.behave(fail=1, faults=["stall"], only=last.name)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(1)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert s3.behave()["stall"]
    assert len(list(loader)) == 24


@pytest.mark.parametrize("glob", ["", "/*/*.jpg", "/**/0[01]*.jpg", "/cat/00{0..0}.jpg"])
def test_a_prefix_lists_as_a_folder_of_the_same_files_does(s3, tmp_path, glob):
    write_photos(tmp_path / "a b", 12, ["cat", "c+t %41#", "é/deep"])
    write_photos(tmp_path / "a b" / ".hidden", 1)
    ppa.build(pipeline_on("a b"), "a b/store", **BUILD)
    s3.upload(write_photos(tmp_path / "more", 2), "a b2")
    url = s3.upload("a b", "a b")
    s3.client.put_object(Bucket=s3.bucket, Key="a b/cat/", Body=b"")  # as a console makes
    assert same(only_batch(pipeline_on(url + glob)), only_batch(pipeline_on("a b" + glob)))
