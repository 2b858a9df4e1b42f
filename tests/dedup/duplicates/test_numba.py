"""numba's private switches only save time, so a version without them must work."""

import runpy
import sys
import types

import pytest

from mallam import kernels


@pytest.mark.parametrize("module", [None, types.SimpleNamespace(CPUTargetOptions=object)], ids=["moved", "dropped"])
def test_an_option_that_numba_lacks_is_not_passed(monkeypatch, module):
    monkeypatch.setitem(sys.modules, "numba.core.cpu", module)
    assert runpy.run_path(kernels.__file__)["UNCOUNTED"] == {}
