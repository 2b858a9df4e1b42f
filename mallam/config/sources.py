"""The `sources` and `crawl` sections: where the text comes from, and how it is read."""

import codecs
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from ..errors import UserError, nearest_hint
from ..hub_names import folder_or_hub_name
from ..url_keys import UrlKeys
from . import yaml_files
from .base import Section, Several, Size, Written

Format = Literal[
    "auto", "jsonl", "json", "json_table", "csv", "unquoted_tsv", "parquet", "text", "lines", "paragraphs",
    "mediawiki", "wikiextractor",
]  # fmt: skip


class ReadOptions(Section):
    """How a user's files are read."""

    format: Format = "auto"
    """By default each file's suffix decides. `text` makes a document of each file, `lines` of each line, and
    `paragraphs` of each stretch between blank lines."""
    text_field: str | tuple[str, ...] | None = None
    """The field that holds the text, or a path or list such as `[title, body.paragraphs]`, joined as paragraphs. By
    default `text`, or a usual name such as `content`, `body` or `teks`."""
    encoding: str | None = None
    """Needed only for an encoding other than UTF-8, UTF-16 and Windows-1252, such as `gb18030` or `cp1256`."""
    skip_bad_rows: bool = False
    """Drop and count the rows that cannot be read, instead of stopping at the first."""
    id_field: str | None = None
    """The field of a row that holds its id, if it is not `id`."""
    url_field: str | None = None
    """The field of a row that holds its address, if it is not `url`."""
    prompt_field: str | None = None
    """With `answer_field`, makes each row a chat of two turns. The usual shapes of chats need neither."""
    answer_field: str | None = None
    """The field that holds the answer to `prompt_field`."""
    escaped_newlines: bool = False
    """Turns a backslash followed by `n` into a line break, for rows that were stored that way."""

    @property
    def is_code(self) -> bool:
        """Whether HTML, XML and Julia files are source code."""
        return False

    @field_validator("text_field")
    @classmethod
    def _one_alone(cls, paths: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        return paths[0] if isinstance(paths, tuple) and len(paths) == 1 else paths or None

    @model_validator(mode="after")
    def _is_text_or_chat(self) -> Self:
        if bool(self.prompt_field) != bool(self.answer_field):
            raise ValueError("give both `prompt_field` and `answer_field`")
        if self.prompt_field and self.text_field:
            raise ValueError("a row is either a chat or a text; remove `text_field` or `prompt_field`")
        return self

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")  # base64 and its like are codecs, but not of text
            return name and codecs.lookup(name).name
        except (LookupError, UnicodeError):
            raise ValueError("no encoding has that name; use one of Python's, such as gb18030 or cp1256") from None


def _web_address(url: str) -> str:
    parts = urlsplit(url := url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write a whole address that starts with http:// or https://")
    if "${" in parts.netloc:
        raise ValueError("a variable stands for a key, so put it after the host")
    if parts.username is not None:
        raise ValueError("the crawler does not log in, so remove the name and password")
    return url


def _pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return pattern


def _selector(selector: str) -> str:
    import cssselect

    try:
        cssselect.HTMLTranslator().css_to_xpath(selector)
    except cssselect.SelectorError as error:
        raise ValueError(f"it is not a CSS selector ({error})") from None
    return selector


def _host(host: str) -> str:
    if not re.fullmatch(r"(\*\.)?[\w.-]+(:\d{1,5})?|\[[\da-fA-F:]+\](:\d{1,5})?", host):
        raise ValueError("write a host alone, like example.my, *.example.my or example.my:8080")
    return host.lower()


WebAddress = Annotated[str, AfterValidator(_web_address)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Selector = Annotated[str, AfterValidator(_selector)]
HostName = Annotated[str, AfterValidator(_host)]


class CrawlConfig(Section):
    """How the crawler behaves, on every source."""

    contact: str | None = Field(default=None, pattern=r"^[ -~]+$")
    """Your e-mail address or web page, sent in the User-Agent so that a site's owner can reach you."""
    rate: PositiveFloat = 1.0
    """Requests a second to one host at most; its Crawl-delay can only lower that."""
    retries: NonNegativeInt = 3
    """Further tries after a network failure, a 408, a 429 or a 5xx, with waits that double from one second."""
    timeout_seconds: PositiveFloat = 60
    """The longest that one response may take, from connecting to its last byte."""
    max_body: Size = Field(default=50_000_000, gt=0)
    """The largest response, after decompression."""
    max_redirects: NonNegativeInt = 10
    """The longest chain of redirects."""
    connections: PositiveInt = 128
    """Requests in flight over all hosts; a host never has more than one."""
    proxy: bool = False
    """Fetches through the proxy in `HTTPS_PROXY` or `HTTP_PROXY`, except for the hosts in `NO_PROXY`."""
    fetch: bool = True
    """With `false` nothing is fetched, and documents are made from what each crawl has stored so far."""


class NumberedPages(Section):
    """Pages whose addresses differ by a number. The address alone is short for `{url: ADDRESS}`."""

    url: WebAddress
    """The address, with `{n}` where the number goes."""
    first: int = 1
    """The first number."""
    last: int | None = None
    """The last number; by default the pages go on until they are empty, repeat, or fail three times running."""
    step: PositiveInt = 1
    """What is added each time, such as 20 for an offset."""

    @model_validator(mode="before")
    @classmethod
    def _from_address(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_numbers(self) -> Self:
        if self.url.count("{n}") != 1 or "{n}" in urlsplit(self.url).netloc:
            raise ValueError("put {n} once, after the host, where the page's number goes")
        if self.last is not None and self.last < self.first:
            raise ValueError("`last` is below `first`")
        return self


class Selectors(Section):
    """CSS selectors, for a site whose text is not found without them."""

    text: Selector | None = None
    """The elements that hold an article's text."""
    posts: Selector | None = None
    """The body of each post of a thread."""
    title: Selector | None = None
    """The element that holds the title; by default `<title>`."""
    remove: Several[Selector] = ()
    """Elements to delete before any text is taken."""


class JsonApi(Section):
    """Where things lie in the replies of a JSON API. A path is keys joined by dots; it runs through lists."""

    items: str = ""
    """The path to the list of items; by default the reply itself."""
    text: Several[str] = ()
    """The paths within an item that make up its text. HTML in them is turned into text."""
    id: str = "id"
    """The path within an item to its id."""
    url: str | None = None
    """The path within an item to its address. If `text` is not set, that page is fetched for the text."""
    next: str | None = None
    """The path within a reply to the address of the next reply."""

    @model_validator(mode="after")
    def _leads_to_text(self) -> Self:
        if not (self.text or self.url):
            raise ValueError("set `text`, or `url` if the text is on each item's own page")
        return self


class CrossrefSearch(Section):
    """Papers found through Crossref. A list of keywords is short for `{keywords: [...]}`."""

    keywords: Several[str] = Field(min_length=1)
    """Each is searched for in turn."""
    filter: str | None = None
    """A Crossref filter, such as `type:journal-article,from-pub-date:2015`."""
    rows: int = Field(default=100, ge=1, le=1000)
    """Works in each reply."""
    url: WebAddress = "https://api.crossref.org/works"
    """The address of the search."""

    @model_validator(mode="before")
    @classmethod
    def _from_keywords(cls, value: Any) -> Any:
        return {"keywords": value} if isinstance(value, str | list | tuple) else value


SITE_RECIPES = Path(__file__).with_name("sites")
_STARTS = {
    "files": ["path"],
    "site": ["url", "sitemap", "feed", "pages"],
    "papers": ["crossref"],
    "dataset": ["dataset"],
}
_WITH_URLS = (*_STARTS["site"], *_STARTS["papers"])
_OF_ROWS = {"text_field", "id_field", "url_field", "prompt_field", "answer_field", "escaped_newlines", "skip_bad_rows"}
_OF_CRAWLS = {"hosts", "include", "exclude", "max_pages", "rate", "fetch", "permission"}
_KEYS = {
    "files": _OF_ROWS | {"format", "encoding", "recipe", "select", "extractor", "permission"},
    "site": _OF_CRAWLS | {"recipe", "keep", "max_depth", "select", "extractor", "api"},
    "papers": _OF_CRAWLS,
    "dataset": _OF_ROWS | {"subset", "split", "revision", "folders", "files", "where", "cap", "cap_by"},
}
_OF_EVERY_KIND = {"license", "credit", "profile", "languages"}


def _absolute(value: Any) -> Any:
    """Links are not followed, since a file's own name tells its format."""
    if not isinstance(value, str | Path):
        return value
    return Path(os.path.abspath((getattr(value, "folder", None) or Path.cwd()) / os.path.expanduser(str(value))))


def _dataset(value: Any) -> Any:
    if not isinstance(value, str):
        return _absolute(value)
    try:
        found = folder_or_hub_name(re.sub("^hf://datasets/", "hf://", value), getattr(value, "folder", None))
    except UserError:
        raise ValueError("give a local path, or a Hub name as owner/name") from None
    return _absolute(value) if isinstance(found, Path) else found


class Source(ReadOptions):
    """Files, a site, papers or a dataset. A path or an address alone is short for `path` or `url`."""

    path: Several[Annotated[Path, BeforeValidator(_absolute)]] = ()
    """Files, folders or globs: rows, text, code, Wikipedia dumps, HTML, PDF, WARC or WET."""
    url: Several[WebAddress] = ()
    """Where a crawl starts; it follows links from there. In any address, `${NAME}` is a key from the environment."""
    sitemap: Several[WebAddress] = ()
    """Sitemaps, indexes of them, or a robots.txt that names them."""
    feed: Several[WebAddress] = ()
    """RSS or Atom feeds."""
    pages: Several[NumberedPages] = ()
    """Numbered pages, such as `https://example.my/page/{n}`; they and the pages that they link to are fetched."""
    crossref: CrossrefSearch | None = None
    """A search for papers, whose PDFs are fetched."""
    dataset: Annotated[Path | str, BeforeValidator(_dataset)] | None = None
    """A dataset's `owner/name` or `hf://owner/name` on the Hugging Face Hub, or its path. It is streamed."""

    license: str | None = None
    """The terms under which the text may be used, for the model card."""
    credit: str | None = None
    """Who wrote or collected the text, for the model card."""
    permission: bool = False
    """States that the owner lets you train on it, so that its pages are kept although they opt out of AI training."""
    profile: Literal["prose", "forum", "code"] = "prose"
    """The cleaning rules that suit it; by default `forum` for a forum's site. Code must set it."""
    languages: Several[str] = ()
    """The languages that the clean stage keeps, such as `[ms, en]`; by default all."""

    recipe: str | None = None
    """Shipped settings for a site, which the source's own keys override: lowyat, cari, carigold or wordpress."""
    hosts: Several[HostName] = ()
    """Hosts to crawl besides those of the starting addresses, such as `cdn.example.my` or `*.example.my`."""
    include: Several[Pattern] = ()
    """Regular expressions; if any are given, only an address that contains one is fetched."""
    exclude: Several[Pattern] = ()
    """Regular expressions; an address that contains one is not fetched."""
    keep: Several[Pattern] = ()
    """Regular expressions; if any are given, only a page whose address contains one becomes a document."""
    max_pages: PositiveInt | None = None
    """The most pages to fetch. Raising it carries the crawl on."""
    max_depth: NonNegativeInt | None = None
    """The most links from a start; by default no limit if `url` is set, and else 1."""
    rate: PositiveFloat | None = None
    """Requests a second to one host, in place of `crawl.rate`."""
    fetch: bool | None = None
    """In place of `crawl.fetch`."""
    select: Selectors = Field(default_factory=Selectors)
    api: JsonApi | None = None
    """Reads the replies at `url` or `pages` as JSON."""
    extractor: Literal["exact", "fast"] = "exact"
    """`fast` is for bulk WARC files: it keeps more clutter, and knows neither threads nor selectors."""

    subset: str | None = None
    """The dataset's configuration, such as `ms`."""
    split: str = "train"
    """The dataset's split."""
    revision: str | None = None
    """A branch, tag or commit of a Hub dataset. Changing it streams the dataset again."""
    folders: Several[str] = ()
    """Folders of the dataset to read in turn, such as `data/python`."""
    files: Several[str] = ()
    """Globs of the dataset's files to read, such as `data/ms/*.jsonl.gz`."""
    where: dict[str, Several[str | bool | int | float]] = Field(default_factory=dict)
    """For each column named, the values that a row may have."""
    cap: Size | None = Field(default=None, gt=0)
    """The most bytes of text: for each value of `cap_by`, or else for each of `folders`, or else in all."""
    cap_by: str | None = None
    """The column whose values each get their own `cap`."""

    _url_keys: UrlKeys = PrivateAttr(default_factory=UrlKeys)

    @property
    def url_keys(self) -> UrlKeys:
        """The keys that its URLs name as `${NAME}`. No dump of the config holds them."""
        return self._url_keys

    @property
    def is_code(self) -> bool:
        return self.profile == "code"

    @property
    def kind(self) -> str:
        """files, site, papers or dataset."""
        return next(kind for kind, keys in _STARTS.items() if any(getattr(self, key) for key in keys))

    @model_validator(mode="wrap")
    @classmethod
    def _spelt_out(cls, value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(value := long_form(value), dict):
            return validate(value)
        value = {"license" if key == "licence" else key: given for key, given in value.items()}
        value = _with_recipe(value) if value.get("recipe") else value
        if not value.get("profile"):
            value.pop("profile", None)
            value |= {"profile": "forum"} if _is_forum(value) else {}
        keys = UrlKeys()
        source = validate(value | {key: keys.collect(value[key]) for key in _WITH_URLS if key in value})
        source._url_keys = keys
        return source

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        starts = [key for keys in _STARTS.values() for key in keys if getattr(self, key)]
        if not starts:
            raise ValueError("give one of path, url, sitemap, feed, pages, crossref or dataset")
        for name, field in type(self).model_fields.items():
            if is_for_other_kinds(name, self.kind) and getattr(self, name) != field.get_default(
                call_default_factory=True
            ):
                raise ValueError(f"`{name}` does not go with `{starts[0]}`; remove it, or make it another source")
        if self.cap_by and not self.cap:
            raise ValueError("`cap_by` needs `cap`, such as 10GB")
        if self.extractor == "fast" and self.select != Selectors():
            raise ValueError("`extractor: fast` uses no selectors; remove one or the other")
        return self


def long_form(source: Any, changes: Any = None) -> Any:
    """Spells out a source that is only a path or an address, unless `changes` give it another start."""
    if not isinstance(source, str | Path | list) or any(
        key in keys for key in changes or () for keys in _STARTS.values()
    ):
        return source
    first = source[0] if isinstance(source, list) and source else source
    return {"url" if re.match(r"\w+://", str(first)) else "path": source}


def is_for_other_kinds(key: str, kind: str) -> bool:
    return key in Source.model_fields and key not in {*_STARTS[kind], *_KEYS[kind], *_OF_EVERY_KIND}


def _with_recipe(values: dict[str, Any]) -> dict[str, Any]:
    known = {path.stem: path for path in SITE_RECIPES.glob("*.yaml")}
    if (name := str(values["recipe"])) not in known:
        raise ValueError(f"there is no recipe '{name}'. {nearest_hint(name, known)}")
    recipe = yaml_files.read(known[name])
    if any(values.get(key) for keys in _STARTS.values() for key in keys):
        recipe.pop("url", None)
    if values.get("path"):
        recipe = {key: value for key, value in recipe.items() if not is_for_other_kinds(key, "files")}
    if isinstance(values.get("select"), dict):
        values = {**values, "select": {**recipe.get("select", {}), **values["select"]}}
    return {**recipe, **values}


def _is_forum(values: dict[str, Any]) -> bool:
    select = values.get("select")
    return bool(isinstance(select, dict) and select.get("posts")) or "forum" in str(values.get("url", "")).lower()


def _named(entries: list[Any]) -> dict[Any, Any]:
    from ..readers import source_name

    named = {}
    for entry in entries:
        name = entry.get("name") if isinstance(entry, dict) else None
        entry = {key: value for key, value in entry.items() if key != "name"} if isinstance(entry, dict) else entry
        start = next(iter(entry.values()), "") if isinstance(entry, dict) else entry
        if name is None and isinstance(start, str | Path):
            host = re.match(r"https?://(?:www\.)?([^/?#]+)", str(start))
            name = source_name(host[1] if host else _absolute(start))
        if name is None or name in named:
            raise ValueError(f"two sources are called '{name}'; name each" if name else "give each source a `name`")
        named[name] = entry
    return named


def _by_name(value: Any) -> Any:
    value = _named(value) if isinstance(value, list) else _named([value]) if isinstance(value, Written) else value
    if not isinstance(value, dict):
        return value or {}
    # An empty entry removes a source that `extends` brought.
    sources = {
        name if isinstance(name, str) else str(name): entry for name, entry in value.items() if entry is not None
    }
    for name in sources:
        if re.search(r'[\x00-\x1f/\\:*?"<>|]|^\.|^$|\.json$', name) or len(name.encode()) > 200:
            raise ValueError(f"'{name}' cannot be a folder's name; use letters, digits, - and _")
    if len({name.casefold() for name in sources}) < len(sources):
        raise ValueError("two sources' names differ only in case; rename one")
    return sources


Sources = Annotated[dict[str, Source], BeforeValidator(_by_name)]
