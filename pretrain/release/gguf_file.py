"""Writes an exported model as GGUF for llama.cpp, with a Modelfile for Ollama."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Stored
from transformers import AutoModelForCausalLM, AutoTokenizer

from mallam.console import Progress
from mallam.errors import RunError, UserError
from mallam.files import atomic_path, read_json

from ..engine.architecture import global_rope
from .gguf_tokenizer import GgufTokenizer
from .inference import quiet_transformers

_ARCHITECTURES = {
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma": gguf.MODEL_ARCH.GEMMA,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
}
_FILE_TYPES = {
    Stored.F16: gguf.LlamaFileType.MOSTLY_F16,
    Stored.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    Stored.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}
_Q8_BLOCK = 32
_GEMMA_GLOBAL_EVERY = 6


def check_architecture(config: dict[str, Any]) -> None:
    """Refuses a model with a setting that the file would not carry."""
    family, rope = config["model_type"], global_rope(config)["rope_type"]
    is_llama, is_gemma3 = _ARCHITECTURES[family] == gguf.MODEL_ARCH.LLAMA, family == "gemma3_text"
    activation = config.get("hidden_activation" if is_gemma3 else "hidden_act")
    usual_activations = ("gelu", "gelu_pytorch_tanh") if family.startswith("gemma") else ("silu",)
    problems = {
        f"its rotary scaling is '{rope}'": rope not in (("default", "linear", "llama3") if is_llama else ("default",)),
        "its activation is unusual": activation not in (None, *usual_activations),
        "its attention has biases": not is_llama and family != "qwen2" and config.get("attention_bias"),
        "its global attention is not on every sixth layer": is_gemma3 and not _has_usual_layers(config),
        "it scales attention unusually": is_gemma3 and config.get("query_pre_attn_scalar", 256) != config["head_dim"],
        "its output layer is not tied": family == "gemma" and not config["tie_word_embeddings"],
    }
    if problem := next((text for text, applies in problems.items() if applies), None):
        raise UserError(f"This model cannot be written as GGUF: {problem}. Export it without --gguf.")


def _has_usual_layers(config: dict[str, Any]) -> bool:
    if not (kinds := config.get("layer_types")):
        return config.get("sliding_window_pattern") in (None, _GEMMA_GLOBAL_EVERY)
    return all((kind == "full_attention") == (n % _GEMMA_GLOBAL_EVERY == 0) for n, kind in enumerate(kinds, 1))


@torch.inference_mode()
def write_gguf(folder: Path, path: Path, name: str, bits: int) -> int:
    """Converts one tensor at a time, and reads the file back before it is kept. Returns its context."""
    quiet_transformers()
    network = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    config, architecture = read_json(folder / "config.json"), _ARCHITECTURES[network.config.model_type]
    wide = Stored.BF16 if network.dtype == torch.bfloat16 else Stored.F16
    chosen = Stored.Q8_0 if bits == 8 else wide

    def stored_as(shape: tuple[int, ...]) -> Stored:
        return Stored.F32 if len(shape) == 1 else wide if shape[-1] % _Q8_BLOCK else chosen

    with atomic_path(path) as temporary, Progress("gguf", network.num_parameters(), "values") as progress:
        writer = gguf.GGUFWriter(temporary, gguf.MODEL_ARCH_NAMES[architecture])
        writer.add_name(name)
        writer.add_file_type(_FILE_TYPES[chosen])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        context = _add_settings(writer, config, read_json(folder / "tokenizer_config.json")["model_max_length"])
        end_ids = read_json(folder / "generation_config.json")["eos_token_id"]
        GgufTokenizer(folder).add_to(writer, config["vocab_size"], end_ids)
        for tensor, values in _tensors(network, architecture):
            kind = stored_as(values.shape)
            size = int(np.prod(gguf.quant_shape_to_byte_shape(values.shape, kind)))
            writer.add_tensor_info(tensor, values.shape, values.dtype, size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, values in _tensors(network, architecture):
            writer.write_tensor_data(gguf.quantize(values, stored_as(values.shape)))
            progress.advance(values.size)
        writer.close()
        for written, (tensor, values) in zip(
            gguf.GGUFReader(temporary).tensors, _tensors(network, architecture), strict=True
        ):
            error = np.abs(gguf.dequantize(written.data, written.tensor_type) - values).max()
            if written.name != tensor or not error <= np.abs(values).max() / 200 + 1e-5:  # 8 bits round by 1/254
                raise RunError(f"The GGUF file failed its check, so it was not kept: {tensor} is not the model's.")
    return context


def _add_settings(writer: gguf.GGUFWriter, config: dict[str, Any], context: int) -> int:
    if config["model_type"] == "gemma3_text":
        writer.add_sliding_window(config["sliding_window"])
        writer.add_rope_freq_base_swa(config["rope_parameters"]["sliding_attention"]["rope_theta"])
    elif config.get("sliding_window") and config.get("use_sliding_window", config["model_type"] == "mistral"):
        context = min(context, config["sliding_window"])  # llama.cpp gives these families no window
    writer.add_context_length(context)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(global_rope(config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    return context


def _tensors(network: Any, architecture: gguf.MODEL_ARCH) -> Iterator[tuple[str, Any]]:
    """Each weight under llama.cpp's name and in its layout, as 32-bit values."""
    config, is_llama = network.config, architecture == gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    if is_llama and config.rope_parameters["rope_type"] != "default":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        yield "rope_freqs.weight", (plain / network.model.rotary_emb.inv_freq).float().numpy()
    for name, parameter in network.named_parameters():
        values = parameter.detach().float()
        if is_llama and re.search(r"\.[qk]_proj\.", name):  # it rotates neighbouring values, not halves of a head
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if config.model_type.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        yield str(names.get_name(name, try_suffixes=(".weight", ".bias"))), values.numpy()


def modelfile(folder: Path, gguf_name: str, context: int, tuned: bool) -> str:
    """Ollama's recipe for the model. A base model is given the prompt as it is."""
    template = _ollama_template(AutoTokenizer.from_pretrained(folder)) if tuned else "{{ .Prompt }}"
    return f'FROM ./{gguf_name}\nPARAMETER num_ctx {context}\nTEMPLATE """{template}"""\n'


def _ollama_template(tokenizer: Any) -> str:
    """The chat template in Go's syntax, from what it writes around the turns of a sample chat."""
    from jinja2 import TemplateError

    mark = "\U0010ffff"

    def around(*roles: str) -> list[str]:
        turns = [{"role": role, "content": mark} for role in roles]
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        return list(text.removeprefix(tokenizer.bos_token or "" if tokenizer("")["input_ids"] else "").split(mark))

    opening, _, after_answer, after_prompt = around("user", "assistant", "user")
    try:
        with_system = "{{ .System }}".join(around("system", "user")[:-1])
    except TemplateError:  # it takes no system message
        with_system = opening
    return (
        f"{{{{ if .System }}}}{with_system}{{{{ else }}}}{opening}{{{{ end }}}}{{{{ range .Messages }}}}"
        f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{after_prompt}'
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{after_answer}{{{{ end }}}}{{{{ end }}}}'
    )
