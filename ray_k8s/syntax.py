"""Kubernetes' own syntax: YAML that every parser reads alike, quantities, and the merging of patches."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from .names import Object

# kubectl, PyYAML and YAML 1.2 disagree on bare words such as `y`, `1e3` and `0o7`, so only dull ones go bare.
_BARE = re.compile(r"(--|/)?[A-Za-z]([\w./=:-]*\w)?", re.ASCII)
_KEYWORDS = {"y", "n", "yes", "no", "on", "off", "true", "false", "null", "inf", "nan"}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _style(text: str) -> str | None:
    if _BARE.fullmatch(text) and text.lower() not in _KEYWORDS:
        return None
    return "|" if "\n" in text and text.replace("\n", "").isprintable() else '"'


def _represent(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    return dumper.represent_scalar("tag:yaml.org,2002:str", str(text), style=_style(text))


_Dumper.add_representer(str, _represent)
_Dumper.add_multi_representer(str, _represent)


def to_yaml(documents: Iterable[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)


def literal(text: str) -> str:
    """The kubelet expands `$(NAME)` in arguments and variables, and reads `$$` as one dollar sign."""
    return text.replace("$", "$$")


def quantity(size: int) -> str:
    units = {"Ti": 2**40, "T": 10**12, "Gi": 2**30, "G": 10**9, "Mi": 2**20, "M": 10**6, "": 1}
    return next(f"{size // unit}{suffix}" for suffix, unit in units.items() if size % unit == 0)


def merged(base: Object, *patches: Object) -> Object:
    """Mappings merge and null deletes. Lists of mappings merge by name or grow; other lists are replaced."""
    result = dict(base)
    for patch in patches:
        for key, value in patch.items():
            if value is None:
                result.pop(key, None)
            else:
                result[key] = _merged_value(result.get(key), value)
    return result


def _merged_value(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return merged(old, new)
    if isinstance(old, list) and isinstance(new, list) and all(isinstance(item, dict) for item in old + new):
        return _merged_list(old, new)
    return new


def _merged_list(old: list[Object], new: list[Object]) -> list[Object]:
    result = list(old)
    for item in new:
        identities = [_identity(existing) for existing in result]
        if _identity(item) in identities:
            place = identities.index(_identity(item))
            result[place] = merged(result[place], item)
        else:
            result.append(item)
    return result


def _identity(item: Object) -> Any:
    if "key" in item and "effect" in item:  # a toleration
        return item["key"], item["effect"]
    return item.get("mountPath") or item.get("name") or item
