"""Sources and stores over HTTP."""

import os
import shutil

import pytest

import ppa
import servers
from conftest import only_batch, pipeline_on, same

FLAKY = {"fail": 0.1, "cut": 0.05}


def test_a_web_server_gives_sources_and_stores(pipeline, store, photos, tmp_path):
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
        "t.Thread(target=s.serve_forever, daemon=True).start(); sys.stdin.readline()"
    )
    with (
        servers.serving("-c", code, os.fspath(store)) as server,
        pytest.raises(ppa.ReadError, match="Serve it with Range requests"),
    ):
        only_batch(pipeline, server)
