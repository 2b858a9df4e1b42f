import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from mallam.cuda import count_gpus
from mallam.errors import RunError

_LEAVE = """
import os, pathlib, time
import torch.distributed as dist
from mallam.pretrain.group import HostGroup

def threads():
    return {task.name for task in pathlib.Path("/proc/self/task").iterdir()}

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
before = threads()
group = HostGroup()
its_own = threads() - before
group.gather("last words")
group.close()
deadline = time.monotonic() + 10  # a joined thread stays listed for a moment
while its_own & threads() and time.monotonic() < deadline:
    time.sleep(0.01)
print(len(its_own), len(its_own & threads()))
"""


def test_a_closed_group_keeps_no_thread_to_abort_the_exit():
    started, remaining = map(int, subprocess.check_output([sys.executable, "-c", _LEAVE]).split()[-2:])
    assert started > 0
    assert remaining == 0


def test_each_group_takes_a_part_of_the_store_that_no_earlier_one_has_used():
    import torch.distributed as dist

    from mallam.pretrain.group import fresh_store

    shared = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def join(rank, size):
        return fresh_store(dist.TCPStore("127.0.0.1", shared.port, timeout=timedelta(seconds=30)), rank, size)

    with ThreadPoolExecutor(3) as ranks:
        for size in (2, 2, 3, 2):
            joining = [ranks.submit(join, rank, size) for rank in reversed(range(size))]
            assert [store.result(60).add("addresses", 1) for store in joining] == list(range(1, size + 1))
            dist.PrefixStore(f"mallam/{size}", shared).add("rounds", 1)  # a rank 0 that died while it waited


@pytest.mark.parametrize(("device", "assigned"), [("gpu", ""), ("auto", "0")])
def test_gpus_that_were_asked_for_or_assigned_must_work(monkeypatch, device, assigned):
    import torch

    from mallam.pretrain.group import join_process_group

    def driver_too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", assigned)
    monkeypatch.setattr(torch.cuda, "init", driver_too_old)
    with pytest.raises(RunError, match="driver on your system is too old"):
        join_process_group(device)
    assert not torch.distributed.is_initialized()


def test_gpus_that_nvidia_smi_lists_count_as_found(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA L4'; echo 'GPU 1: NVIDIA L4'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert count_gpus() == 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert count_gpus() == 0
