"""The user's own files that training and later stages read: the base model, the tasks and the chats."""

import glob
from pathlib import Path

from ..config import RunConfig
from ..errors import UserError
from ..files import digest_of
from ..hub_names import downloaded_name

PREFIX = ".backup/inputs/"


def named(config: RunConfig) -> dict[str, Path]:
    """Each file, folder or pattern in the run file, by its folder in the backup."""
    base, twin = (
        None if path and downloaded_name(path) else path
        for path in (config.model.init_from, config.export.instruct_twin)
    )
    keys = {
        "model": [base, config.finetune.base, twin],
        "tasks": config.eval.tasks,
        "chats": config.finetune.data,
    }
    return {
        f"{PREFIX}{key}-{number}-{digest_of(path.name)[:8]}": path
        for key, paths in keys.items()
        for number, path in enumerate(paths)
        if path
    }


def names_here(folder: str, path: Path) -> list[str]:
    """The names in the backup of the files that `path` stands for on this machine."""
    from ..readers import find_files

    if folder.startswith(f"{PREFIX}model"):
        files = [file for file in path.glob("[!.]*") if file.is_file()]
    else:
        try:
            files = [file.path for file in find_files([path])]
        except UserError:
            files = []
    return sorted(f"{folder}/{file.relative_to(_root(path))}" for file in files)


def path_of(config: RunConfig, name: str) -> Path:
    folder, _, inner = name.removeprefix(PREFIX).partition("/")
    return _root(named(config)[PREFIX + folder]) / inner


def _root(path: Path) -> Path:
    return next(folder for folder in path.parents if folder.is_dir() or not glob.has_magic(str(folder)))
