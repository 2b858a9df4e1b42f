"""Ray on Kubernetes: the manifests, the programs that run in the pods, and the node doctor."""

from typing import TYPE_CHECKING

from mallam.lazy import exports

if TYPE_CHECKING:
    from .manifests import render

__all__ = ["render"]
__getattr__ = exports(__name__)
