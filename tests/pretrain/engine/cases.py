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

_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
BASES = {
    "mistral": {"head_dim": 6, "sliding_window": 7},
    "llama": {
        "tie_word_embeddings": True,
        "mlp_bias": True,
        "rope_parameters": _LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"head_dim": 12, "attention_bias": True},
    "gemma": {"head_dim": 12},
    "gemma3_text": {
        "head_dim": 12,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 20,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 50.0,
    },
}

# Llama is tied. The added rows begin on the first rank and go on to the second, and Qwen3 has spare rows after them.
WARMUPS = {
    "tied": ("llama", 40, {}),
    "untied, muon": ("qwen3", 107, {"optimizer": "muon"}),
    "stage 2, bf16": ("mistral", 40, {"zero_stage": 2, "precision": "bf16"}),
}


def save_base(family, folder, vocab_size=107):
    """A tiny random model in several files. Its norms and biases are random too, so that reading them matters."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 47, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": vocab_size}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **BASES[family]))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="20KB")
    return model
