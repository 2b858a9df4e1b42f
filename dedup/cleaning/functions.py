"""Loads a user's own filters and transforms."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from mallam.errors import UserError, nearest_hint

Document = dict[str, Any]
Function = Callable[[Document], Any]

_loaded: dict[str, str] = {}
"""The digest that each file or module had when this process last loaded it."""


@dataclass(frozen=True)
class NamedFunction:
    """A function that the config names. It carries its file's text, so a worker need not see the file."""

    place: str
    name: str
    code: bytes
    imported: tuple[Path, ...]
    """Its file, and the user's own modules which that imports, directly or through others."""
    digest: str
    """Of all those files."""

    @classmethod
    def read(cls, reference: str) -> Self:
        """Finds the file without running it."""
        place, _, name = reference.rpartition(":")
        path = Path(place) if place.endswith(".py") else _file_of_module(place)
        if path is None or not path.is_file():
            raise UserError(f"clean.functions names {place}, which was not found. Correct the name or path.")
        depth = 0 if place.endswith(".py") else place.count(".") + (path.name == "__init__.py")
        files = _with_imports(path := path.absolute(), root=path.parents[depth])
        codes = [file.read_bytes() for file in files]
        return cls(place, name, codes[0], files, xxhash.xxh3_128_hexdigest(b"\0".join(codes)))

    @property
    def label(self) -> str:
        """Without the folder, which differs between machines."""
        return f"{Path(self.place).name}:{self.name}"

    @property
    def file_digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.code)

    def load(self) -> Function:
        if _loaded.setdefault(self.place, self.digest) != self.digest:  # edited since, as between a notebook's calls
            _loaded[self.place] = self.digest
            for name, old in list(sys.modules.items()):
                if Path(getattr(old, "__dict__", {}).get("__file__") or "") in self.imported:
                    del sys.modules[name]
        try:
            module = (
                _run_file(self.imported[0], self.code, self.digest)
                if self.place.endswith(".py")
                else importlib.import_module(self.place)
            )
        except Exception as error:
            raise UserError(f"clean.functions: {self.place} failed to load: {describe(error)}. Correct it.") from None
        function: Function | None = getattr(module, self.name, None)
        if not callable(function):
            hint = nearest_hint(self.name, (name for name, value in vars(module).items() if callable(value)))
            raise UserError(f"clean.functions: {self.place} has no function '{self.name}'. {hint}")
        return function


def _file_of_module(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin else None


def _with_imports(path: Path, root: Path) -> tuple[Path, ...]:
    """The file, and all that it imports from under `root`. Installed libraries are not followed."""
    files = [path]
    if root.name not in ("site-packages", "dist-packages") and root != Path(sysconfig.get_path("stdlib")):
        for file in files:
            with contextlib.suppress(SyntaxError, ValueError):  # loading it says what is wrong
                files += [found for found in dict.fromkeys(_imports(file, root)) if found not in files]
    return tuple(files)


def _imports(file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            level = getattr(node, "level", 0)
            path = file.parents[min(level, len(file.parents)) - 1] if level else root
            for part in filter(None, f"{getattr(node, 'module', None) or ''}.{alias.name}".split(".")):
                path /= part
                yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))


@functools.cache
def _run_file(path: Path, code: bytes, digest: str) -> types.ModuleType:
    module = types.ModuleType(f"mallam_user_{digest}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    sys.path.append(str(path.parent))  # for the modules that lie beside it
    exec(compile(code, path, "exec"), vars(module))
    return module


def describe(error: Exception) -> str:
    """The error and the line of the user's code that raised it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).parent != Path(__file__).parent
    ]
    return f"{type(error).__name__}: {error}" + (f" ({frames[0].filename}, line {frames[0].lineno})" if frames else "")
