"""The settings that the probes try, apart so that collecting the tests loads no torch."""

PATHS = {
    "masked attention": {},
    "split attention": {"attention": "split"},
    "window, masked": {"model": {"sliding_window": 5}, "micro_batch": 1},
    "window, split, tied, z-loss": {
        "model": {"sliding_window": 5, "tie_embeddings": True},
        "attention": "split",
        "z_loss": 0.01,
    },
    "checkpointing, overlap": {"activation_checkpointing": True, "overlap_communication": True},
    "offload": {"offload": "all", "optimizer": "muon"},
    "stage 2, offload": {"zero_stage": 2, "offload": "optimizer"},
    "stage 1": {"zero_stage": 1, "optimizer": "muon"},
    "bf16": {"precision": "bf16"},
}

RESUMES = {
    "adamw": {},
    "muon": {"optimizer": "muon", "z_loss": 1e-4},
    "bf16": {"precision": "bf16", "optimizer": "muon"},
    "stage 2": {"zero_stage": 2, "optimizer": "muon"},
}


def hpz(ranks):
    return {"deepspeed": {"zero_optimization": {"zero_hpz_partition_size": ranks}}}


LAYOUTS = {
    "stage 3": {},
    "stage 3, checkpointing, bf16 sums": {
        "model": {"layers": 16},  # the last two or three stay gathered for the backward pass
        "activation_checkpointing": True,
        "reduce_precision": "bf16",
    },
    "hpz": hpz(2),
    "stage 2": {"zero_stage": 2},
    "stage 1": {"zero_stage": 1},
}
