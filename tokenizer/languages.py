"""A quick guess at the language of documents that have not been through `clean`."""

import pyarrow as pa

from mallam.documents import utf8_texts, with_column
from mallam.language_codes import UNKNOWN, standard_code

_DETECTED_BYTES = 600


def with_languages(table: pa.Table) -> pa.Table:
    """Documents with no `lang` get one from how they begin."""
    if not table["lang"].null_count:
        return table
    known = table["lang"].to_pylist()
    languages = [language or _detect(text) for language, text in zip(known, utf8_texts(table), strict=True)]
    return with_column(table, "lang", languages)


def _detect(text: bytes) -> str:
    import pycld2

    try:
        opening = text[:_DETECTED_BYTES].decode(errors="ignore")
        code = str(pycld2.detect(opening, isPlainText=True, bestEffort=True)[2][0][1])
    except pycld2.error:  # it refuses control characters
        return UNKNOWN
    return standard_code(code)
