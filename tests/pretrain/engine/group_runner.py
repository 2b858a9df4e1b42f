"""Runs every function of a module on each rank of one process group, since starting a rank takes seconds.

python -m tests.pretrain.engine.group_runner MODULE FOLDER RANKS
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[3]


class Findings:
    """What each probe returned, by rank. Asking for one that failed shows its traceback."""

    def __init__(self, folder, ranks):
        self._by_rank = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(ranks)]

    def ranks(self, probe):
        for found in self._by_rank:
            assert probe in found, found.get("failure")
        return [found[probe] for found in self._by_rank]

    def __getitem__(self, probe):
        return self.ranks(probe)[0]


def run_probes(module, ranks, folder):
    folder.mkdir(exist_ok=True)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", __name__, module, str(folder), str(ranks)]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as parent:
        try:
            assert parent.wait(timeout=580) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    return Findings(folder, ranks)


def _fork_ranks(module, folder, ranks):
    """The imports take longer than most probes, so they are made once."""
    from mallam.pretrain.engine.zero import import_deepspeed

    import_deepspeed("cpu")
    for name in ("deepspeed.runtime.zero.stage3", "transformers.models.mistral.modeling_mistral", module):
        importlib.import_module(name)
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=_serve, args=(module, folder, rank, ranks)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return any(process.exitcode for process in processes)


def _serve(module, folder, rank, ranks):
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    found = {}
    try:
        for name, probe in vars(importlib.import_module(module)).items():
            if name.startswith("probe_"):
                found[name.removeprefix("probe_")] = probe(folder)
        dist.barrier()
    except Exception:
        found["failure"] = traceback.format_exc()
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(found))
    os._exit(0)  # after a failure the other ranks are in a collective, and only this frees them


if __name__ == "__main__":
    sys.exit(_fork_ranks(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])))
