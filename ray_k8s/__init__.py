"""Ray on Kubernetes: the manifests, the programs that run in the pods, and the node doctor."""

from mallam.lazy import exports

__all__ = ["render"]
__getattr__ = exports(__name__, {"render": ".manifests"})
