"""An HTTP proxy on loopback that is slow or unreliable on request: `proxy.py UPSTREAM`.

It prints its port. A POST to /-/ sets how it behaves, and returns and resets its counts.
"""

import asyncio
import random
import socket
import sys
import time
from collections import Counter

import aiohttp
from aiohttp import web
from yarl import URL

PLAIN = {"fail": 0, "cut": 0, "delay_s": 0, "bytes_per_s": 0, "only": "", "faults": None}
PLAIN |= {"allowed": None}
FAILURES = ("500", "503", "429", "reset", "lost reply")
HOP_BY_HOP = {"connection", "transfer-encoding", "expect", "keep-alive"}
SLICE, BURST_S = 128 * 1024, 0.01


def passed_on(headers):
    return [(name, value) for name, value in headers.items() if name.lower() not in HOP_BY_HOP]


class Proxy:
    """Relays requests to a server, with the delays and faults of its current rules."""

    def __init__(self, upstream, session):
        self.upstream, self.session, self.rules = upstream, session, PLAIN
        self.counts, self.random, self.free_at = Counter(), random.Random(0), 0.0

    async def control(self, request):
        self.rules = PLAIN | await request.json()
        counts, self.counts = self.counts, Counter()
        return web.json_response(counts)

    async def over_the_link(self, size):
        """All connections share one link, whose idle time is lost."""
        if rate := self.rules["bytes_per_s"]:
            self.free_at = max(self.free_at, time.monotonic() - BURST_S) + size / rate
            await asyncio.sleep(self.free_at - time.monotonic())

    def is_allowed(self, request):
        """As under an S3 policy for the keys and listings that start with one of `allowed`."""
        key = request.path.lstrip("/").partition("/")[2] or request.query.get("prefix", "")
        return self.rules["allowed"] is None or key.startswith(tuple(self.rules["allowed"]))

    def fault(self, request):
        rules, draw = self.rules, self.random.random()
        if not self.is_allowed(request):
            return "403"
        if rules["only"] not in f"{request.method} {request.path}":
            return None
        if draw < rules["fail"]:
            return self.random.choice(rules["faults"] or FAILURES)
        if draw < rules["fail"] + rules["cut"] and request.method == "GET":
            # Only where a length was asked for can a reply that claims to be whole be doubted.
            return self.random.choice(["cut", "short"]) if "Range" in request.headers else "cut"
        return None

    async def relay(self, request):
        body, fault = await request.read(), self.fault(request)
        self.counts.update([request.method, *filter(None, [fault])])
        await asyncio.sleep(3600 if fault == "stall" else self.rules["delay_s"])
        if fault and fault.isdigit():
            code = {"503": "SlowDown", "403": "AccessDenied"}.get(fault, "InternalError")
            quoted = request.headers.get("X-Amz-Security-Token")
            text = f"<Error><Code>{code}</Code><Message>no, {quoted}</Message></Error>"
            return web.Response(status=int(fault), text=text)
        if fault == "reset":
            return self.hang_up(request)
        for _ in range(0, len(body), SLICE):
            await self.over_the_link(min(SLICE, len(body)))
        url, headers = URL(self.upstream + request.raw_path, encoded=True), request.headers
        async with self.session.request(
            request.method,
            url,
            headers=passed_on(headers),
            data=body or None,
            allow_redirects=False,
            skip_auto_headers=["Content-Type"],
        ) as reply:
            data = await reply.read()
        if reply.status == 404 and self.rules["allowed"]:  # only who may list it all is told that
            return web.Response(status=403, text="<Error><Code>AccessDenied</Code></Error>")
        if fault == "lost reply":
            return self.hang_up(request)
        return await self.answer(request, reply, memoryview(data), fault)

    async def answer(self, request, reply, data, fault):
        answer = web.StreamResponse(status=reply.status, headers=passed_on(reply.headers))
        sent = data[: len(data) // 2] if fault else data
        if request.method != "HEAD":
            answer.content_length = len(sent if fault == "short" else data)
        try:
            await answer.prepare(request)
            for start in range(0, len(sent), SLICE):
                await self.over_the_link(len(piece := sent[start : start + SLICE]))
                await answer.write(piece)
                self.counts["bytes"] += len(piece)
        except ConnectionError:
            return answer
        return self.hang_up(request) if fault == "cut" else answer

    def hang_up(self, request):
        if request.transport:
            request.transport.abort()
        return web.Response()


async def main(upstream):
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, auto_decompress=False) as session:
        proxy, app = Proxy(upstream, session), web.Application(client_max_size=2**30)
        app.add_routes([web.post("/-/", proxy.control), web.route("*", "/{rest:.*}", proxy.relay)])
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        await web.SockSite(runner, listener := socket.create_server(("127.0.0.1", 0))).start()
        print(listener.getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.readline)  # so that it ends with whoever started it


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
