"""A run file as the cluster sees it: the user's own keys, with every path on the volume and no secret."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from mallam.config import RunConfig
from mallam.errors import UserError
from mallam.files import digest_of

from . import pods
from .names import Object
from .syntax import to_yaml

# kubectl keeps a copy of each object in an annotation, and annotations may hold 256 KiB.
_MOST_CONFIG_BYTES = 200_000
_FUNCTION_IN_FILE = re.compile(r"(/.+\.py):(\w+)")
_SECRET_NAME = re.compile(r"(^|[_-])(token|secret|password|passwd|(api|access)[_-]?key|authorization|cookie)$", re.I)
_SECRET_TEXT = re.compile(
    r"://[^/\s:@]*:[^/\s@]+@"  # a password in a URL
    r"|[?&](api_?key|access_token|token|sig|x-amz-signature)=[^&\s{$]{8}"
    r"|\bhf_[A-Za-z0-9]{30}",
    re.I,
)


@dataclass(frozen=True)
class Run:
    name: str
    """A valid object name that stays the same for as long as the run's folder does."""
    values: Object
    ranks: tuple[int, int]
    """The fewest that it trains with, and the most that it asks the cluster for."""
    wait_s: float
    """How long it waits for the fewest."""
    paths: dict[Path, str]
    """Where each path of the run file lies in the pods."""

    @property
    def text(self) -> str:
        return to_yaml([self.values])


def portable(config: RunConfig, written: Object, file: Path) -> Run:
    """`written` is what the user wrote, before defaults, recipes and guesses were added."""
    _check_fits(config, file)
    paths: dict[Path, str] = {}
    container = pods.driver_pod(config.k8s, "")["spec"]["containers"][0]
    own = [m["mountPath"] for m in container["volumeMounts"] if m["name"] not in pods.SCRATCH_VOLUMES]

    def move(path: Path) -> str:
        return paths.setdefault(path, on_volume(path, file.resolve().parent, config.k8s.storage.mount, own))

    values = _with_implied(_plain(_users_own(config, written), move), config)
    fewest = config.train.workers.min
    ranks = fewest, values["train"].get("workers", {}).get("max") or fewest
    name = _name(values["run_dir"], config.k8s.storage.claim)
    run = Run(name, values, ranks, 60 * config.train.recovery.wait_minutes, paths)
    if len(run.text.encode()) > _MOST_CONFIG_BYTES:
        raise UserError(f"{file} is too large for a ConfigMap (200 kB). Move its long lists into files.")
    return run


def _users_own(config: RunConfig, written: Object) -> Object:
    values = config.model_dump(exclude_unset=True, by_alias=True, exclude={"k8s", "ray"}, warnings=False)
    return dict(_only(values, {key: value for key, value in written.items() if key in values}))


def _only(value: Any, written: Any) -> Any:
    if not (isinstance(value, dict) and isinstance(written, dict) and written.keys() <= value.keys()):
        return value
    return {key: _only(item, written[key]) for key, item in value.items() if key in written}


def on_volume(path: Path, folder: Path, mount: str, mounted: Sequence[str]) -> str:
    """The volume stands for the parent of the run file's folder. A path that a pod mounts is left alone."""
    if any(path.is_relative_to(place) for place in mounted):
        return path.as_posix()
    root = folder.parent if path.is_relative_to(folder.parent) else path.anchor
    return str(PurePosixPath(mount, path.relative_to(root)))


def _with_implied(values: Object, config: RunConfig) -> Object:
    """Adds what follows from the cluster's shape, which the driver could not know."""
    k8s, workers = config.k8s, config.train.workers
    train = values.get("train", {}) | {"device": "gpu" if k8s.workers.gpus else "cpu"}
    if workers.max is None and k8s.workers.max_pods:
        train["workers"] = {"min": workers.min, "max": k8s.workers.max_pods * (k8s.workers.gpus or 1)}
    executor = {"executor": {"kind": "ray"} | values.get("executor", {})} if k8s.data_workers.pods else {}
    return values | executor | {"train": train}


def _check_fits(config: RunConfig, file: Path) -> None:
    workers, train = config.k8s.workers, config.train
    if train.launcher != "ray":
        raise UserError(f"{file}: train.launcher is '{train.launcher}', but pods train on Ray. Remove it.")
    if train.device == "gpu" and not workers.gpus:
        raise UserError(f"{file}: train.device is 'gpu', but k8s.workers.gpus is 0. Change one of them.")
    if train.device == "cpu" and workers.gpus:
        raise UserError(f"{file}: train.device is 'cpu', so GPUs would stand idle. Set k8s.workers.gpus to 0.")
    if train.shard_cache is None and train.shard_cache_limit > workers.disk:
        raise UserError(
            f"{file}: train.shard_cache_limit is more than k8s.workers.disk, so a full cache would get the workers "
            "evicted. Lower the one or raise the other."
        )
    if workers.max_pods and (room := workers.max_pods * (workers.gpus or 1)) < train.workers.min:
        raise UserError(
            f"{file}: train.workers needs {train.workers.min}, but k8s.workers.max_pods has room for {room}. "
            "Raise the one or lower the other."
        )


def _plain(value: Any, move: Callable[[Path], str]) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item, move) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, move) for item in value]
    if isinstance(value, Path):
        return move(value)
    if isinstance(value, str) and (function := _FUNCTION_IN_FILE.fullmatch(value)):
        return f"{move(Path(function[1]))}:{function[2]}"
    return value


def _name(run_dir: str, claim: str) -> str:
    latin = unicodedata.normalize("NFKD", PurePosixPath(run_dir).name).encode("ascii", "ignore").decode()
    slug = re.sub(r"[^a-z0-9]+", "-", latin.lower())[:32].strip("-")
    slug = slug if slug[:1].isalpha() else f"run-{slug}".rstrip("-")
    return f"{slug}-{digest_of([claim, run_dir])[:6]}"


def secret_in_settings(value: Any, place: str = "") -> str | None:
    """The dotted key of the first setting that seems to hold a secret. Rendered files get shared."""
    return next(_suspects(value, place), None)


def _suspects(value: Any, place: str) -> Iterator[str]:
    if isinstance(value, str) and _SECRET_TEXT.search(value):
        yield place
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _suspects(item, f"{place}.{index}")
    elif isinstance(value, dict):
        # An entry of a container's `env`, in a patch.
        if value.get("value") and _is_secret_name(str(value.get("name"))):
            yield f"{place} ({value['name']})"
        for key, item in value.items():
            if place.endswith((".env", ".headers")) and _is_secret_name(str(key)):
                yield f"{place}.{key}"
            yield from _suspects(item, f"{place}.{key}".lstrip("."))


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) or name.endswith("WEBHOOK_URL")
