"""Sources and stores on a real S3 server and a real web server, behind a proxy that misbehaves."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import ppa
import servers
from conftest import epoch_of, files_of, ok, only_batch, pipeline_on, run_ppa, same, write_photos
from ppa.storage import lease
from ppa.storage.locations import Url
from ppa.storage.s3 import signed
from ppa.store import store as stores

BUILD = {"split": "resize", "shard_size": "25kB", "quiet": True}
FLAKY = {"fail": 0.1, "cut": 0.05}


@pytest.fixture
def remote(s3, photos):
    return pipeline_on(s3.upload(photos, "photos"))


@pytest.fixture
def built(s3, pipeline):
    return ppa.build(pipeline, f"{s3.url}/store", **BUILD)


@pytest.mark.slow
def test_over_a_thousand_objects_are_profiled_built_verified_and_trained_on(s3, tmp_path):
    local = pipeline_on(write_photos(tmp_path / "photos", 1010))
    spec = local.with_data(s3.upload("photos", "photos")).to_dict()
    Path("spec.yaml").write_text(json.dumps(spec))
    quick = ["--budget", "10s", "--samples", "48", "--batch-size", "8", "--splits", "none,resize"]
    advice = json.loads(ok("profile", "spec.yaml", "--scratch", f"{s3.url}/tmp", *quick, "--json"))
    assert {it["cache"] for it in advice["candidates"]} == {"cold"}
    assert advice["best"]["split"] == "resize"
    assert s3.objects(f"{s3.url}/tmp") == {}

    s3.behave(**FLAKY)
    store = f"{s3.url}/store"
    assert json.loads(ok("build", "spec.yaml", "--out", store, "--json"))["samples"] == 1010
    assert "is sound" in ok("verify", store, "--spec", "spec.yaml")

    def losses(loader):
        torch.manual_seed(0)
        model = torch.nn.Linear(3 * 32 * 32, 3)
        optimiser = torch.optim.SGD(model.parameters(), 1e-4)
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(
                model(batch["image"].flatten(1)), batch["label"]
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item(), batch["index"].tolist()

    options = {"batch_size": 64, "shuffle": True, "with_index": True}
    steps = list(losses(ppa.Loader(ppa.load("spec.yaml"), store, **options)))
    assert steps == list(losses(ppa.Loader(local, **options)))
    assert sorted(index for _, some in steps for index in some) == list(range(1010))
    counts = s3.behave()
    assert min(counts[it] for it in ("500", "503", "429", "reset", "lost reply", "cut", "short"))


@pytest.mark.slow
def test_cold_trials_read_from_the_server_when_asked_and_see_its_limit(s3, remote):
    s3.behave(delay_s=0.4)  # 32 requests in flight then give at most 80 a second
    run = ppa.profile(
        remote, scratch=s3.url, cache="cold", splits="packed", workers=2, budget="1s", quiet=True
    )
    assert run.disks[0]["store_latency_s"] > 0.4
    assert [(it.cache, it.cache_verified) for it in run.trials] == [("cold", True)]
    assert s3.behave()["GET"] > run.trials[0].samples >= 256
    assert ppa.recommend(run).setting.store.iops <= 80
    assert len(s3.objects(s3.url)) == 24


def test_a_read_takes_one_request_which_is_signed_as_botocore_signs_it(s3, remote):
    loader = ppa.Loader(remote)
    s3.behave()
    list(loader)
    assert s3.behave().keys() == {"GET", "bytes"}
    for token, path in [(None, "a/b.jpg"), (servers.TOKEN, "b/c%2B%C3%A9//./d%20~")]:
        keys, url = Credentials("key", servers.SECRET, token), f"https://b.example:81/{path}"
        headers = {"range": "bytes=1-9", "user-agent": "x", "x-amz-request-payer": "requester"}
        S3SigV4Auth(keys, "s3", "eu-west-1").add_auth(theirs := AWSRequest("GET", url, headers))
        ours = signed(url, headers, keys, "eu-west-1", theirs.headers["X-Amz-Date"])
        assert ours["authorization"] == theirs.headers["Authorization"]


def test_a_store_at_a_url_has_the_files_of_a_local_one(s3, pipeline, built):
    held, local = s3.objects(str(built.path)), files_of(ppa.build(pipeline, "store", **BUILD))
    assert {name: data for name, data in held.items() if not name.endswith(".rows")} == local
    assert len(held) - len(local) == len(built.manifest.shards) > 4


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


def cached_bytes():
    return sum(it.stat().st_size for it in Path("cache/ppa-cache").iterdir() if it.suffix)


def test_ranks_share_a_cache_that_outlives_them(s3, pipeline, built):
    expected, context = epoch_of(ppa.Loader(pipeline)), multiprocessing.get_context("fork")
    ranks = [
        ppa.Loader(pipeline, built, rank=rank, world_size=3, cache_dir="cache") for rank in range(3)
    ]
    s3.behave(delay_s=0.2)  # so that they want the same blocks at once
    for process in (processes := [context.Process(target=list, args=[it]) for it in ranks]):
        process.start()
    assert [process.join() or process.exitcode for process in processes] == [0, 0, 0]
    assert s3.behave()["GET"] == len(built.blocks[1])

    damaged = next(Path("cache/ppa-cache").glob("*.block"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    later = ppa.Loader(pipeline, built, cache_dir="cache")
    s3.behave()
    assert np.array_equal(epoch_of(later), expected)
    assert s3.behave()["GET"] == 1


def test_a_cache_keeps_to_its_limit_and_still_saves_requests(s3, pipeline, built):
    other = ppa.build(pipeline, f"{s3.url}/other", **{**BUILD, "split": "decode_image"})
    for store in (other, built):
        loader = ppa.Loader(pipeline, store, shuffle="block", cache_dir="cache", cache_size="80kB")
        list(loader)
        s3.behave()
        list(loader)
        assert 40_000 < cached_bytes() <= 80_000
        assert 0 < s3.behave()["GET"] < len(store.blocks[1])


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


@pytest.mark.slow
def test_credentials_reach_no_file_and_no_message(s3, remote, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", servers.TOKEN)
    Path("spec.yaml").write_text(json.dumps(remote.to_dict()))
    commands = [
        ["profile", "spec.yaml", "--budget", "2s", "--splits", "packed", "--scratch", s3.url],
        ["report"],
        ["export", "--out", "runs"],
        ["build", "spec.yaml", "--split", "packed", "--out", f"{s3.url}/store", "--json"],
    ]
    said = [run_ppa(*command, check=True) for command in commands]
    s3.behave(fail=1, faults=["403"], only="manifest")  # whose reply quotes the token
    said.append(run_ppa("verify", f"{s3.url}/store"))
    assert (said[-1].returncode, "access was refused" in said[-1].stderr) == (2, True)
    for url in (f"s3://key:{servers.SECRET}@b/x", f"http://127.0.0.1:9/x?sig={servers.TOKEN}"):
        said += [run_ppa("check", "spec.yaml", "--data", url), run_ppa("verify", url)]
        assert all("has credentials or a query" in done.stderr for done in said[-2:])

    texts = [(done.stdout + done.stderr).encode() for done in said]
    texts += [Path("report.html").read_bytes(), *s3.objects(f"{s3.url}/store").values()]
    texts += [str(ppa.sql(f"FROM {view}").to_pylist()).encode() for view in ("runs", "findings")]
    secrets = (servers.SECRET, servers.TOKEN, servers.DUMMIES["AWS_ACCESS_KEY_ID"])
    assert [secret for secret in secrets if any(secret.encode() in it for it in texts)] == []


@pytest.mark.slow
def test_a_killed_build_is_no_store_and_resumes(s3, pipeline):
    Path("spec.yaml").write_text(json.dumps(pipeline.to_dict()))
    out, options = f"{s3.url}/store", ["--split", "resize", "--shard-size", "25kB"]
    s3.behave(delay_s=0.1)
    command = [sys.executable, "-m", "ppa", "build", "spec.yaml", "--out", out, *options]
    with subprocess.Popen(command) as builder:
        while sum(name.endswith(".rows") for name in s3.objects(out)) < 2:
            assert builder.poll() is None
        builder.kill()
    s3.behave()
    with pytest.raises(ppa.StoreError, match="not a finished store"):
        ppa.Store(out)
    assert len(ppa.clean(s3.url)) >= 4
    store = ppa.build(pipeline, out, **BUILD)
    assert 0 < store.outcome.built < 24
    assert same(list(ppa.Loader(pipeline, store)), list(ppa.Loader(pipeline)))
    assert ppa.clean(s3.url) == []


def test_only_what_changed_is_built_again_and_nothing_stale_stays(s3, remote, photos):
    out = f"{s3.url}/store"
    ppa.build(remote, out, **BUILD)
    assert ppa.build(remote, out, **BUILD).outcome.built == 0
    other = (photos / "dog/001.jpg").read_bytes()
    s3.client.put_object(Bucket=s3.bucket, Key="photos/cat/000.jpg", Body=other)
    assert "1 sample changed" in ppa.verify(out).source
    store = ppa.build(remote, out, **BUILD)
    assert store.outcome.built == 1
    assert same(only_batch(remote, store), only_batch(remote))
    assert len(s3.objects(out)) == 2 * len(store.manifest.shards) + 3


def test_damaged_objects_are_named_and_repaired(s3, pipeline, built):
    whole = s3.objects(out := str(built.path))
    flipped, gone = (shard.name for shard in built.manifest.shards[:2])
    s3.client.put_object(Bucket=s3.bucket, Key=f"store/{flipped}", Body=whole[flipped][::-1])
    s3.client.delete_object(Bucket=s3.bucket, Key=f"store/{gone}")
    with pytest.raises(ppa.StoreError, match=f"{gone} is missing"):
        ppa.Loader(pipeline, out)
    assert ppa.verify(out).damaged.keys() == {flipped, gone}
    assert 0 < ppa.verify(out, repair=True).rebuilt < 24
    assert ppa.verify(out, pipeline).ok


def test_a_local_store_does_not_lead_to_its_sources_server(s3, remote):
    ppa.build(remote, "store", **BUILD)
    s3.behave()
    assert (ppa.verify("store").source_checked, s3.behave()) == (False, {})
    assert ppa.verify("store", remote).source_checked


@pytest.mark.slow
def test_builders_take_turns_and_a_dead_ones_claim_expires(s3, pipeline, monkeypatch):
    Path("spec.yaml").write_text(json.dumps(pipeline.to_dict()))
    out = f"{s3.url}/store"
    command = [sys.executable, "-m", "ppa", "build", "spec.yaml", "--split", "resize", "--json"]
    ranks = [subprocess.Popen([*command, "--out", out], stdout=subprocess.PIPE) for _ in range(3)]
    assert sorted(json.loads(rank.communicate()[0])["built"] for rank in ranks) == [0, 0, 24]

    monkeypatch.setattr(lease, "RENEW_S", 0.4)
    monkeypatch.setattr(lease, "EXPIRY_S", 1.0)
    s3.client.put_object(
        Bucket=s3.bucket, Key=f"store/{lease.CLAIMS_FOLDER}/elsewhere-1-a", Body=b""
    )
    with (first := lease.ObjectLease(Url(out))).held(wait=True):
        time.sleep(1.5)
        with lease.ObjectLease(Url(out)).held(wait=False) as had:
            assert not had
        first.confirm()
        (Url(out) / lease.CLAIMS_FOLDER).remove_all()
        s3.client.put_object(
            Bucket=s3.bucket, Key=f"store/{lease.CLAIMS_FOLDER}/elsewhere-1-b", Body=b""
        )
        with pytest.raises(ppa.Error, match="another builder has taken over"):
            first.confirm()


def test_clean_removes_a_dead_profiles_scratch_and_nothing_else(s3, remote):
    for key in ("tmp/.ppa-scratch-1/.ppa-scratch", "tmp/.ppa-scratch-1/probe-0", "tmp/mine"):
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"abc")
    assert [it.path for it in ppa.clean(s3.url, remove=True)] == [f"{s3.url}/tmp/.ppa-scratch-1"]
    assert (len(s3.objects(s3.url)), list(s3.objects(f"{s3.url}/tmp"))) == (25, ["mine"])


def test_urls_that_cannot_serve_are_refused_with_a_remedy(s3, remote, pipeline):
    for out, message in [
        (f"{s3.url}/photos", "holds files that are not a store's"),
        ("s3://no-such-bucket/store", "its bucket does not exist"),
        ("http://127.0.0.1:9/store", "can only be read"),
    ]:
        with pytest.raises(ppa.InputError, match=message):
            ppa.build(pipeline, out, **BUILD)
    for path, message in [(f"{s3.url}/fotos", "does not exist"), ("nope://a/b", "can't be opened")]:
        with pytest.raises(ppa.InputError, match=message):
            ppa.check(pipeline.with_data(path))
    with pytest.raises(ppa.InputError, match="lies in no bucket"):
        ppa.profile(pipeline, scratch="s3://no-such-bucket", quiet=True)
    assert len(s3.objects(s3.url)) == 24


@pytest.mark.parametrize("glob", ["", "/*/*.jpg", "/**/0[01]*.jpg", "/cat/00{0..0}.jpg"])
def test_a_prefix_lists_as_a_folder_of_the_same_files_does(s3, tmp_path, glob):
    write_photos(tmp_path / "a b", 12, ["cat", "c+t %41#", "é/deep"])
    write_photos(tmp_path / "a b" / ".hidden", 1)
    ppa.build(pipeline_on("a b"), "a b/store", **BUILD)
    s3.upload(write_photos(tmp_path / "more", 2), "a b2")
    url = s3.upload("a b", "a b")
    s3.client.put_object(Bucket=s3.bucket, Key="a b/cat/", Body=b"")  # as a console makes
    assert same(only_batch(pipeline_on(url + glob)), only_batch(pipeline_on("a b" + glob)))


def test_a_web_server_gives_sources_and_stores(s3, pipeline, store, photos, tmp_path):
    shutil.copytree(photos, "www/my photos")
    shutil.copytree(store, "www/store")
    with servers.web_server(tmp_path / "www") as server, servers.proxy_to(server) as proxy:
        servers.behave(proxy, **FLAKY)
        assert same(only_batch(pipeline, f"{proxy}/store"), only_batch(pipeline))
        assert same(only_batch(pipeline_on(f"{proxy}/my%20photos")), only_batch(pipeline))
        assert ppa.verify(f"{proxy}/store", pipeline).ok


def test_a_web_server_without_ranges_is_refused(pipeline, store):
    code = (
        "import http.server as h, os, sys, threading as t; os.chdir(sys.argv[1]); "
        "s = h.ThreadingHTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler); "
        "print(s.server_port, flush=True); "
        "t.Thread(target=s.serve_forever, daemon=True).start(); sys.stdin.read()"
    )
    with (
        servers.serving("-c", code, os.fspath(store)) as server,
        pytest.raises(ppa.ReadError, match="Serve it with Range requests"),
    ):
        only_batch(pipeline, server)
