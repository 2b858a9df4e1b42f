"""`mallam demo`: every stage on model-written sample text, with a worker killed on purpose, and a run to compare."""

import contextlib
import functools
import shlex
import shutil
import threading
from collections.abc import Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import psutil
import typer

from . import runlog
from .console import say
from .errors import UserError
from .files import write_text
from .options import SetOption

if TYPE_CHECKING:
    from .config import RunConfig

_SITE, _TEXT = Path(__file__).parent / "demo_site", Path(__file__).parent / "demo_text"
_HEADING = "# Written by `mallam demo`, which serves the site while it runs.\n"
_RUN = """run_dir: .
sources:
  site: {url: "ADDRESS", rate: 200, license: Model-written for this demo}
  news: {path: text/news.jsonl, license: Model-written for this demo}
  articles: {path: text/articles.jsonl, license: Model-written for this demo}
  forum: {path: text/forum.jsonl, profile: forum, license: Model-written for this demo}
  other_languages: {path: text/other_languages.jsonl, license: Model-written for this demo}
tokenizer: {vocab_size: 1024}
pack: {context: 128}
model: tiny
train: {steps: 80, global_batch: 8, workers: 2, device: cpu, precision: fastest}
checkpoint: {every_steps: 20}
"""
_SITE_ONLY = """extends: run.yaml
run_dir: site-only
data_dir: .
train: {mix: {site: 1}, launcher: local}
"""
_KILL_AFTER_STEP = 46
_PROMPT = "Penduduk kampung"


def demo(
    folder: Annotated[Path, typer.Argument(help="The run folder.", metavar="[DIR]")] = Path("mallam-demo"),
    set_: SetOption = None,
) -> None:
    """Run the whole pipeline on model-written sample text, with no network. The same command resumes."""
    from . import pipeline
    from .config import load_config, yaml_files

    folder = folder.expanduser()
    path, other = folder / "run.yaml", folder / "site-only.yaml"
    is_ours = path.exists() and path.read_text(encoding="utf-8").startswith(_HEADING)
    if not is_ours and (taken := [each for each in (path, other, folder / "text") if each.exists()]):
        raise UserError(f"{taken[0]} is not the demo's. Choose another folder for the demo.")
    port = urlsplit(yaml_files.read(path)["sources"]["site"]["url"]).port if is_ours else 0
    with _served(port or 0) as address, pipeline.load("pretrain.launch.fork_server").shared_fork_server():
        if not is_ours:
            write_text(path, _HEADING + _RUN.replace("ADDRESS", address))
        if not other.exists():
            shutil.copytree(_TEXT, folder / "text", dirs_exist_ok=True)
            write_text(other, _SITE_ONLY)
        config = load_config(path, set_ or ())
        with _killing_a_worker(config.run_dir):
            pipeline.run(config)
        if pipeline.stage("export").why_outdated(config) is None:
            say("A second run takes as many steps on the site alone, to show what more text is worth.")
            pipeline.run_stage("train", load_config(other, set_ or ()))
            pipeline.load("pretrain.experiments.compare").compare([str(path), str(other)], out=folder / "compare.html")
            _show_model(config)
    say(f"Report  {pipeline.write_report(config)}\nNext    mallam status -c {shlex.quote(str(path))}")


class _SilentHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def _served(port: int) -> Iterator[str]:
    """Serves the site on loopback. A resumed demo takes its old port, which is part of every stored URL."""
    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), functools.partial(_SilentHandler, directory=str(_SITE)))
    except OSError as error:
        raise UserError(f"The demo's port {port} is taken ({error.strerror}). Choose a new folder.") from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextlib.contextmanager
def _killing_a_worker(run_dir: Path) -> Iterator[None]:
    """Sends SIGKILL to one rank in the middle of training, unless the run has had a failure already."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(0.1):
            events = runlog.read_events(run_dir)
            if any(event["event"] == "failure" for event in events):
                return
            pids = [event["ranks"][-1]["pid"] for event in events if event["event"] == "start"]
            if len(runlog.read_metrics(run_dir)) >= _KILL_AFTER_STEP:
                # The log may be that of an earlier command, whose pid now belongs to some other program.
                for rank in (child for child in psutil.Process().children(recursive=True) if child.pid in pids[-1:]):
                    say("The demo now kills a worker, as a spot eviction would.")
                    rank.kill()
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _show_model(config: "RunConfig") -> None:
    from . import pipeline

    losses = [row["loss"] for row in runlog.standing(runlog.read_metrics(config.run_dir)) if row["loss"] is not None]
    sample = pipeline.load("pretrain").generate(config.run_dir / "model", _PROMPT, max_tokens=40)
    say(f"\nThe loss fell from {losses[0]:.2f} to {fmean(losses[-10:]):.2f} in {len(losses)} steps.")
    say(f"A sample, from a model far too small to make sense:\n\n{_PROMPT}{sample}\n")
    say(f"Model   {config.run_dir / 'model'}")
