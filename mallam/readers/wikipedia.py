"""Reads a Wikipedia dump: its articles, and their markup as prose through mwparserfromhell."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import mwparserfromhell
from mwparserfromhell import nodes
from mwparserfromhell.wikicode import Wikicode

from ..errors import UserError
from .files import BadRow, InputFile, NotArticle, Skipped, WrongKind, open_bytes
from .kinds import OTHER_XML
from .rows import Entry

_HEADING = "\x01"  # XML cannot hold it, so it marks headings until empty sections are gone
_NOT_PROSE = {
    *("ref", "references", "table", "gallery", "imagemap", "timeline", "graph", "score", "mapframe", "maplink"),
    *("includeonly", "templatestyles", "categorytree", "inputbox", "section", "hiero", "style", "script"),
}
_SUPERSCRIPTS = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_MEDIA = re.compile(r".*:.*\.(jpe?g|png|gif|svg|tiff?|webp|og[gav]|webm|wav|mp3|mid|pdf|djvu)", re.IGNORECASE)
_LANGUAGE_LINK = re.compile(r"([a-z]{2,3}(-[a-z]+)*|simple):")
# Templates are not expanded. These stand inside sentences, and most wikis copied them under their English names.
_SHOWS_LAST_ARGUMENT = re.compile(
    r"lang(x|-[\w-]+)?|transl(iteration)?|script|rtl-lang|nowrap|nobr|small(er|caps)?|big|em|math|mvar|iast|nq"
)
_SHOWS_FIRST_ARGUMENT = {"nihongo", "abbr", "ill", "quote", "blockquote", "cquote", "val", "flag", "as of", "sic"}
_SYMBOLS = {"nbsp": " ", "ndash": "\u2013", "mdash": "—", "snd": " \u2013 ", "spaced ndash": " \u2013 ", "'": "'"}
_LEFT_OVER = [
    (r"'{2,}|__[^\W\da-z]+__", ""),  # bold, italics and switches such as __NOTOC__
    (r"(?s)-\{(?:[A-Z]\|)?(?:[\w-]+:)?([^;{}]*)[^{}]*\}-", r"\1"),  # the first variant of a script
    (r"(?m)^[ \t]*(\{\||[|!]|\}\}).*$", ""),  # a table that a template opened
    (r"(?i)</?(ref|div|span|center|font|small|big|p|table|t[rdh]|[bius]|li|[ou]l)\b[^<>\n]*>", ""),  # an unpaired tag
    (r"[ \xa0]*[(\uff08][\s,;:/\u2013\uff0c\uff1b-]*[)\uff09]", ""),  # brackets that held only templates
    (r"\((\s*[,;])+\s*", "("),
    (r"(\s*[,;])+\s*\)", ")"),
    (r"(?<=\S)[ \t]{2,}", " "),
    (r"(?<=\w) (?=[,.]\s)", ""),
    (r"(?m)^[ \t]*-?[ \t,.;:]*$|[ \t]+$", ""),  # a list item that held only a template
    (r"(?m)^(- +)+", "- "),  # a nested item has a mark for each level
]


def dump_entries(file: InputFile) -> Iterator[Entry]:
    """Each page's newest revision. Its markup is removed by whoever asks for the record, since that is slow."""
    is_dump = False
    try:
        with open_bytes(file.path) as content:
            events = ElementTree.iterparse(content, ("start", "end"))
            _, root = next(events)
            if is_dump := root.tag.rpartition("}")[2] == "mediawiki":
                yield from _pages(file, root, (element for event, element in events if event == "end"))
    except ElementTree.ParseError as error:
        if is_dump:
            raise UserError(f"{file.path} is cut short or damaged ({error}). Download it again.") from None
    if not is_dump:
        yield Entry(file.name, file.name, (Skipped if file.in_folder else WrongKind)(OTHER_XML))


def _pages(file: InputFile, root: ElementTree.Element, elements: Iterator[ElementTree.Element]) -> Iterator[Entry]:
    wiki, markup, count = Wiki(), "", 0
    for element in elements:
        tag = element.tag.rpartition("}")[2]
        if tag == "siteinfo":
            spaces = {each.get("key"): each.text or "" for each in element.iterfind(".//{*}namespace")}
            wiki = Wiki(element.findtext("{*}base", ""), spaces.get("6", "File"), spaces.get("14", "Category"))
        elif tag == "revision":
            markup = element.findtext("{*}text", "")
            element.clear()
        elif tag == "page":
            count += 1
            id, title = element.findtext("{*}id", f"{file.id_prefix}:{count}"), element.findtext("{*}title", "")
            value: Any = partial(wiki.article, id, title, markup)
            if element.findtext("{*}ns", "0") != "0" or element.find("{*}redirect") is not None:
                value, markup = NotArticle(f"'{title}' is a redirect, or outside the main namespace"), ""
            # Markup counts eightfold, so that a block takes a worker seconds rather than a minute.
            yield Entry(f"{file.name}, page '{title}'", id, value, 8 * len(markup))
            markup = ""
            root.clear()


@dataclass(frozen=True)
class Wiki:
    base: str = ""
    """The URL of its main page."""
    file_namespace: str = "File"
    category_namespace: str = "Category"

    def article(self, id: str, title: str, markup: str) -> dict[str, str | None]:
        url = f"{self.base.rpartition('/')[0]}/{quote(title.replace(' ', '_'), '/:(),')}" if self.base else None
        return {"id": id, "url": url, "title": title, "text": self.prose(markup)}

    def prose(self, markup: str) -> str:
        """Keeps paragraphs, lists and the headings above them. Tables, notes, pictures and most templates go."""
        # An item that is only a link elsewhere belongs to the list at an article's end.
        markup = re.sub(r"(?m)^\*+[ \t']*\[(https?:)?//.*\n?", "", markup)
        try:
            # Unbalanced quotes are common, and would make the parser give up on whatever encloses them.
            text = self._text(mwparserfromhell.parse(markup, skip_style_tags=True))
        except (RecursionError, mwparserfromhell.parser.ParserError):
            raise BadRow("its markup cannot be parsed") from None
        for pattern, replacement in _LEFT_OVER:
            text = re.sub(pattern, replacement, text)
        return re.sub(r"\n{3,}", "\n\n", _without_empty_sections(text)).strip()

    def _text(self, code: Wikicode | None) -> str:
        return "".join(map(self._node, code.nodes)) if code is not None else ""

    def _node(self, node: nodes.Node) -> str:
        match node:
            case nodes.Text():
                return str(node.value)
            case nodes.HTMLEntity():
                return str(node.normalize()).encode(errors="ignore").decode().replace(_HEADING, "")
            case nodes.Heading():
                return f"\n\n{_HEADING}{node.level}{self._text(node.title).strip()}\n\n"
            case nodes.Wikilink():
                return self._link(node)
            case nodes.ExternalLink():
                return self._text(node.title if node.brackets else node.url)
            case nodes.Tag():
                return self._tag(node)
            case nodes.Template():
                return self._template(node)
        return ""

    def _link(self, link: nodes.Wikilink) -> str:
        target = self._text(link.title).strip()
        hidden = ("file", "image", "category", self.file_namespace.lower(), self.category_namespace.lower())
        is_hidden = ":" in target and target.partition(":")[0].strip().lower() in hidden
        if is_hidden or _MEDIA.fullmatch(target) or (not link.text and _LANGUAGE_LINK.match(target)):
            return ""
        return self._text(link.text) or target.removeprefix(":")

    def _tag(self, tag: nodes.Tag) -> str:
        name = str(tag.tag).strip().lower()
        if name in _NOT_PROSE:
            return ""
        if tag.wiki_markup:
            return {"li": "- ", "dd": " "}.get(name, "")
        text = self._text(tag.contents)
        if name == "sup":
            return text.translate(_SUPERSCRIPTS) if re.fullmatch(r"[\d+\u2212-]+", text) else text
        if name == "math":
            return f"${text.strip()}$"
        return f"\n{text}" if name in ("br", "p", "div", "li", "blockquote") else text

    def _template(self, template: nodes.Template) -> str:
        name = str(template.name).strip().lower()
        if name.startswith("formatnum:"):
            return name.removeprefix("formatnum:")
        is_measure = name in ("convert", "cvt")
        if not (is_measure or name in _SHOWS_FIRST_ARGUMENT or _SHOWS_LAST_ARGUMENT.fullmatch(name)):
            return _SYMBOLS.get(name, "")
        shown = (each for each in template.params if str(each.name).strip().isdigit() or each.name.matches("text"))
        arguments = [self._text(each.value).strip() for each in shown] or [""]
        if is_measure:  # 5|km, or 5|to|7|km
            is_range = len(arguments) > 3 and arguments[2][:1].isdigit()
            return " ".join(arguments[: 4 if is_range else 2])
        return arguments[0 if name in _SHOWS_FIRST_ARGUMENT or name.startswith("lang-") else -1]


def _without_empty_sections(text: str) -> str:
    """Removes each heading with no text under it, such as that of the references, in any language."""
    lead, *sections = text.split(_HEADING)
    kept, level_below = list[str](), 0
    for section in reversed(sections):
        level, (_, _, body) = int(section[0]), section.partition("\n")
        if body.strip() or level < level_below:
            kept.append(section[1:])
            level_below = level
    return lead + "".join(reversed(kept))
