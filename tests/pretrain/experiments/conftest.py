from tests.pretrain.release.runs import one_thread, run

__all__ = ["one_thread", "run"]
