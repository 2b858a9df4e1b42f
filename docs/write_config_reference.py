"""Writes config.md from the config's types and the string under each field. Run it with `make docs`."""

import ast
import inspect
import json
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mallam.config import RunConfig
from mallam.config.data import Limits, Profiles

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """<!-- Written by `make docs` from mallam/config/. -->
# Config reference

Settings come from the defaults below, then from the run file, then from each `--set dotted.key=value`. `extends:
other.yaml` (or a list of files) starts from other run files: mappings merge key by key, and anything else is
replaced. A relative path is relative to the file that holds it, and in `--set` to the working folder. An unknown
or repeated key is an error. The result is saved as `config.resolved.yaml` in the run folder. Secrets come from the
environment and are never saved.

Numbers may be written `1e-4` or `32_000`, a size `500MB` or `2GiB`, and a count `20M` or `90B`.
"""
MAIN_KEYS = """
run_dir sources sources.NAME.path sources.NAME.url sources.NAME.text_field sources.NAME.profile sources.NAME.languages
sources.NAME.license crawl.contact clean.redact clean.quality.sample dedup.threshold tokenizer.vocab_size tokenizer.use
pack.context model.preset model.init_from train.steps train.global_batch train.workers train.lr train.mix
train.price_per_gpu_hour train.max_cost checkpoint.every_minutes backup wandb.mode eval.tasks finetune.data
export.license
"""
_HEADER = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
_WORDS = {int: "integer", float: "number", str: "text", bool: "true/false", Path: "path", Any: "any"}
_PARSED = {"parse_size": "size", "parse_count": "count"}


def field_docs(model: type[BaseModel]) -> dict[str, str]:
    docs = {}
    for base in reversed([base for base in model.__mro__ if base.__module__.startswith("mallam.")]):
        body = ast.parse(inspect.getsource(base)).body[0].body
        for field, after in zip(body, body[1:], strict=False):  # noqa: RUF007
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                docs[field.target.id] = " ".join(after.value.value.split())
    return docs


def _is_section(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, BaseModel)


def _sections_in(kind: Any) -> Iterator[type[BaseModel]]:
    if _is_section(kind):
        yield kind
    for argument in typing.get_args(kind):
        yield from _sections_in(argument)


def _type_in_words(kind: Any, metadata: Any = ()) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    parsers = [getattr(getattr(item, "func", None), "__name__", "") for item in metadata]
    if word := next((_PARSED[name] for name in parsers if name in _PARSED), None):
        return word
    if origin is typing.Annotated:
        return _type_in_words(arguments[0], arguments[1:])
    if origin is typing.Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(_type_in_words(each) for each in arguments if each is not type(None)))
    if origin in (list, tuple, dict):
        return f"{'mapping to' if origin is dict else 'list of'} {_type_in_words(arguments[origin is dict])}"
    return "entry" if _is_section(kind) else _WORDS.get(kind, "text")


def _default(field: FieldInfo) -> str:
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    if value is None or value in ([], {}, (), "", Path()) or isinstance(value, BaseModel):
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return f"`{text}`" if len(text) < 70 else "built in"


def _row(key: str, field: FieldInfo, meaning: str) -> str:
    cells = [f"`{key}`", _type_in_words(field.annotation, field.metadata), _default(field), meaning]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _main_link(key: str) -> str:
    """Links a key to its table, and fails if there is no such key."""
    model: Any = RunConfig
    *outer, name = key.replace(".NAME", "").split(".")
    for section in outer:
        model = next(_sections_in(model.model_fields[section].annotation))
    table = key if _is_section(model.model_fields[name].annotation) else key.rpartition(".")[0] or "top-level"
    return f"[`{key}`](#{table.replace('.', '').lower()})"


def _profiles() -> str:
    """One table for the profiles, which differ only in their defaults."""
    profiles, rows = Profiles().model_dump(), []
    for name, meaning in field_docs(Limits).items():
        defaults = ("" if limits[name] is None else f"`{limits[name]}`" for limits in profiles.values())
        rows.append(f"| `{name}` | {' | '.join(defaults)} | {meaning} |")
    header = [f"| Key | {' | '.join(profiles)} | Meaning |", "|---" * (len(profiles) + 2) + "|"]
    summary = "The limits that a source chooses with its `profile`, set as in `clean.profiles.prose.min_words`."
    return "\n".join(["### `clean.profiles`", "", summary, "", *header, *rows, ""])


def _tables(model: type[BaseModel], key: str, summary: str, shown: set[type]) -> Iterator[str]:
    """A section's own keys, then those of the sections in it. Keys that a listed class gives are not repeated."""
    if model is Profiles:
        yield _profiles()
        return
    listed = [base for base in model.__mro__[1:] if base in shown]
    docs, rows, inner = field_docs(model), [], []
    shown.add(model)
    for name, field in model.model_fields.items():
        if any(name in base.model_fields and name not in model.__annotations__ for base in listed):
            continue
        path = f"{key}.{field.alias or name}".lstrip(".")
        sections = list(dict.fromkeys(_sections_in(field.annotation)))
        nested = len(sections) == 1 and field.annotation in (sections[0], sections[0] | None)
        suffix = "" if nested else ".NAME" if typing.get_origin(field.annotation) is dict else "[]"
        inner += [(section, path + suffix, docs.get(name, "") if nested else "") for section in sections]
        if not nested:
            rows.append(_row(field.alias or name, field, docs[name]))
    summary = summary or " ".join((model.__doc__ or "").split())
    heading = f"{'###' if '.' in key else '##'} {f'`{key}`' if key else 'Top level'}"
    yield "\n".join([heading, "", summary, "", *_HEADER, *rows, ""])
    for section, path, text in inner:
        yield from _tables(section, path, text, shown)


def reference() -> str:
    main = "Most runs set only these keys:\n" + ",\n".join(map(_main_link, MAIN_KEYS.split())) + ".\n"
    return "\n".join([INTRODUCTION, main, *_tables(RunConfig, "", "", set())])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
