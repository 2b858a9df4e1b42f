"""Fetching as a guest: one request at a time to a host, at its rate, by its robots.txt, with bounded retries."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urljoin

from mallam.config.sources import CrawlConfig

from .messages import Request, Response
from .robots import Robots, requested_wait
from .scope import Scope
from .urls import host_of
from .visitors import Visit, Visitor, prepare

_RULES_LAST_SECONDS = 24 * 3600
_OUTAGE_LASTS_SECONDS = 600
_LONGEST_WAIT_SECONDS = 3600
_LONGEST_BACK_OFF_SECONDS = 60
_FAILURES_BEFORE_DOUBT = 3
_MARGIN = 1.01  # so that jitter on the way does not bring two requests closer than the rate allows


@dataclass
class _Host:
    """Shared by all sources, so that two on one host do not double its load."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    ready_at: float = 0.0
    interval: float = 0.0
    crawl_delay: float = 0.0
    failures: int = 0
    robots: dict[str, tuple[Robots, float]] = field(default_factory=dict)
    """By address of the file, with the time at which they expire."""


class PoliteFetcher:
    def __init__(self, settings: CrawlConfig, visitor: Visitor) -> None:
        self._settings, self._visitor = settings, visitor
        self._hosts: defaultdict[str, _Host] = defaultdict(_Host)
        self._connections = asyncio.Semaphore(settings.connections)

    async def fetch(self, request: Request, scope: Scope, headers: Mapping[str, str]) -> Visit:
        if refusal := scope.refusal(request):
            return _refused(request, scope, refusal.reason, refusal.detail)
        host = self._hosts[host_of(request.url)]
        host.interval = max(host.interval, _MARGIN / (scope.source.rate or self._settings.rate))
        async with host.turn:
            if _is_closed(host):
                return _refused(request, scope, "host_closed", "the host asks for a wait of more than an hour")
            robots = await self._robots(host, request.url, scope)
            if robots.refusal:
                return _refused(request, scope, robots.refusal.reason, robots.refusal.detail)
            if not robots.allows(request.url):
                return _refused(request, scope, "robots_disallowed", "the site's robots.txt forbids it")
            visit = await self._with_retries(host, request, scope, headers)
            host.failures = host.failures + 1 if visit.response.may_pass else 0
            if host.failures >= _FAILURES_BEFORE_DOUBT:
                # Asking for robots.txt again tells a host that is gone from a few bad pages.
                host.robots, host.failures = {}, 0
            return visit

    async def _robots(self, host: _Host, url: str, scope: Scope) -> Robots:
        address = urljoin(url, "/robots.txt")
        robots, expiry = host.robots.get(address, (None, 0.0))
        if robots is None or time.monotonic() > expiry:
            request = Request(address, "robots")
            while True:
                response = (await self._with_retries(host, request, scope, {})).response
                if response.reason or not response.redirect or _is_closed(host):
                    break
                request = replace(request, url=response.redirect, via=(*request.via, request.url))
            robots = Robots.from_response(response)
            lasts = _OUTAGE_LASTS_SECONDS if robots.refusal else _RULES_LAST_SECONDS
            host.robots[address], host.crawl_delay = (robots, time.monotonic() + lasts), robots.delay
            host.ready_at = max(host.ready_at, time.monotonic() + robots.delay)
        return robots

    async def _with_retries(self, host: _Host, request: Request, scope: Scope, headers: Mapping[str, str]) -> Visit:
        for tries in range(self._settings.retries + 1):
            await asyncio.sleep(host.ready_at - time.monotonic())
            async with self._connections:
                visit = await self._visitor.visit(request, scope, headers)
            again = visit.response.may_pass and tries < self._settings.retries
            back_off = min(2.0**tries, _LONGEST_BACK_OFF_SECONDS) if again else 0.0
            by_rate = host.interval - visit.seconds_since_sent
            waits = (by_rate, host.crawl_delay, requested_wait(visit.response.headers), back_off)
            host.ready_at = time.monotonic() + max(waits)
            if not again or _is_closed(host):
                break
        return visit


def _is_closed(host: _Host) -> bool:
    return host.ready_at - time.monotonic() > max(_LONGEST_WAIT_SECONDS, host.interval, host.crawl_delay)


def _refused(request: Request, scope: Scope, reason: str, detail: str) -> Visit:
    return prepare(Response(request, reason=reason, detail=detail), scope)
