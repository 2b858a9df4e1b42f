"""Keeps the API keys in a source's URLs out of everything that is stored, shown or pushed.

A URL holds `${NAME}` in place of its key from the moment the config is loaded. Only a request gets the key itself.
"""

import os
import re
from collections.abc import Callable
from typing import Any, AnyStr
from urllib.parse import quote, unquote

from .errors import UserError

# Normalizing a URL may escape the braces.
_VARIABLE = re.compile(r"(?:\$|%24)(?:\{|%7B)([A-Za-z_]\w*)(?:\}|%7D)", re.IGNORECASE)
_PARAMETER = re.compile(r"(?<=[?&;])([\w.%\[\]-]+)=([^&#\s\"'<>]+)")
_PASSWORD = re.compile(r"(://[^/?#:@\s]*):[^/?#\s]+@")
_HOST = re.compile(r"\w+://([^/?#]*)")
_ALWAYS_A_KEY = re.compile(
    r"(api|app|access|auth|client|consumer|developer|license|private|secret|subscription|user)(key|token)$"
    r"|(secret|password|passwd|signature|credential|securitytoken)$"
)
# `?key=banjir` is a search, so these count only with a value that no one would type. A page's token is a cursor.
_MAYBE_A_KEY = re.compile(r"(?!.*(page|next|cursor|continu|resum)).*(key|token|auth|appid|sig|jwt|pass|pwd|sessionid)")
_RANDOM = re.compile(r"(?=.*[A-Za-z])(?=.*\d).{8,}|(?=.*[a-z][A-Z])[\w.-]{16,}|\d{10,}|[A-Za-z]{20,}")
# No one searches by these, so a value of any letters counts.
_USUALLY_A_KEY = re.compile(r"(?!\w*(page|next|cursor|continu|resum))\w*(token|jwt|pwd|appid|sessionid)=.{8}")
# These also name a product or a version, so only a long value counts.
_SELDOM_A_KEY = re.compile(r"(api|bearer|clientid|code)=(?=.*[A-Za-z])(?=.*\d)[^-]{20}")
_SHORTEST_UNIQUE = 8


def without_keys(text: str, replacement: Callable[[str, str], str] = lambda name, value: "REDACTED") -> str:
    """Replaces each query parameter's value that looks like a key, in a URL or in a message that quotes one."""

    def replace(match: re.Match[str]) -> str:
        name, value = match.groups()
        plain = re.sub(r"[\W_]", "", unquote(name)).lower()
        is_key = _ALWAYS_A_KEY.search(plain) or (_MAYBE_A_KEY.fullmatch(plain) and _RANDOM.fullmatch(value))
        is_key = is_key or _USUALLY_A_KEY.match(f"{plain}={value}") or _SELDOM_A_KEY.match(f"{plain}={value}")
        return f"{name}={replacement(name, value)}" if is_key and not re.search(r"\{|%7[Bb]", value) else match[0]

    return _PARAMETER.sub(replace, _PASSWORD.sub(r"\1:REDACTED@", text))


class UrlKeys:
    """The keys of one source. Each is sent only to the hosts in whose URLs the user wrote it."""

    def __init__(self) -> None:
        self._hosts: dict[str, set[str]] = {}
        self._typed: dict[str, str] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UrlKeys) and vars(self) == vars(other)

    def __bool__(self) -> bool:
        return bool(self._hosts)

    def collect(self, value: Any) -> Any:
        """Notes the variables in a config value's URLs, and returns it with a variable for each key typed into one."""
        if isinstance(value, dict):
            return {key: self.collect(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.collect(inner) for inner in value]
        if not isinstance(value, str) or not (host := _host(value)):
            return value
        url = without_keys(value, lambda name, key: self._variable_for(f"{name}_{host}", key))
        for variable in _VARIABLE.findall(url):
            self._hosts.setdefault(variable, set()).add(host)
        return url

    def check(self) -> None:
        """Raises a UserError unless every key is known."""
        for variable in self._hosts:
            if not self._key(variable):
                raise UserError(f"A source's URL needs the environment variable {variable}, which is not set. Set it.")

    def reveal(self, url: str) -> str:
        """The URL to request. A variable that a fetched page made up is never expanded."""
        self.check()
        host = _host(url)
        return _VARIABLE.sub(lambda m: self._key(m[1]) if host in self._hosts.get(m[1], ()) else m[0], url)

    def hide(self, content: AnyStr) -> AnyStr:
        """Puts the variables back wherever a reply, a header or an error message repeats a key."""
        if not self._hosts:
            return content
        text = content.decode("latin-1") if isinstance(content, bytes) else content
        for variable in self._hosts:
            if key := self._key(variable):
                plain = unquote(key)
                spellings = {key, plain, plain.replace("/", "\\/"), quote(plain), quote(plain, ""), quote(key, "")}
                pattern = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
                pattern = pattern if len(plain) >= _SHORTEST_UNIQUE else rf"(?<==)(?:{pattern})(?!\w)"
                text = re.sub(pattern, f"${{{variable}}}", text)
        return text.encode("latin-1") if isinstance(content, bytes) else text

    def _key(self, variable: str) -> str:
        """As it is written in a URL."""
        return self._typed.get(variable) or quote(os.environ.get(variable, "").strip(), safe="%:")

    def _variable_for(self, stem: str, key: str) -> str:
        variable = re.sub(r"\W", "_", stem, flags=re.ASCII).upper()
        while self._typed.setdefault(variable, key) != key:
            variable += "_"
        return f"${{{variable}}}"


def _host(url: str) -> str:
    match = _HOST.match(url.strip())
    return re.sub(r"^.*@|^www\.|:(80|443)$", "", match[1].lower()) if match else ""
