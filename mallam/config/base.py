"""What every config section is built from."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from ..errors import nearest_hint
from ..files import expand_home, is_url


class Written(str):
    """A key or string that knows where the user wrote it."""

    place: str = ""
    folder: Path | None = None
    bare: bool = False
    """A key with nothing after it, not even `null`."""


class UnknownKey(ValueError):
    def __init__(self, key: str, hint: str) -> None:
        super().__init__(hint)
        self.key = key


class Section(BaseModel):
    """Frozen, and strict about its keys. The string under each field is its entry in the manual."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        if value is None:  # a heading with nothing under it
            return {}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in value if isinstance(value, dict) else ():
            if key not in known and key not in cls.model_fields:
                raise UnknownKey(key, nearest_hint(str(key), known))
        return value


def resolve_path(value: Any) -> Any:
    """Absolute: relative to the YAML file in which it stands, or else to the working folder."""
    if not isinstance(value, str | Path):
        raise ValueError("it should be a path; put quotes around one that looks like a number")
    if is_url(value):
        raise ValueError("it should be a local path, not a URL")
    folder = getattr(value, "folder", None) or Path.cwd()
    return (folder / expand_home(str(value))).resolve()


_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_NUMBER = r"(\d[\d_]*(?:\.\d+)?(?:e\+?\d\d?)?)\s*"


def parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(_NUMBER + r"([kmgt]?)(i?)b?", value.strip().lower())
    if not match:
        raise ValueError("write a size as a number of bytes, or like 500MB, 10GB or 2GiB")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2]])


def parse_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(_NUMBER + r"([kmbt]?)", value.strip().lower())
    if not match:
        raise ValueError("write a count as a number, or like 500k, 20M or 90B")
    return round(float(match[1]) * 1000 ** _POWERS[match[2].replace("b", "g")])


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


Item = TypeVar("Item")
Several = Annotated[tuple[Item, ...], BeforeValidator(_as_list)]
"""A list, or its one item alone."""
ConfigPath = Annotated[Path, BeforeValidator(resolve_path)]
Size = Annotated[int, BeforeValidator(parse_size)]
"""Bytes: 1000000, 500MB or 2GiB."""
Count = Annotated[int, BeforeValidator(parse_count)]
"""A large whole number: 2000, 500k, 20M or 90B."""
