"""Loads a run file: typed defaults, then YAML with `extends:`, then --set."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..errors import UserError
from ..files import expand_home, write_text
from ..url_keys import without_keys
from . import yaml_files
from .base import UnknownKey, Written, resolve_path
from .run import RunConfig
from .sources import long_form

Model = TypeVar("Model", bound=BaseModel)
SAVED_CONFIG = "config.resolved.yaml"
# Sections that may be written as one word, and the key that the word stands for.
_SHORTHANDS = {"executor": "kind", "model": "preset"}


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> RunConfig:
    """Reads a run file. Each override is `dotted.key=value`, as after --set."""
    path = expand_home(path)
    return validated(RunConfig, user_values(path, overrides), str(path))


def user_values(path: Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Returns what the user set, merged but not yet checked."""
    values = with_overrides(_with_ancestors(path, ()), overrides)
    values.setdefault("run_dir", path.resolve().parent / "runs" / path.stem)
    return values


def with_overrides(values: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    for override in overrides:
        values = _merge(values, _spelt_out(_parse_override(override)))
    return values


def save_config(config: RunConfig) -> None:
    path = config.run_dir / SAVED_CONFIG
    # Stated, these would count as changes to a run that began under their earlier defaults.
    unstated = {"weight_decay", "embedding_lr_ratio"} - config.train.model_fields_set
    text = yaml_files.dump(config.model_dump(mode="json", by_alias=True, exclude={"train": unstated}))
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        write_text(path, text)


def validated(model: type[Model], values: Mapping[str, Any], origin: str = "") -> Model:
    """Turns values into a config section, or raises a UserError that names the key and where it was written."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        deepest = max(error.errors(), key=lambda problem: len(_locate(values, problem)))
        raise UserError(without_keys(_explain(deepest, values, origin))) from None


def _with_ancestors(path: Path, descendants: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in descendants:
        raise UserError(f"{path} extends itself, through {descendants[-1]}. Remove one `extends:`.")
    values = yaml_files.read(path)
    parents = values.pop("extends", None) or []
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, Written) or not resolve_path(parent).is_file():
            place = getattr(parent, "place", path)
            raise UserError(f"{place}: `extends` names {parent}, which is not a file. Correct the path.")
        merged = _merge(merged, _with_ancestors(resolve_path(parent), (*descendants, path.resolve())))
    return _merge(merged, _spelt_out(values))


def _spelt_out(values: dict[str, Any]) -> dict[str, Any]:
    """Expands short forms into mappings, so that a later file or --set adds to them instead of replacing them."""
    for section, key in _SHORTHANDS.items():
        if isinstance(values.get(section), str):
            values[section] = {key: values[section]}
    sources = values.get("sources")
    if isinstance(sources, list) and all(isinstance(entry, dict) and "name" in entry for entry in sources):
        named = {entry["name"]: {k: v for k, v in entry.items() if k != "name"} for entry in sources}
        if sources and len(named) == len(sources):
            values["sources"] = named
    return values


def _merge(base: Mapping[str, Any], update: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    newest = {key: key for key in update}  # a key carries its place, and the last writer's is the one to name
    merged = {newest.get(key, key): value for key, value in base.items()}
    for key, value in update.items():
        if section == "sources" and key in merged and isinstance(value, dict):
            merged[key] = long_form(merged[key], changes=value)
        if not isinstance(merged.get(key), dict):
            merged[key] = value
        elif not getattr(key, "bare", False):  # a heading whose lines are all commented out changes nothing
            merged[key] = _merge(merged[key], value, key) if isinstance(value, dict) and value else value
    return merged


def _parse_override(override: str) -> dict[str, Any]:
    dotted, equals, text = override.partition("=")
    if not equals or not all(dotted.split(".")):
        raise UserError(f"--set {override}: write it as key=value, such as train.steps=100.")
    value = yaml_files.parse(text, f"--set {override}")
    for name in reversed(dotted.strip().split(".")):
        key = Written(name)
        key.place = f"--set {override}"
        value = {key: value}
    return dict(value)


def _locate(values: Any, problem: Mapping[str, Any]) -> list[Any]:
    """Lists the user's own keys on the way to a problem, without the names that pydantic gives union members."""
    cause = problem.get("ctx", {}).get("error")
    steps = [*problem["loc"], *([cause.key] if isinstance(cause, UnknownKey) else [])]
    keys: list[Any] = []
    for step in steps:
        if isinstance(values, Mapping) and step in values:
            keys.append(next(key for key in values if key == step))
            values = values[step]
        elif isinstance(values, list) and isinstance(step, int) and step < len(values):
            keys.append(step)
            values = values[step]
    return keys


def _explain(problem: Mapping[str, Any], values: Mapping[str, Any], origin: str) -> str:
    keys = _locate(values, problem)
    place = next((key.place for key in reversed(keys) if isinstance(key, Written)), origin)
    dotted = ".".join(map(str, keys))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        message = f"unknown key '{dotted if keys[-1:] == [cause.key] else cause.key}'. {cause}"
    elif problem["type"] == "missing":
        message = f"{dotted or 'the run file'} needs '{problem['loc'][-1]}'. Add it."
    else:
        given = "" if isinstance(problem["input"], dict | BaseModel) else f" is {problem['input']!r}"
        reason = str(cause or problem["msg"].replace("Input should", "it should")).rstrip(".")
        message = f"{dotted}{given}: {reason}." if dotted else f"{reason}."
    return f"{place}: {message}" if place else message
