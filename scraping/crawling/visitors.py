"""Who makes the requests: this process, or Ray actors among which the hosts are divided.

A visitor does the costly part (HTTP, parsing and compression) and keeps nothing, so losing one loses nothing.
"""

import asyncio
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from mallam.config.sources import CrawlConfig

from ..pages import Skip
from .archive import to_record
from .client import Client
from .discovery import Findings, examine
from .messages import Request, Response
from .scope import Scope
from .urls import host_of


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
