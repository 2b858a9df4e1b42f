"""A process that has imported torch, transformers and DeepSpeed once, and forks a rank on demand.

Those imports take about 10 s, which would otherwise be most of every restart. The server runs no
computation, so it has no threads or device state that a fork could break. On GPUs it imports torch alone,
because the other two may touch CUDA as they load.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

from . import rank

SHARED = "MALLAM_FORK_SERVER"
"""The socket of a server for CPU ranks that is already running, as the drill's is."""

_PR_SET_PDEATHSIG = 1
_FOR_CPU_RANKS = (
    "deepspeed.runtime.zero.stage3",
    "deepspeed.module_inject.auto_ep_presets.registry",
    "transformers.models.mistral.modeling_mistral",
    "transformers.integrations.deepspeed",
    "mallam.pretrain.loop",
    "mallam.pretrain.engine.core",
    "mallam.shards.reader",
)


class ForkServer:
    """Starts the server, which ends when this process does. It can be connected to at once."""

    def __init__(self, gpus: bool, shared: str | None = None) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.address = "" if gpus else shared or os.environ.get(SHARED, "")
        if self.address and Path(self.address).exists():
            return
        # The folder is the user's alone. A socket's path is limited to about 100 bytes.
        short = None if len(tempfile.gettempdir()) < 60 else "/tmp"
        self.address = str(Path(tempfile.mkdtemp(prefix="mallam-", dir=short)) / "fork")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.address)
            listener.listen(128)
            command = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), "gpu" if gpus else "cpu"]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], start_new_session=True
            )

    @property
    def alive(self) -> bool:
        return self._process is None or self._process.poll() is None

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            shutil.rmtree(Path(self.address).parent, ignore_errors=True)


@contextlib.contextmanager
def shared_fork_server() -> Iterator[None]:
    """One server for all the runs that this process, or a child of it, starts on this machine's CPUs."""
    before = os.environ.get(SHARED, "")
    with contextlib.closing(ForkServer(gpus=False)) as server:
        os.environ[SHARED] = server.address
        try:
            yield
        finally:
            os.environ[SHARED] = before


def _warm_up(gpus: bool) -> None:
    # An import that fails here fails again in the rank, which reports it.
    with contextlib.suppress(Exception):
        importlib.import_module("torch")
        if not gpus:
            from ..engine.zero import import_deepspeed

            import_deepspeed("cpu")
            for module in _FOR_CPU_RANKS:
                importlib.import_module(module)
    # Python 3.12 counts the thread of pyarrow's jemalloc, which is made to survive a fork.
    warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
    gc.freeze()


def _serve(listener: socket.socket) -> None:
    """Forks a rank for each client, passes on the client's signals, and reports the rank's exit code."""
    pids: dict[Connection, int] = {}
    owner = sys.stdin.fileno()  # it closes when the process that started the server ends
    while owner not in (ready := wait([listener, owner, *pids], 0.05)):
        for client, pid in list(pids.items()):
            if not _tend(client, pid):
                del pids[client]
                client.close()
        if listener in ready:
            client = Connection(listener.accept()[0].detach())
            with contextlib.suppress(EOFError, OSError):
                pids[client] = _fork_rank(client, [listener, *pids])
    for pid in pids.values():
        os.kill(pid, signal.SIGKILL)
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)


def _tend(client: Connection, pid: int) -> bool:
    """Serves one client, and returns whether its rank still lives. No rank outlives its client."""
    if (ended := os.waitpid(pid, os.WNOHANG))[0]:
        with contextlib.suppress(OSError):
            client.send(os.waitstatus_to_exitcode(ended[1]))
        return False
    try:
        while client.poll():
            os.kill(pid, client.recv())
    except (EOFError, OSError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        return False
    return True


def _fork_rank(client: Connection, others: list[socket.socket | Connection]) -> int:
    request = client.recv_bytes()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the rank can take it as a request
    if (pid := os.fork()) == 0:
        try:
            if sys.platform == "linux":  # a rank must not hold its GPU after the server is killed
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for other in others:
                other.close()
            rank.main(client, request)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return pid


if __name__ == "__main__":
    gc.disable()  # collecting while importing costs a second and frees nothing
    _warm_up(gpus=sys.argv[2] == "gpu")
    gc.enable()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # sent to a whole job, it asks the ranks to save
    _serve(socket.socket(fileno=int(sys.argv[1])))
