"""Finds the items, texts and addresses in the reply of a JSON API."""

import html
import re
from typing import Any

from mallam.config.sources import JsonApi
from mallam.readers import BadRow
from mallam.readers.rows import parse_json

from ..pages import Page, Skip
from .layout import fragment_text

_TAG = re.compile(r"</[a-z]\w*>|<(?:br|p|img)\b[^>]*>", re.I)


def load_json(page: Page) -> Any:
    try:
        return parse_json(page.text)
    except BadRow as error:
        raise Skip("bad_reply", str(error)) from None


def values_at(value: Any, path: str) -> list[Any]:
    """Return all the values at a dotted path. It runs through every element of a list, unless it gives an index."""
    found = [value]
    for key in filter(None, path.removeprefix("$").replace("[*]", "").replace("[]", "").split(".")):
        found = [child for parent in found for child in _children(parent, key)]
    spread = [each for one in found for each in (one if isinstance(one, list) else [one])]
    return [each for each in spread if each is not None]


def _children(parent: Any, key: str) -> list[Any]:
    if isinstance(parent, dict):
        return [parent[key]] if key in parent else []
    if not isinstance(parent, list):
        return []
    if key.isdecimal():
        return parent[int(key) : int(key) + 1]
    return [child for element in parent for child in _children(element, key)]


def item_text(item: Any, api: JsonApi) -> str:
    values = [value for path in api.text for value in values_at(item, path) if isinstance(value, str)]
    texts = [fragment_text(value) if _TAG.search(value) else html.unescape(value).strip() for value in values]
    return "\n\n".join(filter(None, texts))
