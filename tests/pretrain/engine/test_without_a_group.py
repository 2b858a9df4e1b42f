from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from mallam.errors import RunError, UserError
from mallam.pretrain.engine import core
from mallam.pretrain.engine.model import build_network


@pytest.mark.parametrize(("updates", "kind"), [(0, UserError), (1, RunError)])
def test_running_out_of_memory_is_final_only_before_the_first_update(monkeypatch, updates, kind):
    monkeypatch.setattr(core, "memory_advice", lambda *_: "Lower it.")
    engine = SimpleNamespace(_updates=updates, _record=None, _job=None, _tuning=None)
    with pytest.raises(kind, match="Lower it"), core.Engine._explaining_memory(engine):
        raise torch.OutOfMemoryError


def test_the_rotary_frequencies_lie_on_the_device_in_full_precision():
    shape = {"model_type": "mistral", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    tuning = SimpleNamespace(
        precision="bf16", zero_stage=0, attention="sdpa", loss_chunk=8, compile=False, activation_checkpointing=False
    )
    frequencies = build_network(shape, tuning, 0.0, torch.device("meta"), nullcontext()).model.rotary_emb.inv_freq
    assert (frequencies.device.type, frequencies.dtype) == ("meta", torch.float32)
