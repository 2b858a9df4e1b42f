"""Scoring any models on any texts and tasks."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mallam.config import RunConfig
from mallam.config.load import validated
from mallam.config.release import EvalConfig
from mallam.console import say, warn
from mallam.errors import UserError
from mallam.lease import Lease

from ..checkpoints import find_checkpoint, list_checkpoints
from .passages import file_passages, held_out_passages
from .questions import Task
from .results import FOLDER, RESULTS, Results
from .subjects import Subject, checkpoint_subject, model_subject
from .tables import show
from .task_files import read_task, with_distinct_names


def evaluate(
    config: RunConfig | None = None,
    *,
    models: Sequence[str | Path] = (),
    steps: Sequence[int] = (),
    texts: Sequence[str | Path] = (),
    out: str | Path | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Prints and returns the scores of a run's checkpoints and of other `models`, side by side.

    `settings` are keys of the `eval` section, such as `tasks` and `shots`. The scores are also added to
    results.json in `out`, which is by default the run's `eval/`.
    """
    chosen = _settings(config, settings)
    subjects = _subjects(config, models, steps)
    folder = Path(out).expanduser() if out else config and config.run_dir / FOLDER
    with Lease(folder) if folder else nullcontext() as lease:
        return take_scores(subjects, chosen, config, texts, lease).to_json()


def take_scores(
    subjects: Sequence[Subject],
    settings: EvalConfig,
    config: RunConfig | None,
    texts: Sequence[str | Path],
    lease: Lease | None,
) -> Results:
    tasks = with_distinct_names([read_task(path) for path in settings.tasks])
    passages = {"files": file_passages(texts)} if texts else {}
    if texts and not passages["files"]:
        raise UserError(f"There is no text in {', '.join(map(str, texts))}.")
    if not (config or tasks or texts):
        raise UserError("Nothing to score. Give --task FILE, --text FILE or -c run.yaml.")
    if config and (held_out := held_out_passages(config.model_copy(update={"eval": settings}))):
        passages["held-out"] = held_out
    from .examiner import Examiner, Paper  # torch takes seconds to load, so the files are checked first

    seed = config.seed if config else 0
    papers = [Paper.of(task, shots, settings, seed) for task in tasks for shots in _shots(task, settings)]
    examiner, taken = Examiner(settings, seed, config, passages, papers, lease), Results()
    for subject in subjects:
        examiner.examine(subject, taken)
    show(taken)
    if not (passages or papers):
        say("There is no held-out text and no task, so nothing was scored.")
    elif lease:
        say(f"The scores are in {lease.folder / RESULTS}")
    return taken


def _shots(task: Task, settings: EvalConfig) -> list[int]:
    """A very small task is still scored at the numbers of shots that it allows."""
    asked, others = list(dict.fromkeys(settings.shots)), len({question.identity for question in task.questions}) - 1
    possible = [shots for shots in asked if shots <= others]
    if possible and possible != asked:
        warn(f"{task.name} has too few questions for more than {others} shots, so those scores are left out.")
    return possible or asked


def _settings(config: RunConfig | None, changes: dict[str, Any]) -> EvalConfig:
    values = (config.eval if config else EvalConfig()).model_dump()
    prompt = values["prompt"] | changes.get("prompt", {})
    return validated(EvalConfig, values | changes | {"prompt": prompt})


def _subjects(config: RunConfig | None, models: Sequence[str | Path], steps: Sequence[int]) -> list[Subject]:
    others = [model_subject(name, config) for name in models]
    if config is None:
        if steps or not others:
            raise UserError("Name the run file with -c run.yaml, or a model with --model FOLDER or --model owner/name.")
        return others
    if others and not steps and not list_checkpoints(config.run_dir):
        return others
    wanted: list[int | None] = [*steps] or [config.export.step]
    checkpoints = [find_checkpoint(config.run_dir, step) for step in wanted]
    return [*(checkpoint_subject(config, checkpoint) for checkpoint in checkpoints), *others]
