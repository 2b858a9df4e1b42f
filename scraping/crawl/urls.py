"""Normalises URLs, and judges what a URL alone tells: its host, a private address, a crawler trap."""

import ipaddress
import re
from urllib.parse import urljoin, urlsplit

from yarl import URL

MAX_URL_LENGTH = 2048

_NOISE = re.compile(
    r"(?:phpsessid|jsessionid|aspsessionid\w*|sess(?:ion)?_?id|cfid|cftoken|zenid|oscsid|csrfkey|_xftoken"
    r"|utm_\w+|fbclid|gclid|replytocom)=.*"
    r"|(?:s|sid|sess|session)=(?:[0-9a-f]{26,40}|(?=.*[a-z])[0-9a-z]{20,})",  # short: a search, a story or a sitting
    re.I,
)
_TOKEN = re.compile(r"(?<==)(?=[a-z]*\d)\w{8,}|\b(?=[a-z]*\d)[a-z\d]{16,}", re.I)
_PATH_SESSION = re.compile(r";(?:jsessionid|phpsessid|sid)=[^/]*|/\(S\(\w+\)\)", re.I)
_NOT_TEXT = re.compile(
    r"\.(?:jpe?g|png|gif|webp|avif|svg|ico|bmp|tiff?|mp[34]|m4[av]|avi|mov|mkv|webm|wav|ogg|flv|zip|rar|7z|tar|gz"
    r"|exe|apk|dmg|iso|css|js|woff2?|ttf|docx?|xlsx?|pptx?)$",
    re.I,
)
# Logging in, replying, and the other views of a thread that forum software links from every post.
_ACTIONS = re.compile(
    r"/(?:wp-login|xmlrpc|ucp|posting|memberlist|newreply|newthread|printthread|showpost|sendmessage)\.php"
    r"|/(?:login|logout|register|wp-admin)(?:\.php|/|\?|$)"
    r"|[?&](?:do|act|action|mod|view|goto)=(?:log(?:in|out|ging)|reg(?:ister)?|reply|reportcomment|print\w*"
    r"|findcomment|findpost|get\w+comment|redirect|newpost|lastpost|next\w*|previous)(?:&|$)"
    r"|[?&](?:do|act|action|mod)=(?:post|report)(?:&|$)"  # with view=, these name a page to read
    r"|viewtopic\.php\?(?!(?:.*&)?t=)(?:.*&)?p=|[?&](?:authorid|ordertype)="
    r"|[/?]threads/[^/]+/(?:post-\d+|latest|unread|reply)|/goto/post|/posts/\d+/(?:react|report|bookmark|share)"
    r"|/t/[^/]*[^/\d][^/]*/\d+/(?:\d+|print|last)$",
    re.I,
)
_CALENDAR = re.compile(
    r"calendar|kalendar|takwim|[/?&](?:year|month|week|day|date|tahun|bulan|tarikh|events?)\b"
    r"|(?<!\d)[12]\d{3}[-/_]?[01]?\d(?:[-/_]?[0-3]?\d)?(?:/?$|&|\.html?$)",
    re.I,
)


def normalise(link: str, base: str = "") -> str | None:
    """Return the absolute URL without fragment, session or tracking, or None unless it is plain http(s)."""
    try:
        url = URL(urljoin(base, link.strip()))
        if url.scheme not in ("http", "https") or not url.raw_host or url.raw_user is not None:
            return None
        query = "&".join(pair for pair in url.raw_query_string.split("&") if pair and not _NOISE.fullmatch(pair))
        path = _PATH_SESSION.sub("", url.raw_path) or "/"
        return f"{url.scheme}://{url.host_port_subcomponent}{path}{'?' if query else ''}{query}"
    except ValueError:
        return None


def host_of(url: str) -> str:
    """Return the host, with its port if that is unusual. Rates and scopes go by it."""
    return urlsplit(url).netloc


def is_public(address: str) -> bool:
    """Tell whether an IP address is on the public internet. Anything that cannot be parsed as one is not."""
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(int(ip) % 2**32) if ip in ipaddress.ip_network("64:ff9b::/96") else None
        if inner := ip.ipv4_mapped or ip.sixtofour or translated:
            return is_public(str(inner))
        if ip.is_site_local or ip.is_reserved:
            return False
    return ip.is_global and not ip.is_multicast


def is_worth_following(url: str) -> bool:
    """Return False for media, for actions such as logging in, and for paths that grow without end."""
    path = urlsplit(url).path
    segments = [segment for segment in path.split("/") if segment and not segment.isdigit()]
    endless = path.count("/") > 20 or any(segments.count(segment) > 3 for segment in segments)
    return not (len(url) > MAX_URL_LENGTH or endless or _NOT_TEXT.search(path) or _ACTIONS.search(url))


def looks_like_calendar(url: str) -> bool:
    return bool(_CALENDAR.search(url, len("https://") + len(host_of(url)) - 1))


def without_tokens(url: str) -> str:
    """Remove what could be a session id under a name that we do not know."""
    return _TOKEN.sub("", url)


def shape_of(url: str) -> str:
    """Return what the URLs of one endless series have in common."""
    host = host_of(url)
    return host + re.sub(r"-?\b(?=[a-zA-Z]*\d)[a-zA-Z\d]+", "0", url.partition(host)[2])
