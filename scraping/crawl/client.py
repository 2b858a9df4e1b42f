"""One HTTP request, within the limits on time and size, and only to an address that is allowed."""

import asyncio
import importlib.metadata
import re
import socket
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Protocol

import aiohttp
from yarl import URL

from mallam.config.sources import CrawlConfig

from ..pages import Skip
from .archive import Request, Response, to_record
from .discovery import Findings, examine
from .scope import Scope
from .urls import host_of, is_public

AGENT = "mallam"
_NOT_TEXT = re.compile(r"(?:image|audio|video|font)/|application/(?:zip|vnd\.(?!api)|msword)")
_KEEP_ALIVE_SECONDS = 4  # under the 5 s after which many servers hang up


def user_agent(contact: str | None) -> str:
    name = f"{AGENT}/{importlib.metadata.version('mallam')}"
    if contact and re.fullmatch(r"[^\s@:]+@\S+", contact):
        contact = f"mailto:{contact}"
    return f"{name} (language-model corpus crawler{f'; +{contact}' if contact else ''})"


class _PrivateAddress(OSError):
    pass


def _public_socket(address_info: Any) -> socket.socket:
    """Checks the very address that is about to be dialled, so no name or odd spelling can hide it."""
    family, kind, protocol, _, (address, *_) = address_info
    if not is_public(address):
        raise _PrivateAddress(f"{address} is a private address that the source does not name")
    return socket.socket(family, kind, protocol)


async def _note_sending(_session: Any, context: SimpleNamespace, _details: Any) -> None:
    context.trace_request_ctx["sent"] = time.monotonic()


class Client:
    """Keeps no cookies and follows no redirects: each hop is a request that must be allowed anew."""

    def __init__(self, settings: CrawlConfig) -> None:
        self._settings = settings
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def get(self, request: Request, configured: bool, headers: Mapping[str, str]) -> tuple[Response, float]:
        """The response, and when the request went out. Only a `configured` host may be private."""
        times = {"sent": time.monotonic()}
        try:
            session, url = self._session(configured), self._address(request)
            async with session.get(url, headers=headers, allow_redirects=False, trace_request_ctx=times) as reply:
                response = self._judge(await self._read(request, reply))
        except Skip as skip:
            response = Response(request, reason=skip.reason, detail=skip.detail)
        except TimeoutError:
            detail = f"no whole reply within {self._settings.timeout_seconds:g} s"
            response = Response(request, reason="timeout", detail=detail)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            response = _failure(request, error)
        return response, times["sent"]

    def _session(self, configured: bool) -> aiohttp.ClientSession:
        if configured not in self._sessions:
            trace = aiohttp.TraceConfig()
            trace.on_request_headers_sent.append(_note_sending)
            factory = None if configured else _public_socket
            self._sessions[configured] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, socket_factory=factory, keepalive_timeout=_KEEP_ALIVE_SECONDS),
                headers={"User-Agent": user_agent(self._settings.contact), "Accept-Encoding": "gzip, deflate"},
                timeout=aiohttp.ClientTimeout(total=self._settings.timeout_seconds),
                cookie_jar=aiohttp.DummyCookieJar(),
                trace_configs=[trace],
                max_field_size=65536,
            )
        return self._sessions[configured]

    def _address(self, request: Request) -> URL:
        url = URL(request.url.partition("#")[0], encoded=True)
        mail = re.search(r"[\w.+-]+@[\w.-]+", self._settings.contact or "")
        return url.extend_query(mailto=mail[0]) if mail and request.role == "search" else url

    async def _read(self, request: Request, reply: aiohttp.ClientResponse) -> Response:
        headers = {name.lower(): _printable(value) for name, value in reply.headers.items()}
        headers.pop("set-cookie", None)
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

    def _judge(self, response: Response) -> Response:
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
    """Bytes that are not ASCII become escapes, which is what they mean in a Location."""
    raw = value.encode("utf-8", "surrogateescape")
    return re.sub(rb"[^ -~]", lambda byte: b"%%%02X" % ord(byte[0]), raw).decode()


def _failure(request: Request, error: Exception) -> Response:
    cause = getattr(error, "os_error", error)
    if isinstance(cause, _PrivateAddress) or "private address" in str(cause):  # several are joined as text
        return Response(request, reason="private_address", detail=str(cause))
    reason = "bad_address" if isinstance(error, ValueError) and not isinstance(error, OSError) else "connection_failed"
    return Response(request, reason=reason, detail=" ".join(str(error).split()) or type(error).__name__)


@dataclass(frozen=True)
class Visit:
    response: Response
    findings: Findings
    record: bytes
    seconds_since_sent: float = 0.0


def findings_of(response: Response, scope: Scope) -> tuple[Findings, Skip | None]:
    """What the response leads to, or why that cannot be told. One odd page never stops a crawl."""
    try:
        return examine(response, scope), None
    except Skip as skip:
        return Findings(), skip
    except Exception as error:
        return Findings(), Skip("unreadable", f"{type(error).__name__}: {error}")


def prepare(response: Response, scope: Scope) -> Visit:
    findings, skip = findings_of(response, scope)
    if skip:
        response = replace(response, reason=skip.reason, detail=skip.detail)
    response = replace(response, is_document=findings.is_document)
    return Visit(response, findings, to_record(response))


class Visitor(Protocol):
    async def visit(self, request: Request, scope: Scope, headers: Mapping[str, str]) -> Visit: ...

    async def close(self) -> None: ...


class LocalVisitor:
    def __init__(self, settings: CrawlConfig) -> None:
        self._client = Client(settings)

    async def visit(self, request: Request, scope: Scope, headers: Mapping[str, str]) -> Visit:
        response, sent = await self._client.get(request, scope.is_configured(request.url), headers)
        if request.role == "robots":
            visit = Visit(response, Findings(), b"")
        else:
            visit = await asyncio.to_thread(prepare, response, scope)
        return replace(visit, seconds_since_sent=time.monotonic() - sent)

    async def close(self) -> None:
        await self._client.close()


def worker_of(host: str, workers: int) -> int:
    return zlib.crc32(host.encode()) % workers


class RayVisitors:
    def __init__(self, settings: CrawlConfig, workers: int | None) -> None:
        import ray

        self._count = workers or max(1, sum(node["Alive"] for node in ray.nodes()))
        # They mostly wait, so they reserve no core: extraction must be able to run beside them.
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=5, scheduling_strategy="SPREAD")
        self._actors = [actor(LocalVisitor).remote(settings) for _ in range(self._count)]

    async def visit(self, request: Request, scope: Scope, headers: Mapping[str, str]) -> Visit:
        actor = self._actors[worker_of(host_of(request.url), self._count)]
        visit: Visit = await actor.visit.remote(request, scope, headers)
        return visit

    async def close(self) -> None:
        import ray

        for actor in self._actors:
            ray.kill(actor)
