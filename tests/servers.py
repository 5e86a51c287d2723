"""Servers that tests and benchmarks start on loopback, and stop again."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SECRET, TOKEN = "dummy-secret-9f3a", "dummy-token-77c1"
DUMMIES = {
    "AWS_ACCESS_KEY_ID": "dummy-key-51d0",
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "dummy",
    "RAY_USAGE_STATS_ENABLED": "0",
    "no_proxy": "127.0.0.1",
}
MOTO = """
import logging, os, sys
from moto.server import ThreadedMotoServer
logging.disable()
(server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.readline()
os._exit(0)
"""
FILES = """
import asyncio, socket, sys
from aiohttp import web
async def main():
    (app := web.Application()).router.add_static("/", sys.argv[1], show_index=True)
    await (runner := web.AppRunner(app)).setup()
    await web.SockSite(runner, listener := socket.create_server(("127.0.0.1", 0))).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.readline)
asyncio.run(main())
"""
RAY = """
import sys
from ppa.building.ray_cluster import private_node_options
with private_node_options() as options:
    from ray.cluster_utils import Cluster
    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, **options)
    print(cluster.address.rpartition(":")[2], flush=True)
    sys.stdin.readline()
    cluster.shutdown()
"""


def isolate():
    """So that nothing reaches a real cloud, or uses the credentials of whoever runs this."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
        del os.environ[name]
    os.environ.update(DUMMIES, AWS_ENDPOINT_URL="http://127.0.0.1:9")


@contextlib.contextmanager
def serving(*arguments, cwd=None, **environment):
    """A Python program that prints its port, and ends at a line of input. Gives its URL."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:  # closing the pipe is not enough, since a forked worker may have it open too
            with contextlib.suppress(BrokenPipeError):
                os.write(server.stdin.fileno(), b"\n")


@contextlib.contextmanager
def ray_cluster(folder, endpoint):
    with serving("-c", RAY, cwd=folder, AWS_ENDPOINT_URL=endpoint) as url:
        yield url.removeprefix("http://")


def s3_server():
    return serving("-c", MOTO)


def web_server(folder):
    return serving("-c", FILES, folder)


def proxy_to(upstream):
    return serving(Path(__file__).with_name("proxy.py"), upstream)


def behave(proxy, **rules):
    """Returns what the proxy has counted since it was last told."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{proxy}/-/", json.dumps(rules).encode()) as reply:
        return Counter(json.load(reply))


def s3_client(endpoint):
    import botocore.session

    return botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=DUMMIES["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=SECRET,
    )


def upload(client, folder, url):
    bucket, _, prefix = url.removeprefix("s3://").partition("/")

    def put(path):
        key = f"{prefix}/{path.relative_to(folder)}"
        client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, [path for path in Path(folder).rglob("*") if path.is_file()]))
    return url


def objects(client, url):
    """By name, the contents of all that is below `url`."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    prefix = f"{prefix}/".lstrip("/")
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    return {
        it["Key"].removeprefix(prefix): client.get_object(Bucket=bucket, Key=it["Key"])[
            "Body"
        ].read()
        for page in pages
        for it in page.get("Contents", ())
    }
