"""The manual is true: its links lead somewhere, its commands exist, and those that need no network run."""

import importlib
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from mallam.cli import COMMANDS
from tests.small_run import write_run

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[ROOT / page], flags=re.M | re.S)


def commands(text):
    lines = re.findall(r"^mallam .*", text.replace("\\\n", " "), flags=re.M)
    return [shlex.split(line, comments=True)[1:] for line in lines]


def test_the_config_reference_is_what_the_types_give():
    reference = runpy.run_path(ROOT / "docs/write_config_reference.py")["reference"]()
    assert PAGES[ROOT / "docs/config.md"] == reference, "run `make docs`"
    assert "| `min_words` | `3` | `1` | `1` |" in reference  # each profile's own default


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_every_link_leads_to_a_file_and_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES.get(path, ""), flags=re.M)
        assert not anchor or anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def test_every_command_and_option_shown_exists():
    fenced = "\n".join(block for text in PAGES.values() for block in re.findall(r"^```.*?^```", text, re.M | re.S))
    for name, *words in commands(fenced):
        module, _, attribute = COMMANDS[name][0].partition(":")
        app = getattr(importlib.import_module(f"mallam.{module}"), attribute)
        if not isinstance(app, typer.Typer):
            function, app = app, typer.Typer()
            app.command()(function)
        command = typer.main.get_command(app)
        command = command.commands[words[0]] if hasattr(command, "commands") else command
        known = {option for parameter in command.params for option in [*parameter.opts, *parameter.secondary_opts]}
        assert {word.strip("[]") for word in words if re.match(r"\[?--?[a-z]", word)} <= known, (name, words)


def test_every_public_name_is_described():
    manual = "\n".join(PAGES.values())
    for package in tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]:
        for name in getattr(importlib.import_module(package), "__all__", ()):
            assert f"`{package}`" in PAGES[ROOT / "docs/api.md"] and re.search(rf"`[\w.]*{name}\b", manual), name


@pytest.mark.slow
def test_the_offline_commands_run_as_written(tmp_path, cli, monkeypatch, fork_server):
    """`init`'s run gets fewer steps and a launcher that starts sooner, and the real run only its local source."""
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "text").unlink()
    (tmp_path / "docs.jsonl").write_bytes((tmp_path / "text/news.jsonl").read_bytes())
    real = yaml.safe_load(blocks("docs/your-language.md", "yaml")[0])
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(real | {"sources": {"own": real["sources"]["own"]}}))
    alone = [words for words in commands(blocks("README.md", "sh")[3]) if words[0] != "scrape"]
    for words in [*alone, *commands("\n".join(blocks("docs/your-language.md", "sh")))]:
        cli(*words)
        if words[0] == "init":
            file = tmp_path / "first/run.yaml"
            file.write_text(re.sub(r"  steps: \d+", "  steps: 12\n  launcher: local", file.read_text()))
    exec(blocks("docs/api.md", "python")[0], {})
    monkeypatch.chdir(tmp_path / "first")
    for words in commands(blocks("docs/seeing-a-run.md", "sh")[0]):
        cli(*words)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    exec(blocks("docs/seeing-a-run.md", "python")[0], names := {})
    assert len(names["frame"]) == len(names["dataset"]) > 30 and len(names["metrics"]) == 12
