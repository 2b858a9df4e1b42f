"""The codes that a document's `lang` can hold, and CLD2, which names most of them."""

import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .console import warn
from .errors import UserError, nearest_hint

if TYPE_CHECKING:
    import pyarrow as pa

UNKNOWN = "und"
CODE = "code"
JAWI = "ms-Arab"
_CLD2_TO_STANDARD = {"un": UNKNOWN, "xxx": UNKNOWN, "zh-Hant": "zh", "iw": "he", "jw": "jv", "sr-ME": "sr"}
# Where the code that CLD2 uses is not the one that langcodes prefers.
_SYNONYMS = {"fil": "tl", "nb": "no", "bho": "bh", "tw": "ak", "prs": "fa", "ckb": "ku", "sh": "sr", "cnr": "sr"}
_OPENING_BYTES = 600
_REFUSED_BY_CLD2 = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef\ufffe\uffff\U0001fffe-\U0001ffff]")


def detect(text: str, *, insist: bool = False, hint: str | None = None) -> str:
    """CLD2's answer, or `und` if it is unsure and not made to `insist`. It leans towards the `hint`."""
    import pycld2

    options = {"hintLanguage": detectable()[hint]} if hint else {}
    try:
        reliable, _, found = pycld2.detect(text, isPlainText=True, bestEffort=insist, **options)
    except pycld2.error:
        plain = _REFUSED_BY_CLD2.sub(" ", text)
        return UNKNOWN if plain == text else detect(plain, insist=insist, hint=hint)
    return _from_cld2(found[0][1]) if reliable or insist else UNKNOWN


def with_languages(table: "pa.Table") -> "pa.Table":
    """Gives documents that have not been through `clean` a quick `lang`, from how they begin."""
    from .documents import utf8_texts, with_column

    if not table["lang"].null_count:
        return table
    known = zip(table["lang"].to_pylist(), utf8_texts(table), strict=True)
    labels = [label or detect(text[:_OPENING_BYTES].decode(errors="ignore"), insist=True) for label, text in known]
    return with_column(table, "lang", labels)


@functools.cache
def detectable() -> dict[str, str]:
    """CLD2's code for each language that it can name, by our code."""
    import pycld2

    codes = [code for name, code in reversed(pycld2.LANGUAGES) if name in pycld2.DETECTED_LANGUAGES]
    return {_from_cld2(code): code for code in codes if _from_cld2(code) != UNKNOWN}


def _from_cld2(code: str) -> str:
    return UNKNOWN if code.startswith("xx-") else _CLD2_TO_STANDARD.get(code, code)


@functools.cache
def standard_code(code: str) -> str | None:
    """The label for an ISO code of two or three letters: `ms` for `msa`, `may` or `zsm_Latn`. None if it is no code."""
    if code in (UNKNOWN, CODE, JAWI) or code in detectable():
        return code
    import langcodes

    if not re.fullmatch(r"[a-z]{2,3}([-_][A-Z][a-z]{3})?", code) or not langcodes.tag_is_valid(code):
        return None
    tag = langcodes.Language.get(code).prefer_macrolanguage()
    return JAWI if (tag.language, tag.script) == ("ms", "Arab") else _SYNONYMS.get(tag.language or "", tag.language)


def label_of(code: str) -> str:
    """A user's own name for a language that has no code stays as it is."""
    return standard_code(code) or code


def check_keep_list(place: str, languages: Iterable[str], taught: Iterable[str]) -> None:
    """Refuses what is no language's code, and warns of a language that cannot be told from others."""
    taught = {label_of(code) for code in taught}
    for language in languages:
        code = label_of(language)
        if code in {*detectable(), *taught, UNKNOWN, CODE, JAWI}:
            continue
        teach = f"give a sample of its text: --language-sample {language}=FILE, or clean.language_samples"
        if not standard_code(language):
            raise UserError(
                f"{place} has '{language}', which is not a language code. {_nearest(language, taught)} "
                f"For a language without a code, {teach}."
            )
        warn(f"{place}: mallam cannot recognise '{language}', so it keeps all that may be it. To teach it, {teach}.")


def _nearest(language: str, taught: Iterable[str]) -> str:
    import pycld2

    known = [*detectable(), *taught, JAWI]
    names = {name.lower(): _from_cld2(code) for name, code in pycld2.LANGUAGES} | {"jawi": JAWI}
    alike = (names | {code.lower(): code for code in known}).get(language.lower())
    return f"Did you mean '{alike}'?" if alike else nearest_hint(language, known)
