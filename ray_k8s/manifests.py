"""Renders run files as a kustomize folder."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from mallam import pipeline
from mallam.config import RunConfig, load_config
from mallam.config.k8s import K8sConfig
from mallam.config.load import user_values
from mallam.console import human_bytes
from mallam.errors import UserError
from mallam.files import write_text

from . import access, objects, pods
from .names import Object
from .run_files import Run, portable, secret_in_settings
from .syntax import to_yaml

_MARK = "# Written by `mallam k8s render`, which overwrites this file.\n"
_USAGE = (
    "# Start: kubectl apply -k FOLDER\n"
    "# End:   ray_k8s/undeploy.sh FOLDER    (lets the runs save, and spares the volume)\n"
)


def render(
    run_files: str | Path | Sequence[str | Path], out: str | Path, overrides: Iterable[str] = ()
) -> dict[Path, str]:
    """Writes the manifests of one cluster and its runs. Returns where each local path lies in the pods."""
    files = [Path(file).expanduser() for file in ([run_files] if isinstance(run_files, str | Path) else run_files)]
    settings = list(overrides)
    configs = [load_config(file, settings) for file in files]
    runs = [portable(config, user_values(file, settings), file) for config, file in zip(configs, files, strict=True)]
    _check(files, configs, runs)
    _check_volume_size(configs)
    _write(Path(out), _texts(manifests(configs[0].k8s, runs)))
    return {local: there for run in runs for local, there in run.paths.items()}


def manifests(k8s: K8sConfig, runs: Sequence[Run]) -> dict[str, list[Object]]:
    """The objects of each file. The names sort in the order in which they are applied."""
    files = {"1-storage.yaml": objects.storage(k8s), "2-access.yaml": [access.network_policy(k8s)]}
    if not k8s.kuberay:
        files["2-access.yaml"] += [*access.keeper_rights(k8s), *access.driver_rights(k8s)]
        files["3-ray.yaml"] = objects.ray_cluster(k8s)
    if k8s.doctor.enabled and k8s.workers.gpus:
        files["4-doctor.yaml"] = [*access.doctor_rights(k8s), objects.doctor(k8s)]
    for run in runs:
        job = objects.ray_job(k8s, run) if k8s.kuberay else objects.job(k8s, run)
        files[f"5-run-{run.name}.yaml"] = [objects.config_map(k8s, run), job]
    return files


def _check(files: Sequence[Path], configs: Sequence[RunConfig], runs: Sequence[Run]) -> None:
    if not files:
        raise UserError("Name the run file with -c run.yaml. Repeat -c for runs that share the cluster.")
    seen: dict[str, Path] = {}
    for file, config, run in zip(files, configs, runs, strict=True):
        if key := secret_in_settings(run.values | {"k8s": config.k8s.model_dump(exclude_unset=True)}):
            raise UserError(
                f"{file}: {key} seems to hold a secret, which would be written into the manifests. "
                f"Put it in the Secret '{pods.OPTIONAL_SECRET}', whose keys become environment variables."
            )
        if key := _first_difference(configs[0].k8s, config.k8s):
            raise UserError(f"{file} and {files[0]} differ in k8s.{key}. Runs on one cluster must agree on it.")
        if run.name in seen:
            raise UserError(f"{file} and {seen[run.name]} have the same run_dir on the volume. Give each its own.")
        seen[run.name] = file


def _check_volume_size(configs: Sequence[RunConfig]) -> None:
    """A claim cannot shrink, so its size is a setting and is only checked against the plan."""
    storage = configs[0].k8s.storage
    if not storage.create:
        return
    folders: dict[Path, int] = {}
    for config in configs:
        with contextlib.suppress(UserError):  # what the plan needs may be on the volume only
            folders |= pipeline.load("pretrain").disk_needed(config)
    if (needed := sum(folders.values())) > storage.size:
        raise UserError(
            f"`mallam plan` counts {human_bytes(needed)} of disk, and k8s.storage.size is {human_bytes(storage.size)}. "
            f"Set it to {math.ceil(1.25 * needed / 2**30)}GiB or more, or keep fewer checkpoints."
        )


def _first_difference(one: K8sConfig, other: K8sConfig) -> str | None:
    return next((key for key in K8sConfig.model_fields if getattr(one, key) != getattr(other, key)), None)


def _texts(files: dict[str, list[Object]]) -> dict[str, str]:
    index = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": list(files)}
    texts = {name: _MARK + to_yaml(found) for name, found in files.items()}
    return texts | {"kustomization.yaml": _MARK + _USAGE + to_yaml([index])}


def _write(folder: Path, texts: dict[str, str]) -> None:
    ours = {path.name for path in folder.glob("*.yaml") if path.read_bytes().startswith(_MARK.encode())}
    for name in texts:
        if (folder / name).exists() and name not in ours:
            raise UserError(f"{folder / name} was not written by render. Move it, or choose another --out.")
    for name, text in texts.items():
        write_text(folder / name, text)
    for name in ours - texts.keys():
        (folder / name).unlink()
