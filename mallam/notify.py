"""Sends a message to Slack, Discord, Telegram and the like through Apprise, or as plain JSON to any other URL."""

import os
import re
import threading
import time
from collections.abc import Mapping
from typing import Any

from .config import RunConfig
from .console import harmless_writes, warn
from .errors import UserError
from .retry import retry

_TIMEOUT_S = 10.0
_RETRY_S = 120.0
_CHAT_WEBHOOK = re.compile(r"https://(hooks\.slack\.com/services|discord(app)?\.com/api/webhooks)/")
_sending: list[threading.Thread] = []


class _NotDelivered(Exception):
    """Its text never holds the URL, which is a secret."""

    def __init__(self, reason: str, transient: bool = True) -> None:
        super().__init__(reason)
        self.transient = transient


def check_urls(config: RunConfig) -> None:
    """Refuses a URL that could never be used, while the user is still there to see it."""
    for url in _urls(config):
        if not _is_plain(url) and not _service(url):
            raise UserError(
                f"{config.train.webhook_env} holds something that is neither an http(s) URL nor one that Apprise "
                "knows, such as tgram://BOT_TOKEN/CHAT_ID. Correct it, or unset the variable."
            )


def notify(config: RunConfig, text: str, fields: Mapping[str, Any]) -> None:
    """Sends in the background. A failure is a warning, and never reaches the caller."""
    body = {**fields, "text": f"{config.run_dir.name}: {text}", "run": config.run_dir.name}
    _sending[:] = [thread for thread in _sending if thread.is_alive()]
    for url in _urls(config):
        thread = threading.Thread(target=_deliver, args=(url, body), name="notify", daemon=True)
        thread.start()
        _sending.append(thread)


def flush() -> None:
    """Gives the messages that are on their way a few seconds, before the process ends."""
    deadline = time.monotonic() + _TIMEOUT_S
    while _sending:
        _sending.pop().join(max(deadline - time.monotonic(), 0))


def _urls(config: RunConfig) -> list[str]:
    return os.environ.get(config.train.webhook_env, "").split()


def _is_plain(url: str) -> bool:
    return url.startswith(("http://", "https://")) and not _CHAT_WEBHOOK.match(url)


def _service(url: str) -> Any:
    import apprise

    return apprise.Apprise(url, asset=apprise.AppriseAsset(app_id="mallam", image_url_mask="", image_url_logo=""))


def _deliver(url: str, body: dict[str, Any]) -> None:
    send = _post_json if _is_plain(url) else _post_to_service
    try:
        retry(
            lambda: send(url, body),
            on=lambda error: isinstance(error, _NotDelivered) and error.transient,
            timeout_s=_RETRY_S,
            first_pause_s=1,
            max_pause_s=30,
        )
    except _NotDelivered as error:
        with harmless_writes():
            warn(f"A notification was not delivered ({error}). Training is not affected.")


def _post_to_service(url: str, body: dict[str, Any]) -> None:
    if not _service(url).notify(body["text"], body_format="text"):
        raise _NotDelivered("the service refused it, or did not answer")


def _post_json(url: str, body: dict[str, Any]) -> None:
    import requests

    try:
        status = requests.post(url, json=body, headers={"User-Agent": "mallam"}, timeout=_TIMEOUT_S).status_code
    except (requests.RequestException, ValueError) as error:
        raise _NotDelivered(
            type(error).__name__, isinstance(error, requests.ConnectionError | requests.Timeout)
        ) from None
    if status >= 400:
        raise _NotDelivered(f"HTTP status {status}", status in (408, 429) or status >= 500)
