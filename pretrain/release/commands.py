"""`mallam export`, with its push to the Hugging Face Hub, and `mallam generate`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from mallam.console import printable, reporting_silence, say
from mallam.errors import RunError, UserError
from mallam.hub_names import HUB_NAME, HUB_PREFIX
from mallam.manifest import damage
from mallam.options import ConfigOption, SetOption, run_config


def export(
    config: ConfigOption = None,
    set_: SetOption = None,
    step: Annotated[int | None, typer.Option(min=1, help="Export this checkpoint, to model-step-N/.")] = None,
    checkpoint: Annotated[Path | None, typer.Option(metavar="DIR", help="The same, by its folder.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", metavar="DIR", help="Another folder to write.")] = None,
    finetuned: Annotated[bool, typer.Option("--finetuned", help="Take the tuned model's checkpoints.")] = False,
    gguf: Annotated[bool, typer.Option("--gguf", help="Also write model.gguf, and a Modelfile for Ollama.")] = False,
    bits: Annotated[Literal[16, 8] | None, typer.Option(help="Of the weights in model.gguf; by default 16.")] = None,
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Then upload it to the Hub.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Push to a public repository, not a private one.")] = False,
) -> None:
    """Write a checkpoint as a model that stock transformers loads, with a model card."""
    from mallam import pipeline

    from ..finetuning.stage import tuning_run
    from . import stage
    from .models import MODEL

    run, repo = run_config(config, set_), push and push.removeprefix(HUB_PREFIX)
    if repo:
        _check_repo(repo, public)
    elif public:
        raise UserError("--public goes with --push OWNER/NAME.")
    if bits and not gguf:
        raise UserError("--bits goes with --gguf.")
    if step or checkpoint or out or finetuned or gguf:
        chosen = tuning_run(run) if finetuned else run
        folder = stage.export(chosen, step=step, checkpoint=checkpoint, out=out, gguf=(bits or 16) if gguf else None)
        say(f"The model is in {folder}")
    else:
        pipeline.run_stage("export", run)
        folder = run.run_dir / MODEL
    if repo:
        _push(folder, repo, public)


def _check_repo(repo: str, public: bool) -> None:
    """Refuses a bad name, a missing token, or a repository that exists with the other visibility."""
    from huggingface_hub import HfApi, get_token

    if not HUB_NAME.fullmatch(repo):
        raise UserError(f"--push {repo}: name the Hub repository as owner/name.")
    if not get_token():
        raise UserError("Pushing needs a Hub token that may write. Set HF_TOKEN, or run `hf auth login`.")
    with _hub_errors(repo):
        mismatch = HfApi().repo_exists(repo) and HfApi().model_info(repo).private == public
    if mismatch:
        state, remedy = ("private", "leave out") if public else ("public", "add")
        raise UserError(f"{repo} exists and is {state}, so nothing was pushed. To push, {remedy} --public.")


def _push(folder: Path, repo: str, public: bool) -> None:
    """Uploads the model and its card in one commit, which also removes the weights of an earlier push."""
    from huggingface_hub import HfApi

    from .models import CARD, read_export
    from .stage import gguf_files

    manifest = read_export(folder)
    problem = damage(folder, manifest, read_files=True) if manifest else f"{folder} is unfinished"
    if manifest is None or problem:
        raise UserError(f"{problem}, so nothing was pushed. Delete {folder} and export again.")
    with _hub_errors(repo):
        url = HfApi().create_repo(repo, private=not public, exist_ok=True)
    _check_repo(repo, public)
    with _hub_errors(repo):
        HfApi().upload_folder(
            repo_id=repo,
            folder_path=folder,
            allow_patterns=[*manifest.files, CARD, *gguf_files(folder)],
            delete_patterns=["model*.safetensors", "model.safetensors.index.json"],
            commit_message=f"Upload step {manifest.details['step']}",
        )
    say(f"Pushed {folder} to {url} ({'public' if public else 'private'}).")


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise UserError(f"The Hub does not let this token write to {repo}. Check the name and HF_TOKEN.") from error
        raise RunError(f"The push to {repo} failed: {error}\nRun the same command again.") from error


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's folder, a run folder or a Hub name.")],
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="By default, standard input.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Answer as the assistant; with no prompt, each line.")] = False,
    system: Annotated[str | None, typer.Option(help="The chat's system message.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.7,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample from this share of the probability.")] = 0.95,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The same seed gives the same text.")] = 0,
    bf16: Annotated[bool, typer.Option("--bf16", help="On a CPU, halve the memory that the model takes.")] = False,
) -> None:
    """Continue a prompt, or chat with a tuned model."""
    from .models import find_model

    found = find_model(model, chat=chat)
    if system and not chat:
        raise UserError("--system goes with --chat.")
    if prompt is None and not chat and sys.stdin.isatty():
        raise UserError('Give a prompt, as in: mallam generate MODEL "Pada suatu hari".')
    with reporting_silence():
        from .inference import Conversation, Generator, LanguageModel

        loaded = LanguageModel(found, "bf16" if bf16 else "auto")
        loaded.network.eval()  # reads the weights before the prompt is shown
    generator = Generator(loaded, max_tokens, temperature, top_p, seed, _show)
    if chat:
        conversation = Conversation(generator, system)
        for line in _typed_lines() if prompt is None else [prompt]:
            conversation.answer(line)
            say()
    else:
        text = sys.stdin.read().removesuffix("\n") if prompt is None else prompt
        _show(text)
        generator.complete(generator.encode(text))
        say()


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line
