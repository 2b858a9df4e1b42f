"""`mallam k8s`. The hidden commands are the ones that the rendered pods run."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from mallam.console import say, table, warn
from mallam.errors import RunError, UserError
from mallam.options import ConfigOption, SetOption, run_config

app = typer.Typer(add_completion=False, rich_markup_mode=None, no_args_is_help=True)
PodNamespace = Annotated[str, typer.Option(envvar="POD_NAMESPACE")]


@app.command()
def render(
    out: Annotated[Path, typer.Option("--out", "-o", help="The kustomize folder to write.", metavar="DIR")],
    config: Annotated[
        list[Path] | None,
        typer.Option("--config", "-c", help="A run file. Repeat it for runs that share the cluster.", metavar="FILE"),
    ] = None,
    set_: SetOption = None,
) -> None:
    """Write the manifests of a cluster and its runs, for `kubectl apply -k DIR`."""
    from . import manifests

    table(["Here", "In the pods"], manifests.render(config or [], out, set_ or ()).items())
    say(f"\nWrote {out}. Copy any local input to its place on the volume, then: kubectl apply -k {out}")


@app.command()
def doctor(
    config: ConfigOption = None,
    set_: SetOption = None,
    cluster: Annotated[str | None, typer.Option(help="The cluster's k8s.name, in place of a run file.")] = None,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", envvar="POD_NAMESPACE")] = None,
    act: Annotated[bool, typer.Option("--act", help="Carry the plan out, instead of printing it.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep looking, instead of ending.")] = False,
    patience: Annotated[int | None, typer.Option(min=1, help="Overrides k8s.doctor.patience_s.")] = None,
    kubeconfig: Annotated[str | None, typer.Option(help="As for kubectl.", metavar="FILE")] = None,
    context: Annotated[str | None, typer.Option(help="As for kubectl.")] = None,
) -> None:
    """Find nodes whose GPUs have gone: restart the device plugin, else cordon, drain and delete."""
    from mallam.config.k8s import K8sConfig
    from mallam.config.load import validated

    from .api import Api
    from .doctor import Doctor

    k8s = run_config(config, set_).k8s if config else K8sConfig()
    k8s = validated(
        K8sConfig, k8s.model_dump() | {"name": cluster or k8s.name, "namespace": namespace or k8s.namespace}
    )
    patience_s = patience or k8s.doctor.patience_s
    checker = Doctor(Api(k8s.namespace, kubeconfig, context), k8s.name, patience_s, act)
    if watch:
        _repeat(checker.round, checker.pause_s)
    checker.run_until_healthy()


@app.command(hidden=True)
def check_gpus(gpus: int = 1, timeout: float = 20) -> None:
    from .node import gpu_problem

    if problem := gpu_problem(gpus, timeout):
        raise RunError(problem)


@app.command(hidden=True)
def check_node(gpus: int = 0, rdma: bool = False) -> None:
    from . import node

    node.check_node(gpus, rdma)


@app.command("node", hidden=True)
def start_node(port: int = 0, head_port: int = 0, address: str = "", cpus: int = 0, gpus: int = 0) -> None:
    from . import node

    if address:
        node.become_worker(address, port, cpus, gpus)
    node.become_head(head_port, port)


@app.command(hidden=True)
def keeper(
    namespace: PodNamespace,
    cluster: Annotated[str, typer.Option()],
    ranks_per_pod: int = 1,
    max_pods: int | None = None,
    make_token: bool = False,
) -> None:
    from .api import Api
    from .controller import Controller

    _repeat(Controller(Api(namespace), cluster, ranks_per_pod, max_pods, make_token).reconcile, pause_s=2)


@app.command(hidden=True)
def driver(
    namespace: PodNamespace,
    job: Annotated[str, typer.Option(envvar="JOB_NAME")],
    config: Annotated[Path, typer.Option()],
    address: Annotated[str, typer.Option()],
    port: Annotated[int, typer.Option()],
    cpus: int = 1,
    data_pods: int = 0,
    grace: int = 300,
    doctor_wait: int = 0,
) -> None:
    from .api import Api
    from .driver import Driver, JobClient, RunFile, exit_on_sigterm
    from .node import check_volume

    exit_on_sigterm()
    own = JobClient(Api(namespace), job)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            file = RunFile(config, Path(scratch))
            check_volume(file.config.run_dir, file.config.data_dir)
            status = Driver(file, own, address, port, cpus, data_pods, grace, doctor_wait).drive()
        except UserError as error:
            own.event("UserError", str(error), warning=True)
            status = 2
    raise SystemExit(status)


def _repeat(step: Callable[[], object], pause_s: float) -> NoReturn:
    from .api import ApiError
    from .driver import exit_on_sigterm

    exit_on_sigterm()
    while True:
        try:
            step()
        except ApiError as error:
            warn(str(error))
        time.sleep(pause_s)
