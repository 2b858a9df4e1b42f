"""Tells a local path from a name on the Hugging Face Hub, so that a mistyped path is never sent there."""

import difflib
import os
import re
from pathlib import Path

from .errors import UserError
from .files import expand_home, is_url

HUB_PREFIX = "hf://"
_DOWNLOADS = "hub-downloads"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# `runs/first`, typed in the wrong working folder, has the shape of a Hub name and nothing nearby to give it away.
_USUAL_FOLDER = re.compile(r"(run|model|tokenizer|checkpoint|out|output|data|dataset|corpus|export|tmp)s?|corpora")
_FILE_SUFFIX = re.compile(r".*\.(json|jsonl|csv|tsv|txt|parquet|gz|zst|model|safetensors|bin)")


def folder_or_hub_name(name: str | Path, base: Path | None = None) -> Path | str:
    """Returns the absolute path that `name` means, which may not exist, or its Hub name as `owner/name`.

    `hf://owner/name` always means the Hub. A bare `owner/name` does unless it could be a path under `base`,
    the working folder by default: `owner` is a folder there, is spelled nearly like one, or is a usual folder name.
    """
    base = base or Path.cwd()
    if isinstance(name, str):
        if name.startswith(HUB_PREFIX) and HUB_NAME.fullmatch(name.removeprefix(HUB_PREFIX)):
            return name.removeprefix(HUB_PREFIX)
        if HUB_NAME.fullmatch(name) and not _could_be_local(name, base):
            return str(name)
    if is_url(name):
        raise UserError(f"{name} is a URL. Give a local path, or a Hub name as {HUB_PREFIX}owner/name.")
    return (base / expand_home(name)).resolve()


def existing_folder_or_hub_name(name: str | Path, base: Path | None = None) -> Path | str:
    """The same, but a path that does not exist is refused."""
    found = folder_or_hub_name(name, base)
    if isinstance(found, Path) and not found.exists():
        on_hub = HUB_PREFIX + (str(name) if HUB_NAME.fullmatch(str(name)) else "owner/name")
        raise UserError(f"{found} does not exist. Fix the path, or write {on_hub} if you mean the Hugging Face Hub.")
    return found


def download_folder(data_dir: Path, name: str) -> Path:
    """Returns where a run keeps a model from the Hub: with its data, which every worker can read."""
    return data_dir / _DOWNLOADS / name


def downloaded_name(folder: Path) -> str | None:
    """Returns the Hub name behind a `download_folder`, or None for any other folder."""
    return "/".join(folder.parts[-2:]) if folder.parts[-3:-2] == (_DOWNLOADS,) else None


def _could_be_local(name: str, base: Path) -> bool:
    owner = name.partition("/")[0].casefold()
    folders = [folder.casefold() for folder in next(os.walk(base), ("", [], []))[1]]
    looks_local = _USUAL_FOLDER.fullmatch(owner) or _FILE_SUFFIX.fullmatch(name)
    return bool(looks_local or difflib.get_close_matches(owner, folders, cutoff=0.75))
