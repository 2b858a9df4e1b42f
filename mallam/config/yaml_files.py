"""Reads and writes YAML as people write it: 1e-4 is a number, `no` is a word, and a repeated key is an error."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ..errors import UserError
from .base import Written

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d+(?:_\d+)*",
    "float": r"[-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?",
    "merge": r"<<",
}


class _Loader(yaml.CSafeLoader):
    """On libyaml, which unlike PyYAML's own parser accepts a tab between a key and its value."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(f"^(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def __init__(self, text: str, name: str, folder: Path | None) -> None:
        super().__init__(text)
        self._name, self._folder = name, folder

    def written(self, node: yaml.Node) -> Written:
        if not isinstance(node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=node.start_mark)
        text = Written(node.value)
        text.place = f"{self._name}, line {node.start_mark.line + 1}" if self._folder else self._name
        text.folder = self._folder
        return text

    def mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        seen: dict[str, Written] = {}
        for key in (self.written(key_node) for key_node, _ in node.value):
            if key in seen:
                raise UserError(f"{key.place}: '{key}' is already set ({seen[key].place}). Keep one of the two.")
            seen[key] = key
        self.flatten_mapping(node)
        return {self.key(key, value): self.construct_object(value, deep=True) for key, value in node.value}

    def key(self, node: yaml.Node, value: yaml.Node) -> Written:
        key = self.written(node)
        key.bare = value.tag == _TAG + "null" and not value.value
        return key


_Loader.add_constructor(_TAG + "str", _Loader.written)
_Loader.add_constructor(_TAG + "map", _Loader.mapping)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def parse(text: str, name: str, folder: Path | None = None) -> Any:
    try:
        return _Loader(text, name, folder).get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark and folder else ""
        tabs = mark is not None and "\t" in "".join(text.splitlines()[mark.line : mark.line + 1])[: mark.column + 1]
        remedy = "Indent with spaces only." if tabs else "Check the indentation, and quote text that holds : or #."
        raise UserError(f"{name}{line}: this is not valid YAML ({error.problem}). {remedy}") from None
    except (ValueError, KeyError, RecursionError) as error:
        raise UserError(
            f"{name} holds a value that cannot be read ({error}). Write it plainly, with no !!tag."
        ) from None
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML ({error}). Save it as UTF-8 text.") from None


def read(path: Path) -> dict[str, Any]:
    from ..readers.files import encoding_of

    try:
        raw = path.read_bytes()
        text = raw.decode(encoding_of(raw))
    except (FileNotFoundError, IsADirectoryError):
        raise UserError(f"There is no run file {path}. Check the path, or write one with `mallam init`.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path} cannot be decoded ({error}). Save it as UTF-8.") from None
    values = parse(text, str(path), path.resolve().parent)
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold `key: value` lines, such as `seed: 1`.")
    return values or {}


class _Dumper(yaml.SafeDumper):
    """Quotes each string that either this loader or a stock one would take for something else."""


_Dumper.add_implicit_resolver(_TAG + "float", re.compile(f"^(?:{_SCALARS['float']})$"), None)
_Dumper.add_representer(Written, lambda dumper, text: dumper.represent_str(str(text)))


def dump(values: object) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
