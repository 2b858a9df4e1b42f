"""Replaces personal details by placeholders."""

import regex

from mallam.config.data import PATTERNS, CleanConfig
from mallam.errors import UserError


class Redactor:
    def __init__(self, settings: CleanConfig) -> None:
        # The built-in order stands, since part of an address or a MyKad number can look like a phone number.
        patterns = (PATTERNS | settings.patterns).items()
        self._patterns = {name: _compiled(name, pattern) for name, pattern in patterns if name in settings.redact}

    def __call__(self, text: str) -> tuple[str, list[str]]:
        found = []
        for name, pattern in self._patterns.items():
            text, count = pattern.subn(f"[{name.upper()}]", text)
            if count:
                found.append(f"redact_{name}")
        return text, found


def _compiled(name: str, pattern: str) -> "regex.Pattern[str]":
    try:
        compiled = regex.compile(pattern)
    except regex.error as error:
        raise UserError(f"clean.patterns.{name} is not a regular expression: {error}. Correct it.") from None
    if compiled.match(""):
        raise UserError(f"clean.patterns.{name} matches an empty text, and so everywhere. Correct it.")
    return compiled
