"""Fetching as a guest: one request at a time to a host, at its rate, by its robots.txt, with bounded retries."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from urllib.parse import urljoin

from protego import Protego

from mallam.config.sources import CrawlConfig

from ..pages import Skip
from .archive import Request, Response
from .client import AGENT, Visit, Visitor, prepare
from .scope import Scope
from .urls import host_of

MAX_ROBOTS_BYTES = 512_000
_BYTE_ORDER_MARK = re.compile(rb"\A\xef(?:\xbb\xbf?)?")


class Robots:
    """The rules of one scheme, host and port."""

    def __init__(self, content: bytes = b"", refusal: Skip | None = None) -> None:
        if len(content) > MAX_ROBOTS_BYTES:
            content = content[:MAX_ROBOTS_BYTES].rpartition(b"\n")[0]
        self._rules = Protego.parse(_BYTE_ORDER_MARK.sub(b"", content).decode("utf-8", "replace"))
        self.refusal = refusal
        """Why the file could not be read, in which case nothing may be fetched."""

    @classmethod
    def from_response(cls, response: Response) -> "Robots":
        """A missing file allows everything; a failing server (or a 429) allows nothing."""
        if response.ok:
            return cls(response.body)
        if response.reason == "private_address":
            return cls(refusal=Skip(response.reason, response.detail))
        if response.may_pass or response.reason == "too_large":
            return cls(refusal=Skip("robots_unreachable", f"{response.request.url}: {response.detail}"))
        return cls()

    def allows(self, url: str, agent: str = AGENT) -> bool:
        return self.refusal is None and self._rules.can_fetch(url, agent)

    @property
    def delay(self) -> float:
        rate = self._rules.request_rate(AGENT)
        return max(self._rules.crawl_delay(AGENT) or 0.0, rate.seconds / rate.requests if rate else 0.0)


def requested_wait(headers: Mapping[str, str]) -> float:
    """Seconds to wait by Retry-After, or by the rate limit that Crossref announces."""
    limit, interval = headers.get("x-rate-limit-limit", ""), headers.get("x-rate-limit-interval", "")
    rate = re.fullmatch(r"([1-9]\d{0,8})/(\d{1,8})s", f"{limit}/{interval}")
    return max(_retry_after(headers), int(rate[2]) / int(rate[1]) if rate else 0.0)


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    try:
        # Against the server's own clock, when it gives one.
        now = parsedate_to_datetime(headers["date"]).timestamp() if "date" in headers else time.time()
        return max(0.0, parsedate_to_datetime(value).timestamp() - now)
    except (ValueError, OverflowError):
        return 0.0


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
