"""S3 under a policy that is limited to prefixes, and with credentials that fail for a while."""

import datetime
import json
import os
import uuid
from pathlib import Path

import pytest

import ppa
import servers
from conftest import only_batch, pipeline_on, same
from ppa.storage import client
from ppa.storage.url import Url


def test_a_policy_on_the_prefixes_is_enough_to_load_build_and_verify(s3, photos, pipeline):
    remote, out = pipeline_on(s3.upload(photos, "photos")), f"{s3.url}/store"
    s3.behave(allowed=["photos/", "store/"])
    assert same(only_batch(remote), only_batch(pipeline))
    with pytest.raises(ppa.StoreError, match="not a finished store"):
        ppa.Store(out)
    ppa.build(remote, out, split="resize", quiet=True)
    assert ppa.verify(out).ok
    assert same(only_batch(remote, out), only_batch(pipeline))
    assert s3.behave()["403"]


def test_what_is_missing_is_told_from_what_is_refused(s3):
    for key in ("open/a.txt.bak", "open/secret", "closed/a"):
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"x")
    s3.behave(allowed=["open/", "empty/"], fail=1, faults=["403"], only="/open/secret")
    bucket = Url(s3.url)
    assert not any((bucket / key).exists() for key in ("open", "open/a.txt", "empty"))
    assert (bucket / "empty").find() == {}
    for refused in ("open/secret", "closed/a", "closed/b"):
        for ask in (Url.exists, Url.read_bytes):
            with pytest.raises(ppa.InputError, match=f"{refused}: access was refused"):
                ask(bucket / refused)
    with pytest.raises(ppa.InputError, match="closed: access was refused"):
        (bucket / "closed").find()


@pytest.fixture
def profile(s3, monkeypatch, tmp_path):
    """An object, and a function that writes the settings of the only profile that can read it."""
    s3.client.put_object(Bucket=s3.bucket, Key="key", Body=b"value")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", name := uuid.uuid4().hex)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config := tmp_path / "config"))
    return Url(s3.url) / "key", lambda text: config.write_text(f"[profile {name}]\n{text}\n")


KEYS = "aws_access_key_id = dummy\naws_secret_access_key = dummy"


def issuer(fails_on, expiry="2999-01-01T00:00:00Z"):
    """A credential process that fails on the calls whose numbers match a shell pattern."""
    keys = {"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": servers.SECRET}
    Path("issuer.sh").write_text(
        f"echo >> {os.getcwd()}/calls\n"
        f"case $(($(wc -l < {os.getcwd()}/calls))) in {fails_on}) echo busy >&2; exit 1;; esac\n"
        f"echo '{json.dumps(keys | {'Expiration': expiry})}'\n"
    )
    return f"credential_process = /bin/sh {os.getcwd()}/issuer.sh"


def test_a_passing_failure_to_get_credentials_is_tried_again(profile):
    url, configure = profile
    configure(issuer("[1-4]"))
    assert url.read_bytes() == b"value"
    assert len(Path("calls").read_text()) == 5


def test_a_passing_failure_to_renew_credentials_is_tried_again(profile):
    url, configure = profile
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
    configure(issuer("[4-6]", soon.isoformat()))  # so soon that each request renews them
    assert [url.read_bytes() for _ in range(5)] == [b"value"] * 5
    assert len(Path("calls").read_text()) > 6


def test_a_lasting_failure_to_get_credentials_is_told_in_the_issuers_words(profile, monkeypatch):
    url, configure = profile
    configure(issuer("*"))
    monkeypatch.setenv("PPA_PATIENCE", "0.3s")
    with pytest.raises(ppa.ReadError, match=r"tries failed.*retrieving credentials.*busy"):
        url.read_bytes()


def test_no_credentials_are_told_at_once_unless_there_were_some(profile, monkeypatch):
    url, configure = profile
    configure("")
    with pytest.raises(ppa.InputError, match="Unable to locate credentials"):
        url.read_bytes()
    configure(KEYS)
    assert url.read_bytes() == b"value"

    tries = []

    def back_on_the_fourth_try():
        tries.append(None)
        configure(KEYS if len(tries) == 4 else "")

    monkeypatch.setattr(client, "_clients", {})  # as in a forked worker
    assert client.request(url.text, "cat_file", url.text, before=back_on_the_fourth_try) == b"value"
    assert len(tries) == 4


def test_a_login_that_is_missing_is_told_at_once(profile):
    url, configure = profile
    sso = {"start_url": "http://127.0.0.1:9", "region": "us-east-1", "account_id": 1}
    configure("".join(f"sso_{k} = {v}\n" for k, v in (sso | {"role_name": "r"}).items()))
    with pytest.raises(ppa.InputError, match=r"access was refused.*SSO"):
        url.read_bytes()
