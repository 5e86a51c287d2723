"""Building, resuming, repairing and cleaning stores on an S3 server."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ppa
from conftest import files_of, only_batch, pipeline_on, same
from ppa.storage import lease
from ppa.storage.url import Url

BUILD = {"split": "resize", "shard_size": "25kB", "quiet": True}


@pytest.fixture
def remote(s3, photos):
    return pipeline_on(s3.upload(photos, "photos"))


@pytest.fixture
def built(s3, pipeline):
    return ppa.build(pipeline, f"{s3.url}/store", **BUILD)


def test_a_store_at_a_url_has_the_files_of_a_local_one(s3, pipeline, built):
    held, local = s3.objects(str(built.path)), files_of(ppa.build(pipeline, "store", **BUILD))
    assert {name: data for name, data in held.items() if not name.endswith(".rows")} == local
    assert len(held) - len(local) == len(built.manifest.shards) > 4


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
