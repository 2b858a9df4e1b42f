"""Command-line options that several commands share. A flag means the same with and without a run file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_type_hints

import typer
import typer.core

from .errors import UserError
from .files import is_url

if TYPE_CHECKING:
    from .config import RunConfig

ConfigOption = Annotated[Path | None, typer.Option("--config", "-c", help="The run file.", metavar="FILE")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", help="Overrides a key of the run file.", metavar="KEY=VALUE")
]
FilesArgument = Annotated[
    list[str] | None,
    typer.Argument(help="Files, folders or globs, to work without a run file.", metavar="FILE..."),
]
OutOption = Annotated[Path | None, typer.Option("--out", "-o", help="Where the result goes, without a run file.")]
FormatOption = Annotated[str | None, typer.Option(help="The files' format, if their suffix does not tell it.")]
TextFieldOption = Annotated[
    list[str] | None, typer.Option(help="The field or dotted path that holds the text. Repeat it to join several.")
]
EncodingOption = Annotated[str | None, typer.Option(help="The files' encoding, if it is unusual.")]
SkipBadRowsOption = Annotated[
    bool, typer.Option("--skip-bad-rows", help="Count rows that cannot be read, instead of stopping.")
]
WorkersOption = Annotated[int | None, typer.Option(min=1, help="Cores to use; by default all.")]


class StrictCommand(typer.core.TyperCommand):
    """Refuses what Typer would take in silence: an option given twice, and a URL in place of a path."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        types = get_type_hints(self.callback)
        for parameter in given:
            flag, value = parameter.opts[0], values.get(parameter.name or "")
            if isinstance(value, str) and given.count(parameter) > 1:
                hint = " To combine run files, use `extends:`." * (flag == "--config")
                raise UserError(f"{flag} is given more than once, and takes one value.{hint}")
            for each in value if isinstance(value, list | tuple) else [value]:
                if isinstance(each, str) and is_url(each) and _holds_paths(types.get(parameter.name or "")):
                    raise UserError(f"{flag}: {each} is a URL, and a local path is needed here.")
        return super().parse_args(ctx, args)


def _holds_paths(annotation: Any) -> bool:
    return annotation is Path or any(map(_holds_paths, get_args(annotation)))


def run_config(path: Path | None, overrides: list[str] | None) -> "RunConfig":
    from .config import load_config

    if path is None:
        raise UserError("Name the run file with -c run.yaml. `mallam init DIR --data PATH` writes one.")
    return load_config(path, overrides or ())


def given(**flags: Any) -> dict[str, Any]:
    """The flags that the user set."""
    return {name: value for name, value in flags.items() if value is not None and value is not False}


def stands_alone(files: list[str] | None, out: Path | None, config: Path | None, overrides: list[str] | None) -> bool:
    """Whether a data stage was called as `FILE... --out PATH` rather than as `-c run.yaml`."""
    if config is not None and (files or out):
        raise UserError("Give either -c run.yaml, or files and --out, but not both.")
    if config is None and not (files and out):
        raise UserError("Give -c run.yaml, or the files to read and --out PATH.")
    if config is None and overrides:
        raise UserError("--set changes a run file, so it needs -c. Without one, use the flags that --help lists.")
    return config is None


def as_overrides(
    section: str, settings: Mapping[str, Any], only_alone: Mapping[str, Any], workers: int | None
) -> list[str]:
    """The `--set` form of a stage's flags. Those in `only_alone` have none: a run file gives them elsewhere."""
    for name in only_alone:
        place = "tokenizer.use" if name == "tokenizer" else f"`{name}` on the source"
        raise UserError(f"--{name.replace('_', '-')} does not go with -c. Set {place} in the run file.")
    overrides = [f"{section}.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    return overrides + ([f"executor.workers={workers}"] if workers else [])
