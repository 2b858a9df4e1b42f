import pytest

from mallam.cuda import probe_cuda, require_cuda
from mallam.errors import UserError


def test_a_driver_that_is_too_old_is_reported_in_cudas_own_words(monkeypatch):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old\n(found version 12020).")

    monkeypatch.setattr("torch.cuda.init", fail)
    with pytest.raises(UserError, match=r"too old \(found version 12020\)\. Install a torch build"):
        require_cuda()


def test_the_probe_in_a_child_gives_the_same_error_and_survives_a_hang(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError, match=r"^torch .* cannot use a GPU: .*CUDA"):
        probe_cuda()
    with pytest.raises(UserError, match=r"no answer in 0\.01 s"):
        probe_cuda(0.01)
