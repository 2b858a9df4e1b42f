"""A package's names, imported on first use so that light commands start fast."""

import ast
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def exports(package: str) -> Callable[[str], Any]:
    """A module `__getattr__` that carries out the package's import of a name under `if TYPE_CHECKING:`."""

    def find(name: str) -> Any:
        module = sys.modules[package]
        blocks = (node for node in ast.parse(Path(str(module.__file__)).read_bytes()).body if isinstance(node, ast.If))
        for line in (line for block in blocks for line in block.body):
            if isinstance(line, ast.ImportFrom) and any(alias.name == name for alias in line.names):
                setattr(module, name, getattr(importlib.import_module(f".{line.module}", package), name))
                return getattr(module, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
