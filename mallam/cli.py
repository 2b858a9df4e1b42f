"""The `mallam` command. A command's module is imported only when that command is called."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from .allocator import keep_freed_memory
from .console import printable, reporting_silence
from .errors import RunError, UserError, nearest_hint

# Command -> the function behind it, and its line in the help.
COMMANDS = {
    "demo": ("demo:demo", "Run the whole pipeline on a bundled sample, with no network."),
    "init": ("init:init", "Write a run file for your data, sized for this machine."),
    "run": ("commands:run", "Run every stage that is out of date, in order."),
    "scrape": ("scraping.commands:scrape", "Turn sites, datasets and files into documents."),
    "clean": (
        "dedup.cleaning.commands:clean",
        "Repair and redact text, detect its language, and drop junk.",
    ),
    "dedup": ("dedup.duplicates.commands:dedup", "Remove exact and near duplicates."),
    "tokenizer": ("tokenizer.commands:tokenizer", "Train a BPE tokenizer."),
    "pack": ("tokenizer.commands:pack", "Encode documents and pack them into MDS shards."),
    "train": ("pretrain.commands:train", "Train the model, or resume it."),
    "finetune": ("pretrain.finetuning.stage:finetune", "Tune the model on chats."),
    "eval": ("pretrain.evaluation.stage:eval", "Score a model on held-out text and on tasks."),
    "compare": ("pretrain.experiments.compare:compare", "Say which of several runs or models is better."),
    "sweep": ("pretrain.experiments.sweep:sweep", "Train with several values of a setting, and compare."),
    "export": ("pretrain.release.commands:export", "Write a checkpoint as a model that transformers loads."),
    "generate": ("pretrain.release.commands:generate", "Continue a prompt, or chat."),
    "plan": ("pretrain.plan.commands:plan", "Estimate tokens, memory, disk, hours and cost."),
    "drill": ("pretrain.commands:drill", "Prove on a small copy that the run survives failures."),
    "stop": ("pretrain.commands:stop", "Ask a live run to save and exit."),
    "status": ("report.commands:status", "Show each stage's state and the training's health."),
    "report": ("report.commands:report", "Write the run's report as one HTML file."),
    "trace": ("report.commands:trace", "Find a step's documents, or a document's fate."),
    "query": ("report.commands:query", "Run SQL over documents, drops, duplicates and metrics."),
    "push": ("tokenizer.commands:push", "Copy the tokenizer and shards to a volume, a bucket or the Hub."),
    "prune": ("tokenizer.commands:prune", "Free intermediate files."),
    "k8s": ("ray_k8s.commands:app", "Render Kubernetes manifests, or repair sick GPU nodes."),
}


def _help() -> str:
    lines = [f"  {name:<10} {summary}" for name, (_, summary) in COMMANDS.items()]
    usage = "Usage: mallam COMMAND [OPTIONS]\n\nFrom the websites of your language to your own pretrained model."
    return "\n".join([usage, "", "Commands:", *lines, "", "`mallam COMMAND --help` lists a command's options."])


def _dispatch(name: str, arguments: Sequence[str]) -> None:
    import typer

    from .options import StrictCommand

    if name not in COMMANDS:
        raise UserError(f"There is no command '{name}'. {nearest_hint(name, COMMANDS)}")
    module, _, attribute = COMMANDS[name][0].partition(":")
    target = getattr(importlib.import_module(f"mallam.{module}"), attribute)
    if isinstance(target, typer.Typer):
        app = target
    else:
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        app.command(name)(target)
    for command in app.registered_commands:
        command.cls = StrictCommand
    typer.main.get_command(app).main(list(arguments), prog_name=f"mallam {name}")


def _fail(message: object, status: int) -> int:
    print(f"error: {printable(str(message))}", file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0 done, 2 the user's input or config is at fault, 1 anything else."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("--help", "-h", "help"):
        print(_help())
        return 0
    if name == "--version":
        print("mallam", importlib.import_module("importlib.metadata").version("mallam"))
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a script must not end the run
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if arguments is None and name in ("run", "scrape", "clean", "dedup", "tokenizer", "pack"):
        keep_freed_memory()
    if arguments is None and name in ("clean", "dedup", "tokenizer", "pack"):
        # Otherwise half a second goes to walking the modules, as they load and again at the exit.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    # These wait for a person or a cluster, or are ranks that leave the printing to rank 0.
    is_quiet = name in ("generate", "k8s") or os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0"
    try:
        with contextlib.nullcontext() if is_quiet else reporting_silence():
            _dispatch(name, rest)
    except UserError as error:
        return _fail(error, 2)
    except RunError as error:
        return _fail(error, error.exit_status)
    except MemoryError:
        return _fail("Memory ran out. Run the same command with fewer workers or more memory.", 1)
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except OSError as error:
        from .files import storage_problem

        if (problem := storage_problem(error)) is None:
            raise
        return _fail(problem, 1)
    return 0
