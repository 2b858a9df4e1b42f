"""Turns pages into the rows of documents and of drops: HTML, PDF, plain text, and the replies of JSON APIs."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urljoin

from lxml.html import HtmlElement

from mallam.config.sources import JsonApi, Source
from mallam.console import without_surrogates

from ..pages import Page, Skip, opted_out
from ..robots import page_opt_out
from . import articles, forums, layout, markup
from .json_api import item_text, load_json, values_at
from .pdf import pdf_text

Row = dict[str, Any]
Templates = Mapping[str, Collection[str]]
"""For each site, the text of the blocks that its pages repeat."""
_META_TAG = re.compile(rb"<[Mm][Ee][Tt][Aa]\s[^<>]*>")
_MAY_OPT_OUT = re.compile(rb"noai|train|tdm-", re.I)
_XMP_RESERVATION = re.compile(rb"tdm:reservation(?:=[\"']|>\s*)1")
_TEMPLATE_SAMPLE = 20
_THREAD_CHARACTERS = 1_000_000  # a longer thread is cut between pages
# What a wrong charset leaves: undecodable bytes, control codes, a run of accents, or a symbol inside a word.
_GARBLE = re.compile(r"[\ufffd\x00-\x08\x80-\x9f]|([¡-ÿ])(?!\1\1)[¡-ÿ]{4,}|[¡-¬¯±³¶¸¹¼-¿](?<=[a-z].)(?=[a-z])")


@dataclass(frozen=True)
class Content:
    """What one page says: running text, or the posts of a thread."""

    text: str = ""
    posts: list[forums.Post] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)


def _dropped(page: Page, skip: Skip) -> Row:
    """Return the row for a dropped page, which is one with a `reason`."""
    return _row(page, "", {}) | {"reason": skip.reason, "detail": without_surrogates(skip.detail)}


def learn_templates(pages: Iterable[Page], source: Source) -> Templates:
    """Learn each site's template from an even sample of its pages among these."""
    if source.extractor == "fast" or source.select.text or source.select.posts:
        return {}
    sites = defaultdict(list)
    for page in pages:
        if page.kind == "html" and not page.skip:
            sites[page.site].append(page)
    return {
        site: articles.site_template(_trees(own[:: max(1, len(own) // _TEMPLATE_SAMPLE)]))
        for site, own in sites.items()
        if len(own) >= articles.FEWEST_TEMPLATE_PAGES
    }


def _trees(pages: list[Page]) -> Iterator[HtmlElement]:
    for page in pages:
        with contextlib.suppress(Skip):  # it is counted when its text is taken
            yield markup.parse(page.text)


def rows_of(pages: Iterable[Page], source: Source, templates: Templates | None = None) -> Iterator[Row]:
    """Yield the rows for pages that may be those of one thread, in its order. A failure costs its own page only."""
    thread: list[tuple[Page, Content]] = []
    length = 0
    for page in pages:
        try:
            if page.skip:
                raise page.skip
            if not source.permission and (signal := page.opt_out or _declared_opt_out(page)):
                raise opted_out(signal)
            if source.api and source.api.text and page.kind != "pdf":
                yield from _api_rows(page, source.api)
            elif not (content := read_page(page, source, (templates or {}).get(page.site, ()))).posts:
                yield _row(page, content.text, content.meta)
            elif any(content.posts == earlier.posts for _, earlier in thread):
                raise Skip("repeated_page", "another address gave the same posts")
            else:
                thread.append((page, content))
                length += sum(len(passage.text) for post in content.posts for passage in post)
        except Skip as skip:
            yield _dropped(page, skip)
        except Exception as error:
            yield _dropped(page, Skip("unreadable", f"{type(error).__name__}: {error}"))
        if length > _THREAD_CHARACTERS:
            yield _thread_row(thread)
            thread, length = [], 0
    if thread:
        yield _thread_row(thread)


def _declared_opt_out(page: Page) -> str | None:
    """Return the opt-out in a page's meta tags, or in a PDF's XMP metadata."""
    if page.kind == "pdf":
        return "tdm:reservation" if _XMP_RESERVATION.search(page.body) else None
    ascii_only = page.body.replace(b"\0", b"") if b"\0" in page.body[:100] else page.body  # UTF-16
    tags = [tag for tag in _META_TAG.findall(ascii_only) if _MAY_OPT_OUT.search(tag)] if page.kind == "html" else []
    metas = markup.parse(b"".join(tags).decode("latin-1")).iter("meta") if tags else ()
    return page_opt_out((meta.get("name") or meta.get("http-equiv", ""), meta.get("content", "")) for meta in metas)


def read_page(page: Page, source: Source, template: Collection[str] = ()) -> Content:
    if page.kind == "html":
        content = _read_html(page.text, source, template)
    elif page.kind == "pdf":
        content = Content(pdf_text(page.body))
    elif page.kind == "text":
        content = Content(page.text.replace("\r\n", "\n").strip())
    else:
        hint = "; describe it under `api`" if page.kind == "json" else ""
        raise Skip("not_text", f"its type is {page.media_type or 'unknown'}{hint}")
    if not (content.text or any(content.posts)):
        raise Skip("no_text", "no text was found")
    if _is_garbled(content.text or "\n".join(passage.text for post in content.posts for passage in post)):
        raise Skip("garbled", "its text is not in the charset that it declares, or was damaged before")
    return content


def _read_html(html: str, source: Source, template: Collection[str]) -> Content:
    chosen = source.select
    if source.extractor == "fast":
        return Content(articles.fast_text(html))
    tree = markup.parse(html)
    titles = [layout.render(element) for element in markup.select(tree, chosen.title)] if chosen.title else []
    meta = {"title": titles[0] if titles else markup.title_of(tree)}
    for selector in chosen.remove:
        markup.remove(markup.select(tree, selector))
    engine, bodies = forums.recognise(html, tree) or (None, [])
    if chosen.posts and (selected := markup.select(tree, chosen.posts)):
        return Content(posts=forums.read_posts(selected, engine), meta=meta)
    if chosen.text or chosen.posts:
        return Content(_selected_text(tree, chosen.text, chosen.posts), meta=meta)
    if engine:
        posts = forums.read_posts(bodies, engine)
        if forums.follows_article(bodies[0]):
            markup.remove(bodies)
            with contextlib.suppress(Skip):
                posts.insert(0, [forums.Passage(articles.article_text(tree, template), quoted=False)])
        return Content(posts=posts, meta=meta | {"engine": engine.name})
    return Content(articles.article_text(tree, template), meta=meta)


def _selected_text(tree: HtmlElement, selector: str | None, other: str | None) -> str:
    elements = markup.outermost(markup.select(tree, selector)) if selector else []
    if not elements:
        raise Skip("no_match", f"nothing on the page matches {selector or other}")
    return "\n\n".join(filter(None, map(layout.render, elements)))


def _thread_row(thread: list[tuple[Page, Content]]) -> Row:
    page, first = thread[0]
    # Some engines repeat the opening post at the top of every page.
    later = [post for _, content in thread[1:] for post in content.posts[content.posts[0] == first.posts[0] :]]
    texts = forums.thread_text([*first.posts, *later])
    return _row(page, "\n\n".join(texts), first.meta | {"posts": len(texts), "pages": len(thread)})


def _api_rows(page: Page, api: JsonApi) -> Iterator[Row]:
    for index, item in enumerate(values_at(load_json(page), api.items)):
        ids, urls = values_at(item, api.id), values_at(item, api.url) if api.url else []
        url = urljoin(page.url or "", str(urls[0])) if urls else page.url
        own = Page(str(ids[0]) if ids else f"{page.id}#{index}", b"", url=url)
        text = item_text(item, api)
        if not text:
            yield _dropped(own, Skip("no_text", f"no text at {', '.join(api.text)}"))
        elif _is_garbled(text):
            yield _dropped(own, Skip("garbled", "its text was damaged by a wrong charset"))
        else:
            yield _row(own, text, {})


def _row(page: Page, text: str, meta: dict[str, Any]) -> Row:
    facts = {name: value for name, value in (meta | page.meta).items() if value}
    stored = json.dumps(facts, ensure_ascii=False) if facts else None
    row = {"id": page.id, "text": text, "url": page.url, "meta": stored}
    return {name: value and without_surrogates(value) for name, value in row.items()}  # which Arrow cannot hold


def _is_garbled(text: str) -> bool:
    """Tell whether a wrong charset has spoilt over a hundredth of the text, beyond what the clean stage can repair."""

    def is_spoilt(reading: str) -> bool:
        return sum(len(found[0]) for found in _GARBLE.finditer(reading)) > max(2, len(text) / 100)

    if text.isascii() or not is_spoilt(text):
        return False
    import ftfy

    return is_spoilt(ftfy.fix_encoding(text))
