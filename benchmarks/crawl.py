"""Crawling.

`mallam scrape` against servers on loopback, in another process. For the rate, 200 hosts are each allowed one request a
second for 30 s, and every tenth takes 3 s to answer; rates are taken from the servers' own logs, from each host's first
request to its last. For memory, one site is crawled without a rate limit, and all its pages are extracted with
`extractor: fast`, in one process.
"""

import asyncio
import contextlib
import json
import random
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from aiohttp import web

from .harness import MALLAM, Bench, Figure, Usage, measure

_SLOW_SECONDS = 3
_LINKS = 20
_WORDS = ("pasar", "sungai", "kampung", "nelayan", "sekolah", "hujan", "petang", "jambatan", "sawah", "murid")


class _Hosts:
    """Each port is a host with `pages` pages, of which the first leads to all."""

    def __init__(self, count: int, pages: int, slow_every: int = 0) -> None:
        self._sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        self.names = [f"127.0.0.1:{each.getsockname()[1]}" for each in self._sockets]
        self.slow = set(self.names[::slow_every]) if slow_every else set()
        self.arrivals: dict[str, list[float]] = defaultdict(list)
        self._pages = pages

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        self.arrivals[request.host].append(time.monotonic())
        if request.host in self.slow:
            await asyncio.sleep(_SLOW_SECONDS)
        if not request.path[1:].isdigit():
            return web.Response(status=404)
        number, pages = int(request.path[1:]), self._pages // (_SLOW_SECONDS if request.host in self.slow else 1)
        text = " ".join(random.Random(f"{request.host}/{number}").choices(_WORDS, k=400))
        links = "".join(f'<a href="/{(number * _LINKS + n) % pages}">Lagi</a>' for n in range(_LINKS))
        return web.Response(text=f"<nav>{links}</nav><article><p>{text}.</p></article>", content_type="text/html")

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        stop = threading.Event()

        async def serve() -> None:
            await (runner := web.ServerRunner(web.Server(self._answer, access_log=None))).setup()
            for each in self._sockets:
                await web.SockSite(runner, each).start()
            await asyncio.to_thread(stop.wait)
            await runner.cleanup()

        (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def _crawl(bench: Bench, name: str, hosts: _Hosts, rate: float) -> Usage:
    source = {"url": [f"http://{host}/0" for host in hosts.names], "rate": rate, "extractor": "fast"}
    config = bench.scratch / f"{name}.yaml"
    config.write_text(json.dumps({"sources": {"site": source}, "executor": {"workers": 1}}))
    with hosts.serving():
        return measure([*MALLAM, "scrape", "-c", config])


def _rate_figures(bench: Bench) -> list[Figure]:
    hosts = _Hosts(200, 6 if bench.quick else 30, slow_every=10)
    _crawl(bench, "rate", hosts, rate=1)
    rates = {host: 100 * (len(times) - 1) / (times[-1] - times[0]) for host, times in hosts.arrivals.items()}
    quick = [rates[host] for host in hosts.names if host not in hosts.slow]
    closest = min(later - earlier for times in hosts.arrivals.values() for earlier, later in pairwise(times))
    mean = f"their mean is {sum(quick) / len(quick):.1f}%"
    gap = f"the two closest requests to a host were {closest:.3f} s apart"
    return [
        Figure("Share of its allowance, least of the 180 quick hosts", min(quick), "%", at_least=95, note=mean),
        Figure("Share of its allowance, most of all 200 hosts", max(rates.values()), "%", at_most=100, note=gap),
    ]


def _memory_figures(bench: Bench) -> list[Figure]:
    sizes = (200, 2000) if bench.quick else (5000, 50_000)
    usages = []
    for pages in sizes:
        usages.append(_crawl(bench, f"memory-{pages}", hosts := _Hosts(1, pages), rate=1e6))
        assert len(hosts.arrivals[hosts.names[0]]) == pages + 2  # with robots.txt and tdmrep.json
    small, large = (usage.peak_bytes / 1e6 for usage in usages)
    what = f"Peak memory at {sizes[1]:,} pages against {sizes[0]:,}"
    return [
        Figure(what, large / small, "x", at_most=1.2, note=f"{large:.0f} MB against {small:.0f} MB"),
        Figure("Pages of 3 kB fetched, stored and extracted", sizes[1] / usages[1].cpu_seconds, "a CPU-second"),
    ]


def run(bench: Bench) -> list[Figure]:
    return _rate_figures(bench) + _memory_figures(bench)
