"""Loads a user's own filters and transforms."""

import functools
import importlib
import importlib.util
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from mallam.errors import UserError, nearest_hint

Document = dict[str, Any]
Function = Callable[[Document], Any]


@dataclass(frozen=True)
class NamedFunction:
    """A function that the config names. It carries its file's text, so a worker need not see the file."""

    place: str
    name: str
    code: bytes

    @classmethod
    def read(cls, reference: str) -> Self:
        """Finds the file without running it."""
        place, _, name = reference.rpartition(":")
        path = Path(place) if place.endswith(".py") else _file_of_module(place)
        if path is None or not path.is_file():
            raise UserError(f"clean.functions names {place}, which was not found. Correct the name or path.")
        return cls(place, name, path.read_bytes())

    @property
    def label(self) -> str:
        """Without the folder, which differs between machines."""
        return f"{Path(self.place).name}:{self.name}"

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.code)

    def load(self) -> Function:
        try:
            module = (
                _run_file(self.place, self.code) if self.place.endswith(".py") else importlib.import_module(self.place)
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


@functools.cache
def _run_file(path: str, code: bytes) -> types.ModuleType:
    module = types.ModuleType(f"mallam_user_{xxhash.xxh3_64_hexdigest(code)}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look their module up
    sys.path.append(str(Path(path).parent))  # for the modules that lie beside it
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
