"""Replaces e-mail addresses, phone numbers and MyKad numbers by placeholders, in prose and in code."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import regex

from .config.data import CleanConfig
from .errors import UserError

# The patterns see a text with plain digits, dashes and spaces, and of the same length.
_DIGITS, _DASHES, _SPACES = "٠١٢٣٤٥٦٧٨٩۰۱۲۳۴۵۶۷۸۹０１２３４５６７８９", "‐‑‒–—−－", "\xa0\u2009\u200b\u202f"
_PLAIN = str.maketrans(
    f"{_DIGITS}{_DASHES}{_SPACES}＠＋", "0123456789" * 3 + "-" * len(_DASHES) + " " * len(_SPACES) + "@+"
)

_AT, _DOT = r"(?:@| ?[\[(](?i:at|@)[\])] ?)", r"(?:\.| ?[\[(](?i:dot)[\])] ?)"
_MAIL_SERVICE = "(?:gmail|ymail|yahoo|hotmail|outlook|icloud)"
_NO_NAME = "(?i:(?:up|in|on|look|works?|worked|working|account|address|e?mail|it|is|was|me|us) at )"  # "sign up at"
_FILE_TYPES = "png|jpe?g|gif|svg|webp|avif|ico|css|js|json|pdf|mp4|service"
# A last label in mixed case is the next sentence's first word. git@host:path is a repository, and a@1.2.tgz a package.
# Between spaces, @ is Malay for "alias", unless a mail service follows.
_EMAIL = (
    rf"(?<![A-Za-zÀ-ɏ0-9])(?!git@|{_NO_NAME})[A-Za-zÀ-ɏ0-9][A-Za-zÀ-ɏ0-9._%+-]{{0,63}}+"
    rf"(?:{_AT}(?![0-9]+\.[0-9])(?>(?:[A-Za-z0-9-]{{1,63}}{_DOT}){{1,8}}"
    rf"(?:[a-z]{{2,24}}|(?:[A-Z]{{2,24}}|Com|My|Net|Org|Id|Sg)(?![a-z])))(?<!\.(?i:{_FILE_TYPES}))"
    rf"|(?i: ?@ ?{_MAIL_SERVICE}(?: dot | ?[., ] ?)| at {_MAIL_SERVICE} dot )(?i:com(?:(?:\.| dot )my)?\b))"
)

_GAP = "[ .-]{0,3}"
_CUES = r"tel|telefon|telp|(?:tele)?phone|mobile|fax|faks|whatsapp|wasap|wa|h/?p|sms|hubungi|talian|call|hotline"
_CARDS = "ic|nric|mykad|k/?p"
# Not inside a longer number or a name, nor after a currency or an ISBN's label. A comma may part a table's cells, and
# a full stop may follow the number of a list's item.
_START = (
    r"(?=[0-9+(])(?<![0-9]|[A-Za-z0-9]_|[0-9]-|\b0,|(?:\bRM|\bRp|USD|[$£€]) ?|(?i:ISBN|ISSN)(?:-1[03])?\W{0,3})"
    r"(?:(?<![0-9]\.)|(?=0[0-9]{1,2}-[0-9]{3}))"
)
_END = r"(?![0-9]|_[A-Za-z0-9]|[.-][0-9]{1,6}\b)"
# Digits without punctuation may touch a word, but are not part of a hash, a serial number or an address.
_BARE_START = (
    rf"(?:(?<=\b(?i:{_CUES}|{_CARDS}|no|di)[=/]?)|(?<![0-9][A-Za-z]{{1,30}}|\b[A-Za-z]{{1,2}}|=|[A-Za-z]/))"
    r"(?<!://\S{0,200})"
)
_BARE_END = r"(?![A-Za-z]{1,30}[0-9_])"

_BIRTH_DATE = r"[0-9]{2}(?:0[1-9]|1[0-2])(?:0[1-9]|[12][0-9]|3[01])"
_MYKAD = (
    rf"{_START}(?:{_BIRTH_DATE}(?: ?- ?|[ .])(?!00)[0-9]{{2}}(?: ?- ?|[ .])[0-9]{{4}}"
    rf"|{_BIRTH_DATE}(?:-(?!00)[0-9]{{6}}|(?!00)[0-9]{{2}}-[0-9]{{4}})"
    rf"|{_BARE_START}{_BIRTH_DATE}(?!00)[0-9]{{6}}{_BARE_END}){_END}"
)

_AREA = "(?:1[0-9]|8[2-9]|[3-79])"
_TRUNK = rf"(?:\(?\+?6 ?0\)?{_GAP}(?:\(0\) ?)?\(?|\(?0)"
_PHONES = (
    # In a WhatsApp or tel: link.
    r"(?<=(?:wa\.me/|wass?ap\.my/|[?&]phone=|tel:)(?:%2B)?)\+?[0-9]{8,15}|[0-9]{9,13}(?=\.wass?ap\.my)",
    # With one dash, which is sure enough to allow a run of them and digits too many, as in a flattened table.
    rf"(?:\+?6?0{_AREA}-(?:[0-9]{{6,8}}?(?=0{_AREA}-[0-9]{{6}})|[0-9]{{6,10}}))+{_END}",
    # Malaysian, in groups.
    rf"(?![0-9]{{9}}|[0-9]{{2}}[.-][0-9]{{2}}[.-][0-9]{{4}}\b|6[0-9]+\.){_TRUNK}"
    rf"(?:{_AREA}\)?{_GAP}[0-9]{{3,4}}{_GAP}[0-9]{{3,4}}|11{_GAP}[0-9]{{3}} [0-9]{{5}}"
    rf"|8[2-9]\)?{_GAP}[0-9]{{2}} [0-9]{{4}}"
    rf"|1[0-9]{{2}}[ -][0-9]{{3}}[ -][0-9]{{3,4}}|1[0-9]-[0-9](?: ?[0-9]){{6}}){_END}",
    # Malaysian, without punctuation.
    rf"{_BARE_START}\+?6?0(?:1[0-9]{{8,9}}|3[0-9]{{8}}|[4-9][0-9]{{7}}){_BARE_END}{_END}",
    # A mobile number with a slash, unless it is part of a longer reference or of an address.
    rf"(?<![/=])01[0-9]/[0-9]{{7,8}}(?!/[0-9]{{1,2}}\b|/[0-9]{{4}}\b){_END}",
    # Toll-free.
    rf"1[ -]?[378]00[ -](?:[0-9]{{2}}[ -]?[0-9]{{4,5}}|[0-9]{{3}}[ -][0-9]{{3}}){_END}",
    # Any country's, after a plus or a word such as "Tel".
    rf"(?=\(?\+)(?<!://\S{{0,200}})\(?\+[1-9](?:[ -]?\(?[0-9]\)?){{8,13}}{_END}",
    rf"(?<=\b(?i:{_CUES})\b[ .:]{{0,4}})(?![0-9]{{1,4}}[.-][0-9]{{1,2}}[.-][0-9]{{2,4}}\b)"
    rf"(?![12][0-9]{{3}}\W+[12][0-9]{{3}}\b)\(?[0-9](?:\)?[ -]?[0-9]){{7,12}}{_END}",
)
# In this order, since part of an address or of a MyKad number can look like a phone number.
_BUILT_IN = {"email": _EMAIL, "mykad": _MYKAD, "phone": rf"{_START}(?:{'|'.join(_PHONES)})"}

# Every built-in pattern's match holds one of this, which opens with a set of characters and so is quick to find.
_SUSPECT = re.compile(
    rf"[0-9{_DIGITS}@＠\[(cC](?:(?<=[@＠])|(?<=[\[(])(?i:at)[\])]|(?i:(?<= dot c)om)|(?<=0)1\d/\d{{7}}"
    rf"|(?<=\d)(?:[ .(){_SPACES}{_DASHES}-]{{0,3}}\d){{7}})"
)
_MAY_BE_EMAIL = re.compile(r"(?i)@|at[\])]| dot ")
_FENCED = re.compile(r"(?ms)(^ *```.*?^ *```)")
_STRING_OR_COMMENT = re.compile(
    r"""(?s)(\"\"\".*?\"\"\"|'''.*?'''|/\*.*?\*/|<!--.*?-->|"""
    r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|(?:#|//|-- )[^\n]*)"""
)
_NAMES_A_PERSON = re.compile(rf"(?i)(?<![a-z])(?:{_CUES}|{_CARDS}|contact)(?![a-z])|phone")
# Outside strings, `x@self.weight` is a product of matrices.
_UNQUOTED_EMAIL = re.compile(
    r"(?i)[\w.+-]{1,64}@(?!self\.|example\.)[a-z0-9.-]+\.(?:com|org|net|edu|gov|my|io|sg|co\.[a-z]{2})\b(?![.(\[:])"
)
# No program subtracts from a number that is written so: it is data, as in a README, YAML or HTML.
_NOT_ARITHMETIC = re.compile(r"\(?(?:0[1-9]|\+60)[0-9 )]*-.{6}|[0-9]{6}-[0-9]{2}-")


class Redactor:
    """Applies `clean.redact`. A faulty pattern or country raises `UserError` when it is built."""

    def __init__(self, settings: CleanConfig) -> None:
        names = settings.redacted
        own = {name: compiled(f"clean.patterns.{name}", pattern) for name, pattern in settings.patterns.items()}
        self._own = {name: pattern for name, pattern in own.items() if name in names}
        self._built_in = [name for name in _BUILT_IN if name in names and name not in own]
        self._countries = _known_countries(settings.phone_countries) if "phone" in names else ()
        self.has_own_patterns = bool(self._own or self._countries)
        """If not, it changes only texts with an @, [at] or the word "dot", or with eight digits in a row."""

    def __call__(self, text: str, is_code: bool = False) -> tuple[str, Counter[str]]:
        """Returns the redacted text, and the number of replacements of each kind."""
        counts = Counter[str]()
        if is_code:
            text = self._code(text, counts)
        else:
            pieces = enumerate(_FENCED.split(text) if "```" in text else [text])
            text = "".join((self._code if odd % 2 else self._prose)(piece, counts) for odd, piece in pieces)
        for name, pattern in self._own.items():
            text = pattern.sub(partial(_placeholder, name, counts, bool), text)
        return text, counts

    def _prose(self, text: str, counts: Counter[str], wanted: Callable[[str], bool] = bool) -> str:
        if self._countries:
            text = _without_numbers_of(self._countries, text, counts, wanted)
        pieces, done = [], 0
        for start, end in _suspect_spans(text):
            span = text[start:end]
            for name in self._built_in:
                plain = span if span.isascii() else span.translate(_PLAIN)
                if name != "email" or _MAY_BE_EMAIL.search(plain):
                    span = _replaced(span, _built_in(name).finditer(plain), partial(_placeholder, name, counts, wanted))
            pieces += [text[done:start], span]
            done = end
        return "".join(pieces) + text[done:]

    def _code(self, code: str, counts: Counter[str]) -> str:
        """Changes strings and comments. Bare digits may be a constant, unless their line names a person's number."""
        pieces = _STRING_OR_COMMENT.split(code)
        for index, piece in enumerate(pieces):
            if index % 2:
                is_named = _NAMES_A_PERSON.search(pieces[index - 1].rpartition("\n")[2] + piece)
                pieces[index] = self._prose(piece, counts, bool if is_named else lambda found: not found.isdigit())
                continue
            if "@" in piece and "email" in self._built_in:
                # Brackets would change the syntax here.
                piece, replaced = _UNQUOTED_EMAIL.subn("email@example.com", piece)
                counts.update(["email"] * replaced)
            pieces[index] = self._prose(piece, counts, lambda found: bool(_NOT_ARITHMETIC.match(found)))
        return "".join(pieces)


@cache
def _built_in(name: str) -> "regex.Pattern[str]":
    return regex.compile(_BUILT_IN[name])


def _replaced(text: str, matches: Iterable["regex.Match[str]"], new: Callable[["regex.Match[str]"], str]) -> str:
    """Like `sub`, for matches in the text's plain form."""
    pieces, done = [], 0
    for found in matches:
        if (placeholder := new(found)) != found[0]:
            pieces += [text[done : found.start()], placeholder]
            done = found.end()
    return "".join(pieces) + text[done:]


def _suspect_spans(text: str) -> list[tuple[int, int]]:
    """The whole words around each place that may hold a match. The patterns are too slow for all the text."""
    spans: list[tuple[int, int]] = []
    done = 0
    for found in _SUSPECT.finditer(text):
        if found.end() + 40 > done and done < len(text):
            start = text.rfind(" ", done, max(found.start() - 20, 0)) + 1
            done = text.find(" ", found.end() + 40) + 1 or len(text)
            spans.append((spans.pop()[0] if spans and not start else start, done))
    return spans


def compiled(key: str, pattern: str, flags: int = 0) -> "regex.Pattern[str]":
    """Compiles the user's regular expression, or raises `UserError` with the name of its key."""
    try:
        result = regex.compile(pattern, flags)
    except regex.error as error:
        raise UserError(f"{key} is not a regular expression: {error}. Correct it.") from None
    if result.match(""):
        raise UserError(f"{key} matches an empty text, and so everywhere. Correct it.")
    return result


def _placeholder(name: str, counts: Counter[str], wanted: Callable[[str], bool], found: "regex.Match[str]") -> str:
    text: str = found[0]
    if not wanted(text):
        return text
    counts[name] += 1
    # A bracket that the match does not both open and close belongs to the sentence.
    opening = "(" if text.startswith("(") and ")" not in text else ""
    closing = ")" if text.endswith(")") and "(" not in text[1:] else ""
    return f"{'(' if closing and text.startswith('(') else opening}[{name.upper()}]{closing}"


def _known_countries(countries: Sequence[str]) -> list[str]:
    if not countries:
        return []
    import phonenumbers

    for country in countries:
        if country.upper() not in phonenumbers.SUPPORTED_REGIONS:
            raise UserError(f"clean.phone_countries has '{country}'. Use a two-letter country code, such as ID or KE.")
    return [country.upper() for country in countries]


def _without_numbers_of(
    countries: Sequence[str], text: str, counts: Counter[str], wanted: Callable[[str], bool]
) -> str:
    import phonenumbers

    for country in countries if re.search(r"\d(?:\W{0,3}\d){6}", text) else ():
        for found in reversed(list(phonenumbers.PhoneNumberMatcher(text, country))):
            if wanted(found.raw_string):
                counts["phone"] += 1
                text = f"{text[: found.start]}[PHONE]{text[found.end :]}"
    return text
