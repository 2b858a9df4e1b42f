"""The codes that a document's `lang` can hold."""

from collections.abc import Iterable

from .errors import UserError, nearest_hint

UNKNOWN = "und"
CODE = "code"
_CLD2_TO_STANDARD = {"un": UNKNOWN, "xxx": UNKNOWN, "zh-Hant": "zh", "iw": "he", "jw": "jv", "sr-ME": "sr"}


def standard_code(cld2_code: str) -> str:
    return UNKNOWN if cld2_code.startswith("xx-") else _CLD2_TO_STANDARD.get(cld2_code, cld2_code)


def check_keep_list(place: str, languages: Iterable[str], taught: Iterable[str]) -> None:
    """A code that no document can get would drop the whole language, so it is refused."""
    import pycld2  # only a keep-list needs it

    detected = {name: code for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
    by_name = {name.lower(): standard_code(code) for name, code in detected.items()} | {"jawi": "ms-Arab"}
    known = {*by_name.values(), *taught, UNKNOWN, CODE}
    for language in languages:
        if language not in known:
            alike = by_name.get(language.lower()) or {code.lower(): code for code in known}.get(language.lower())
            hint = f"Did you mean '{alike}'?" if alike else nearest_hint(language, known)
            raise UserError(
                f"{place} has '{language}', which is not a language code that mallam knows. {hint} "
                "To teach it a language, list some of its words in clean.language_words."
            )
