import subprocess
import sys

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
