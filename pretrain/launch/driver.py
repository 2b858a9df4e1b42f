"""`mallam train` as the one process that starts the workers and outlives their failures."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from mallam import ray_runtime, runlog
from mallam.config import RunConfig
from mallam.lease import Lease

from ..checkpoints import every_folder, read_lineage
from ..outcomes import HeadLost
from .crew import Crew, LocalCrew, gpus_to_use_here, head_patience_s, most_workers
from .messages import Task
from .overseer import Overseer, overseeing, signals_to
from .seat import cores
from .supervisor import Supervisor
from .terminal import hangups_held_back

_LEAVING_S = 10.0


def train_lease(config: RunConfig) -> Lease:
    """Its attempts lie above every one on record, also in a folder that was copied without its lease."""
    logged = runlog.read_tail(runlog.folder(config.run_dir) / runlog.EVENTS, 1)
    attempts = [*(c.attempt for c in every_folder(config.run_dir)), *(event["attempt"] for event in logged)]
    return Lease(runlog.folder(config.run_dir), after_attempt=max([read_lineage(config.run_dir).attempt, *attempts]))


def drive(task: Task, prepare: Callable[[Lease], None]) -> None:
    config = task.config
    with train_lease(config) as lease, contextlib.ExitStack() as stack:
        overseer = stack.enter_context(overseeing(config, lease))
        prepare(lease)
        if config.train.launcher == "local":
            crew: Crew = stack.enter_context(contextlib.closing(LocalCrew(config.train)))
        else:
            crew = stack.enter_context(_ray_crew(config, overseer))
        Supervisor(task, lease, overseer, crew).run()


@contextlib.contextmanager
def _ray_crew(config: RunConfig, overseer: Overseer) -> Iterator[Crew]:
    address, room = ray_runtime.cluster_address(config.ray.address), {}
    if address is None:
        gpus = gpus_to_use_here(config.train)
        room = {"num_cpus": max(cores(), gpus or most_workers(config.train.workers, gpus=False) or 0)}
    else:  # Ray must outwait us, or it ends the command with the status of giving up
        os.environ[ray_runtime.RECONNECT_VARIABLE] = str(int(head_patience_s(config.train) + _LEAVING_S) + 30)
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")  # failures are told once, in our words
    leaving = threading.Timer(_LEAVING_S, _exit_at_once, [overseer])
    with contextlib.ExitStack() as stack:
        stack.callback(leaving.cancel)
        with hangups_held_back():  # an embedded Ray must live until the save is done
            leaves_ray = stack.enter_context(ray_runtime.connected(address, **room))
        stack.enter_context(signals_to(overseer))  # again: Ray takes SIGTERM for itself
        from .ray_crew import RayCrew

        crew = RayCrew(config)
        stack.callback(crew.close, wait=address is not None, leaves_ray=leaves_ray)
        try:
            yield crew
        except HeadLost:
            leaving.start()
            raise


def _exit_at_once(overseer: Overseer) -> None:
    """Leaving a cluster whose head is gone can block for minutes."""
    overseer.log_exit(HeadLost())
    os._exit(HeadLost.exit_status)
