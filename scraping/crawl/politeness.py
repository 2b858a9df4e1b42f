"""Polite fetching: one request at a time to a host, at its rate, by its robots.txt and opt-outs, with retries."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from urllib.parse import urljoin

from mallam.config.sources import CrawlConfig

from ..pages import Skip, opted_out
from ..robots import ROBOTS_PATH, TDM_PATH, Robots, SiteOptOuts
from .archive import Request, Response
from .client import Fetched, Fetcher, prepare
from .scope import Scope
from .urls import host_of

_POLICY_TTL_SECONDS = 24 * 3600
_OUTAGE_TTL_SECONDS = 600
_LONGEST_WAIT_SECONDS = 3600
_LONGEST_BACK_OFF_SECONDS = 60
_FAILURES_BEFORE_RECHECK = 3
_MARGIN = 1.01  # so that network jitter does not bring two requests closer than the rate allows


@dataclass
class _Host:
    """One host's pace and rules. All sources share it, so that two on one host do not double its load."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    ready_at: float = 0.0
    interval: float = 0.0
    failures: int = 0
    crawl_delay: float = 0.0
    policies: dict[str, tuple[Response, float]] = field(default_factory=dict)
    """Its robots.txt and tdmrep.json by URL, each with the time at which it expires."""
    robots: dict[str, Robots] = field(default_factory=dict)

    @property
    def is_closed(self) -> bool:
        return self.ready_at - time.monotonic() > max(_LONGEST_WAIT_SECONDS, self.interval, self.crawl_delay)


class PoliteFetcher:
    def __init__(self, settings: CrawlConfig, fetcher: Fetcher) -> None:
        self._settings, self._fetcher = settings, fetcher
        self._hosts: defaultdict[str, _Host] = defaultdict(_Host)
        self._connections = asyncio.Semaphore(settings.connections)
        self.opt_outs = SiteOptOuts()

    async def fetch(self, request: Request, scope: Scope, headers: Mapping[str, str]) -> Fetched:
        if refusal := scope.refusal(request):
            return _refused(request, scope, refusal)
        host = self._hosts[host_of(request.url)]
        host.interval = max(host.interval, _MARGIN / (scope.source.rate or self._settings.rate))
        async with host.turn:
            if refusal := await self._refusal(host, request, scope):
                return _refused(request, scope, refusal)
            fetched = await self._with_retries(host, request, scope, headers)
            host.failures = host.failures + 1 if fetched.response.is_transient else 0
            if host.failures >= _FAILURES_BEFORE_RECHECK:
                # Asking for robots.txt again tells a host that is gone from a few bad pages.
                host.policies, host.failures = {}, 0
            return fetched

    def policy_files(self, url: str) -> list[Response]:
        """Return the robots.txt and tdmrep.json of this URL's host, as far as it has answered for them."""
        policies = self._hosts[host_of(url)].policies.values()
        return [response for response, _ in policies if response.status and not response.is_transient]

    async def _refusal(self, host: _Host, request: Request, scope: Scope) -> Skip | None:
        """Return why the site does not want this request made, if it does not."""
        closed = Skip("host_closed", "the host asks for a wait of more than an hour")
        if host.is_closed:
            return closed
        # A missing robots.txt allows everything; a failing server, or a 429, allows nothing.
        robots = await self._policy(host, urljoin(request.url, ROBOTS_PATH), scope)
        if robots.reason == "private_address":
            return Skip(robots.reason, robots.detail)
        if robots.is_transient or robots.reason == "too_large":
            return Skip("robots_unreachable", f"{robots.request.url}: {robots.detail}")
        if not host.robots[robots.request.url].allows(request.url):
            return Skip("robots_disallowed", "the site's robots.txt forbids it")
        if request.role in ("page", "paper"):
            await self._policy(host, urljoin(request.url, TDM_PATH), scope)
            if not scope.source.permission and (file := self.opt_outs.opt_out(request.url)):
                return opted_out(file)
        return closed if host.is_closed else None

    async def _policy(self, host: _Host, url: str, scope: Scope) -> Response:
        """Return a policy file, fetched through any redirects unless a fresh copy is held."""
        response, expiry = host.policies.get(url, (None, 0.0))
        if response and time.monotonic() <= expiry:
            return response
        request = Request(url, "robots")
        while True:
            response = (await self._with_retries(host, request, scope, {})).response
            if response.reason or not response.redirect or host.is_closed:
                break
            request = request.redirected(response.redirect)
        response = replace(response, request=Request(url, "robots"), is_document=False)
        if url.endswith(ROBOTS_PATH):
            host.robots[url] = Robots(response.body)
            host.crawl_delay = host.robots[url].delay
            host.ready_at = max(host.ready_at, time.monotonic() + host.crawl_delay)
        answered = response.status and not response.is_transient
        if answered:
            self.opt_outs.read(url, response.body)
        host.policies[url] = response, time.monotonic() + (_POLICY_TTL_SECONDS if answered else _OUTAGE_TTL_SECONDS)
        return response

    async def _with_retries(self, host: _Host, request: Request, scope: Scope, headers: Mapping[str, str]) -> Fetched:
        """Fetch at the host's pace. A back-off is one more wait of the host's, so it slows its other requests too."""
        for tries in range(self._settings.retries + 1):
            await asyncio.sleep(host.ready_at - time.monotonic())
            async with self._connections:
                fetched = await self._fetcher.fetch(request, scope, headers)
            again = fetched.response.is_transient and tries < self._settings.retries
            back_off = min(2.0**tries, _LONGEST_BACK_OFF_SECONDS) if again else 0.0
            by_rate = host.interval - fetched.seconds_since_sent
            waits = (by_rate, host.crawl_delay, requested_wait(fetched.response.headers), back_off)
            host.ready_at = time.monotonic() + max(waits)
            if not again or host.is_closed:
                break
        return fetched


def _refused(request: Request, scope: Scope, refusal: Skip) -> Fetched:
    return prepare(Response(request, reason=refusal.reason, detail=refusal.detail), scope)


def requested_wait(headers: Mapping[str, str]) -> float:
    """Return the seconds to wait by Retry-After, or by the rate limit that Crossref announces."""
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
