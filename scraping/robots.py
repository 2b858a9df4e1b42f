"""What a site permits: crawling, by robots.txt (RFC 9309), and training, by its AI opt-outs."""

import json
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlsplit

from protego import Protego

AGENT = "mallam"
ROBOTS_PATH = "/robots.txt"
TDM_PATH = "/.well-known/tdmrep.json"
MAX_ROBOTS_BYTES = 512_000

_BYTE_ORDER_MARK = re.compile(rb"\A\xef(?:\xbb\xbf?)?")
_USER_AGENT = re.compile(r"user[- ]?agent(?:\s*:|\s)\s*(\*(?!\S)|[\w-]*\*?)", re.I)
_RULE = re.compile(r"dis+a?l|allow|crawl[- ]delay|request[- ]rate|content-(?:signal|usage)", re.I)
_SIGNAL = re.compile(r"content-(?:signal|usage)\s*:\s*(/\S*)?(.*)", re.I)
_TRAINING = re.compile(r"(?<![\w-])(?:ai-train|train-ai)\s*=\s*\"?([yn])", re.I)
_NO_AI = re.compile(rf"(?:^|[,;])(?:\s*{AGENT}\s*:)?[\w\s-]*?\bnoai\b", re.I)


def _lines_for(agent: str, content: bytes) -> list[str]:
    """Return the rules of the groups that name exactly this agent, or else those of the `*` groups.

    Protego would also take a group whose name is a prefix of the agent's, and it ignores Content-Signal.
    """
    if len(content) > MAX_ROBOTS_BYTES:
        content = content[:MAX_ROBOTS_BYTES].rpartition(b"\n")[0]
    groups: dict[str, list[str]] = {}
    names, has_rules = set[str](), False
    for raw in _BYTE_ORDER_MARK.sub(b"", content).splitlines():
        line = raw.decode("utf-8", "replace").partition("#")[0].strip()
        if named := _USER_AGENT.match(line):
            name = named[1].lower().removesuffix("*") or named[1]
            names, has_rules = set() if has_rules else names, False
            names.add(name)
            groups.setdefault(name, [])
        elif _RULE.match(line):
            has_rules = True
            for name in {agent, "*"} & names if names else [""]:
                groups.setdefault(name, []).append(line)
    own = groups.get(agent, groups.get("*", []))
    # A signal outside any group, or in `*` when our own group has none, still states the owner's wish.
    general = [] if any(map(_SIGNAL.match, own)) else groups.get("*", [])
    return [*own, *filter(_SIGNAL.match, [*general, *groups.get("", [])])]


class Robots:
    """The crawling rules of one origin."""

    def __init__(self, content: bytes = b"", agent: str = AGENT) -> None:
        self._rules = Protego.parse("\n".join(["User-agent: *", *_lines_for(agent.lower(), content)]))

    def allows(self, url: str) -> bool:
        return self._rules.can_fetch(url, AGENT)

    @property
    def delay(self) -> float:
        rate = self._rules.request_rate(AGENT)
        return max(self._rules.crawl_delay(AGENT) or 0.0, rate.seconds / rate.requests if rate else 0.0)


def page_opt_out(fields: Iterable[tuple[str, str]]) -> str | None:
    """Return the HTTP header or meta tag, of these names and values, that opts the page out of AI training."""
    for name, value in fields:
        match name.lower():
            case "x-robots-tag" | "robots" | "mallam":
                opts_out = bool(_NO_AI.search(value))
            case "content-signal" | "content-usage":
                opts_out = "n" in map(str.lower, _TRAINING.findall(value))
            case other:
                opts_out = other == "tdm-reservation" and value.strip().startswith("1")
        if opts_out:
            return f"{name}: {value}"
    return None


class SiteOptOuts:
    """The opt-outs in the robots.txt and tdmrep.json files of any number of sites."""

    def __init__(self) -> None:
        self._rules: dict[tuple[str, str], list[tuple[str, bool]]] = {}
        """By host and file: path patterns, each with whether it is reserved. The first match wins."""

    @staticmethod
    def is_policy(url: str) -> bool:
        return url.endswith((ROBOTS_PATH, TDM_PATH)) and urlsplit(url).path in (ROBOTS_PATH, TDM_PATH)

    def read(self, url: str, content: bytes) -> None:
        """Replace what is known from the policy file at this URL."""
        parts = urlsplit(url)
        rules = _signals(content) if parts.path == ROBOTS_PATH else list(_reservations(content))
        self._rules.pop((parts.netloc, parts.path), None)
        if any(reserved for _, reserved in rules):
            self._rules[parts.netloc, parts.path] = rules

    def has_rules_from(self, url: str) -> bool:
        return urlsplit(url)[1:3] in self._rules

    def opt_out(self, url: str) -> str | None:
        """Return the name of the file that opts this URL out of AI training, if any does."""
        if not self._rules:
            return None
        parts = urlsplit(url)
        path = unquote(f"{parts.path or '/'}{'?' if parts.query else ''}{parts.query}")
        for file in (ROBOTS_PATH, TDM_PATH):
            rules = self._rules.get((parts.netloc, file), [])
            if next((reserved for pattern, reserved in rules if _matches(pattern, path)), False):
                return file
        return None


def _signals(robots: bytes) -> list[tuple[str, bool]]:
    """As with Allow and Disallow, the longest path wins. Of two for one path, the refusal wins."""
    lines = filter(None, map(_SIGNAL.match, _lines_for(AGENT, robots)))
    rules = [(line[1] or "/", answer.lower() == "n") for line in lines for answer in _TRAINING.findall(line[2])]
    return sorted(rules, key=lambda rule: (len(rule[0]), rule[1]), reverse=True)


def _reservations(tdmrep: bytes) -> Iterator[tuple[str, bool]]:
    try:
        rules = json.loads(tdmrep)
    except (ValueError, RecursionError):  # many sites answer any path with their home page
        return
    for rule in rules if isinstance(rules, list) else [rules]:
        if isinstance(rule, dict) and "tdm-reservation" in rule:
            yield str(rule.get("location", "/")), rule["tdm-reservation"] in (1, "1")


def _matches(pattern: str, path: str) -> bool:
    """Match a path pattern of robots.txt: a prefix, with `*` for anything and `$` for the end."""
    literal = unquote(pattern.removesuffix("$")).replace("[", "[[]").replace("?", "[?]")
    return fnmatchcase(path, literal if pattern.endswith("$") else f"{literal}*")
