"""The HTTP client, with its limits and its guard against private addresses, in this process or in Ray actors.

A fetcher does the costly part (HTTP, parsing and compression) and keeps no state, so losing one loses nothing.
"""

import asyncio
import importlib.metadata
import re
import socket
import time
import urllib.request
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import aiohttp
from yarl import URL

from mallam.config.sources import CrawlConfig
from mallam.errors import UserError
from mallam.url_keys import UrlKeys, without_keys

from ..pages import Skip
from ..robots import AGENT
from .archive import Request, Response, to_record
from .discovery import Findings, findings_of
from .scope import Scope
from .urls import host_of, is_public

_NOT_TEXT = re.compile(r"(?:image|audio|video|font)/|application/(?:zip|vnd\.(?!api)|msword)")
_REPEATABLE_HEADERS = ("x-robots-tag", "content-signal", "content-usage")
_KEEP_ALIVE_SECONDS = 4  # under the 5 s after which many servers hang up


def user_agent(contact: str | None) -> str:
    name = f"{AGENT}/{importlib.metadata.version('mallam')}"
    if contact and re.fullmatch(r"[^\s@:]+@\S+", contact):
        contact = f"mailto:{contact}"
    return f"{name} (language-model corpus crawler{f'; +{contact}' if contact else ''})"


def _environment_proxies(settings: CrawlConfig) -> dict[str, str]:
    """Return the proxy for each scheme, if `crawl.proxy` asks for one."""
    if not settings.proxy:
        return {}
    found = urllib.request.getproxies_environment()
    # Naming one proxy must not leave the other scheme to go out directly.
    default = found.get("all") or found.get("https") or found.get("http")
    if not default:
        raise UserError("crawl.proxy is on, but neither HTTPS_PROXY nor HTTP_PROXY is set. Set one, or turn it off.")
    proxies = {scheme: found.get(scheme, default) for scheme in ("http", "https")}
    proxies = {scheme: proxy if "://" in proxy else f"http://{proxy}" for scheme, proxy in proxies.items()}
    if not all(proxy.startswith(("http://", "https://")) for proxy in proxies.values()):
        raise UserError("crawl.proxy needs an http:// or https:// proxy in HTTPS_PROXY; SOCKS is not supported.")
    return proxies


class _PrivateAddress(OSError):
    pass


def _require_public(address: str) -> None:
    if not is_public(address):
        raise _PrivateAddress(f"{address} is a private address that the source does not name")


def _public_socket(address_info: Any) -> socket.socket:
    """Check the very address that is about to be dialled, so that no name or odd spelling can hide it."""
    family, kind, protocol, _, (address, *_) = address_info
    _require_public(address)
    return socket.socket(family, kind, protocol)


async def _note_sending(_session: Any, context: SimpleNamespace, _details: Any) -> None:
    context.trace_request_ctx["sent"] = time.monotonic()


@dataclass(frozen=True)
class Fetched:
    """A response, the requests that it leads to, and its WARC record."""

    response: Response
    findings: Findings
    record: bytes
    seconds_since_sent: float = 0.0


def prepare(response: Response, scope: Scope) -> Fetched:
    findings, skip = findings_of(response, scope)
    if skip:
        response = replace(response, reason=skip.reason, detail=skip.detail)
    response = replace(response, is_document=findings.is_document)
    return Fetched(response, findings, to_record(response))


class Fetcher:
    """Makes single requests. It keeps no cookies and follows no redirects: each hop must be allowed anew."""

    def __init__(self, settings: CrawlConfig, proxies: Mapping[str, str] | None = None) -> None:
        self._settings = settings
        self._proxies = _environment_proxies(settings) if proxies is None else proxies
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def fetch(self, request: Request, scope: Scope, headers: Mapping[str, str]) -> Fetched:
        keys, configured = scope.source.url_keys, scope.is_configured(request.url)
        times = {"sent": time.monotonic()}
        try:
            url = self._url(request, keys)
            proxy = await self._proxy_for(url, configured)
            async with self._session(guarded=not (configured or proxy)).get(
                url, headers=headers, proxy=proxy, allow_redirects=False, trace_request_ctx=times
            ) as reply:
                response = self._with_reason((await self._read(request, reply)).hiding(keys))
        except Skip as skip:
            response = Response(request, reason=skip.reason, detail=skip.detail)
        except TimeoutError:
            detail = f"no whole reply within {self._settings.timeout_seconds:g} s"
            response = Response(request, reason="timeout", detail=detail)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            response = _failure(request, error).hiding(keys)
        if request.role == "robots":
            fetched = Fetched(response, Findings(), b"")
        else:
            fetched = await asyncio.to_thread(prepare, response, scope)
        return replace(fetched, seconds_since_sent=time.monotonic() - times["sent"])

    async def _proxy_for(self, url: URL, configured: bool) -> str | None:
        """Return the proxy to use, if any. It dials the site, so the guard checks the site's addresses here."""
        if not self._proxies or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
            return None
        if not configured:
            for *_, address in await asyncio.get_running_loop().getaddrinfo(url.raw_host, url.port):
                _require_public(str(address[0]))
        return self._proxies[url.scheme]

    def _session(self, guarded: bool) -> aiohttp.ClientSession:
        if guarded not in self._sessions:
            trace = aiohttp.TraceConfig()
            trace.on_request_headers_sent.append(_note_sending)
            factory = _public_socket if guarded else None
            self._sessions[guarded] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, socket_factory=factory, keepalive_timeout=_KEEP_ALIVE_SECONDS),
                headers={"User-Agent": user_agent(self._settings.contact), "Accept-Encoding": "gzip, deflate"},
                timeout=aiohttp.ClientTimeout(total=self._settings.timeout_seconds),
                cookie_jar=aiohttp.DummyCookieJar(),
                trace_configs=[trace],
                max_field_size=65536,
            )
        return self._sessions[guarded]

    def _url(self, request: Request, keys: UrlKeys) -> URL:
        url = URL(keys.reveal(request.url.partition("#")[0]), encoded=True)
        mail = re.search(r"[\w.+-]+@[\w.-]+", self._settings.contact or "")
        return url.extend_query(mailto=mail[0]) if mail and request.role == "search" else url

    async def _read(self, request: Request, reply: aiohttp.ClientResponse) -> Response:
        if reply.status == 407:  # not the site's answer, so it must not count as a missing robots.txt or page
            raise Skip("connection_failed", "the proxy refused its name and password (HTTP status 407)")
        headers = {name.lower(): _printable(value) for name, value in reply.headers.items()}
        headers.pop("set-cookie", None)
        for name in headers.keys() & _REPEATABLE_HEADERS:
            headers[name] = _printable(", ".join(reply.headers.getall(name)))
        if not 200 <= reply.status < 300:
            return Response(request, reply.status, headers)
        if _NOT_TEXT.match(headers.get("content-type", "")):
            raise Skip("not_text", headers["content-type"])
        body = bytearray()
        async for chunk in reply.content.iter_any():
            body += chunk
            if len(body) > self._settings.max_body:
                raise Skip("too_large", f"more than crawl.max_body, {self._settings.max_body:,} bytes")
        return Response(request, reply.status, headers, bytes(body))

    def _with_reason(self, response: Response) -> Response:
        chain = (*response.request.via, response.request.url)
        if response.ok or response.status == 304:
            return response
        if response.redirect is None:
            if 300 <= response.status < 400:
                return replace(response, reason="bad_redirect", detail=f"to {response.headers.get('location')}")
            return replace(response, reason=f"http_{response.status}", detail=f"HTTP status {response.status}")
        if response.redirect in chain or len(chain) > self._settings.max_redirects:
            return replace(response, reason="too_many_redirects", detail=f"starting from {chain[0]}")
        return response


def _printable(value: str) -> str:
    """Escape the bytes that are not ASCII, which is what they mean in a Location header."""
    raw = value.encode("utf-8", "surrogateescape")
    return re.sub(rb"[^ -~]", lambda byte: b"%%%02X" % ord(byte[0]), raw).decode()


def _failure(request: Request, error: Exception) -> Response:
    cause = getattr(error, "os_error", error)
    if isinstance(cause, _PrivateAddress) or "private address" in str(cause):  # several are joined as text
        return Response(request, reason="private_address", detail=str(cause))
    reason = "bad_address" if isinstance(error, ValueError) and not isinstance(error, OSError) else "connection_failed"
    detail = without_keys(" ".join(str(error).split()))  # it may quote the proxy's password
    return Response(request, reason=reason, detail=detail or type(error).__name__)


def worker_of(host: str, workers: int) -> int:
    return zlib.crc32(host.encode()) % workers


class RayFetcher(Fetcher):
    """Divides the hosts among Ray actors."""

    def __init__(self, settings: CrawlConfig, workers: int | None) -> None:
        import ray

        super().__init__(settings)
        count = workers or max(1, sum(node["Alive"] for node in ray.nodes()))
        # They mostly wait, so they reserve no core: extraction must be able to run beside them.
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=5, scheduling_strategy="SPREAD")
        self._actors = [actor(Fetcher).remote(settings, self._proxies) for _ in range(count)]

    async def fetch(self, request: Request, scope: Scope, headers: Mapping[str, str]) -> Fetched:
        if scope.source.url_keys:  # the keys are in this process's environment
            return await super().fetch(request, scope, headers)
        actor = self._actors[worker_of(host_of(request.url), len(self._actors))]
        fetched: Fetched = await actor.fetch.remote(request, scope, headers)
        return fetched

    async def close(self) -> None:
        import ray

        await super().close()
        for actor in self._actors:
            ray.kill(actor)
