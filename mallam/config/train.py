"""The sections of training: `model`, `train`, `wandb`, `checkpoint` and `plan`."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ..errors import nearest_hint
from .base import ConfigPath, Count, Section, Size, resolve_path

SIZE_KEYS = ("hidden_size", "intermediate_size", "layers", "heads", "kv_heads")
PRESETS = {
    name: dict(zip(SIZE_KEYS, sizes, strict=True))
    for name, sizes in {
        "tiny": (64, 192, 2, 2, 2),
        "small": (192, 512, 4, 3, 3),
        "mallam-125m": (768, 2048, 12, 12, 4),
        "mallam-350m": (1024, 2816, 24, 16, 8),
        "mallam-1.1b": (2048, 5632, 22, 32, 8),
        "mallam-3b": (3200, 8640, 26, 32, 8),
        "mallam-5b": (4096, 8640, 32, 32, 8),
    }.items()
}


class ModelConfig(Section):
    """The model to train. `model: NAME` is short for `model: {preset: NAME}`."""

    preset: str | None = None
    """A named shape that the keys below may change: tiny, small (used when no width is given), mallam-125m,
    mallam-350m, mallam-1.1b, mallam-3b or mallam-5b."""
    hidden_size: PositiveInt | None = None
    """The width of the model."""
    intermediate_size: PositiveInt | None = None
    """The width of the feed-forward layers; without a preset, about 8/3 of `hidden_size`."""
    layers: PositiveInt | None = None
    """The number of decoder blocks; without a preset, 4."""
    heads: PositiveInt | None = None
    """The number of attention heads; without a preset, one for each 64 of `hidden_size`."""
    kv_heads: PositiveInt | None = None
    """The number of key and value heads, a divisor of `heads`; without a preset, equal to it."""
    tie_embeddings: bool = False
    """Whether the output layer shares the embedding's weights."""
    rope_theta: PositiveFloat = 10_000.0
    """The base of the rotary position encoding."""
    norm_eps: PositiveFloat = 1e-5
    """The epsilon of RMSNorm."""
    init_std: PositiveFloat = 0.02
    """The standard deviation of the initial weights."""
    sliding_window: int | None = Field(default=None, ge=2)
    """How many tokens back attention reaches; by default `pack.context`."""
    max_positions: PositiveInt = 32_768
    """The longest text that the exported model declares it accepts."""
    init_from: ConfigPath | None = None
    """A Mistral, Llama, Qwen2, Qwen3, Gemma or Gemma 3 text model to continue, as a folder or hf://owner/name; its
    config.json decides the keys above, though `sliding_window` may replace a Mistral's or a Llama's window."""

    @model_validator(mode="before")
    @classmethod
    def _name_is_a_preset(cls, value: Any) -> Any:
        return {"preset": value} if isinstance(value, str) else value

    @field_validator("preset")
    @classmethod
    def _preset_exists(cls, name: str | None) -> str | None:
        if name is not None and name not in PRESETS:
            raise ValueError(f"there is no model preset '{name}'. {nearest_hint(name, PRESETS)}")
        return name

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.init_from is not None:
            return self
        sizes = self.sizes()
        hidden, heads, kv_heads = sizes["hidden_size"], sizes["heads"], sizes["kv_heads"]
        if hidden % (2 * heads):
            raise ValueError(f"hidden_size ({hidden}) must be a multiple of twice the heads ({heads})")
        if heads % kv_heads:
            raise ValueError(f"heads ({heads}) must be a multiple of kv_heads ({kv_heads})")
        return self

    def stated_sizes(self) -> dict[str, int]:
        """The sizes that the user asked for, by preset or by key."""
        given = {key: value for key in SIZE_KEYS if (value := getattr(self, key)) is not None}
        return PRESETS.get(self.preset or "", {}) | given

    def sizes(self) -> dict[str, int]:
        """All five sizes of a new model."""
        stated = self.stated_sizes()
        if "hidden_size" not in stated:
            small = PRESETS["small"]
            return small | {"kv_heads": stated.get("heads", small["heads"])} | stated
        hidden = stated["hidden_size"]
        heads = stated.get("heads", max(1, hidden // 64))
        usual = {"intermediate_size": -(-hidden // 24) * 64, "layers": 4, "heads": heads, "kv_heads": heads}
        return usual | stated


def _resolve_location(value: Any) -> Any:
    return str(value).rstrip("/") if "://" in str(value) else resolve_path(value)


Location = Annotated[Path | str, BeforeValidator(_resolve_location)]
"""A folder, or a URL such as s3://bucket/shards."""


class MixPhase(Section):
    """The sources' proportions from one step on. With neither `weights` nor `epochs`, each counts by its size."""

    from_step: PositiveInt = 1
    """The first step that draws from this mix."""
    weights: dict[str, NonNegativeFloat] | None = None
    """Each source's share of the samples. A source that is not named is left out."""
    epochs: dict[str, NonNegativeFloat] | None = None
    """How often each source is read in one pass over the mix. A source that is not named is read once."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.weights is not None and self.epochs is not None:
            raise ValueError("give weights or epochs, not both")
        if self.weights is not None and not any(self.weights.values()):
            raise ValueError("give at least one source a weight above 0")
        return self


class MixConfig(Section):
    """The data that training reads."""

    mix: list[MixPhase] = Field(default_factory=list)
    """A mix, or a list of them by step. `{news: 3, code: 1}` is short for `{weights: {news: 3, code: 1}}`."""
    shards: Location | None = None
    """MDS to train on instead of `data_dir/shards`: a folder, or an s3://, gs://, azure:// or hf:// URL."""
    shuffle_window: PositiveInt | None = None
    """Shuffles this many shards of a source at a time, to suit a cache; by default the whole source."""
    shard_cache: ConfigPath | None = None
    """Where each host keeps downloaded and decompressed shards; by default `~/.cache/mallam/shards`."""
    shard_cache_limit: Size = Field(default=50 * 10**9, gt=0)
    """The most that the cache holds."""

    @field_validator("mix", mode="before")
    @classmethod
    def _from_one_mix(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return [] if value is None else value
        bare_weights = "from_step" not in value and not any(isinstance(v, dict) for v in value.values())
        return [{"weights": value} if value and bare_weights else value]

    @field_validator("mix")
    @classmethod
    def _in_order(cls, phases: list[MixPhase]) -> list[MixPhase]:
        if any(first.from_step >= second.from_step for first, second in pairwise(phases)):
            raise ValueError("each mix needs a later from_step than the one before it")
        return phases


Auto = Literal["auto"]
Decay = Annotated[float, Field(ge=0, lt=1)]


class RecipeConfig(Section):
    """The recipe, the speed settings and the cost cap of training."""

    optimizer: Literal["auto", "adamw", "muon"] = "auto"
    """The optimizer; auto is Muon for a new model under a billion parameters and AdamW otherwise."""
    lr: PositiveFloat | Auto = "auto"
    """The peak learning rate; auto follows the model's width and the optimizer."""
    embedding_lr_ratio: PositiveFloat | Auto = "auto"
    """The input embedding's rate over `lr`; auto is 4 for a new, untied model under Muon, and otherwise 1."""
    schedule: Literal["auto", "wsd", "cosine", "warmup_decay"] = "auto"
    """The rate over time: warm-up, stable, decay (which auto picks), cosine, or DeepSpeed's WarmupDecayLR."""
    warmup_steps: NonNegativeInt | Auto = "auto"
    """Steps over which the rate rises; auto is 10 to 2,000 by the model's size, whatever the run's length."""
    embedding_warmup_steps: NonNegativeInt = 0
    """The first steps, in which only the embeddings of tokens added to a base are trained, at ten times the rate."""
    decay_steps: NonNegativeInt | Auto = "auto"
    """For wsd, the last steps, over which the rate falls in a line; auto is 40% of the run."""
    final_lr_ratio: float = Field(default=0.0, ge=0, le=1)
    """For wsd and cosine, the share of the peak rate at which the decay ends."""
    weight_decay: NonNegativeFloat | Auto = "auto"
    """Decoupled weight decay, on all weights but the norms; auto is 0.1, and for a new model rises as text repeats."""
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    """AdamW's two decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    muon_momentum: Decay = 0.95
    """Muon's Nesterov momentum."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm that reaches the optimizer; 0 turns clipping off."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the squared log-normaliser of the logits in the objective; 1e-4 is usual when it is on."""

    micro_batch: PositiveInt | Auto = "auto"
    """Sequences in one pass on one worker; auto estimates what fits, tries it, and records it for resumes."""
    precision: Literal["auto", "fastest", "bf16", "fp32"] = "auto"
    """The type of the passes; auto is bf16 on GPUs that have it and else fp32, and fastest also takes bf16 on
    CPUs that have it."""
    reduce_precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The type in which bf16 gradients are summed across workers; auto is fp32, and bf16 sends half the bytes."""
    attention: Literal["auto", "flash", "split", "sdpa"] = "auto"
    """How documents are kept apart: variable-length flash attention, a call a document, or one masked call."""
    loss_chunk: PositiveInt | Auto = "auto"
    """How many tokens' logits exist at one time."""
    compile: bool | Auto = "auto"
    """Whether each decoder block goes through torch.compile; auto does so with flash attention."""
    fused_optimizer: bool = True
    """Whether AdamW updates in one fused kernel."""
    overlap_communication: bool | Auto = "auto"
    """Whether gradients are reduced while the backward pass goes on; auto does so on GPUs."""
    activation_checkpointing: bool | Auto = "auto"
    """Whether blocks are computed twice to save memory; auto does so only if one sequence does not fit."""
    offload: Literal["auto", "none", "optimizer", "all"] = "auto"
    """What is kept in host memory (all adds the parameters); auto moves only what the GPU cannot hold."""
    zero_stage: int = Field(default=3, ge=1, le=3)
    """The ZeRO stage: 1 divides the optimizer's state among workers, 2 also gradients, 3 also parameters."""
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    """Raw DeepSpeed keys, merged over those that mallam sets."""

    price_per_gpu_hour: NonNegativeFloat | None = None
    """What one worker costs for an hour, in any currency."""
    max_hours: PositiveFloat | None = None
    """End within this many hours, counted across restarts. The rate decays in time."""
    max_cost: PositiveFloat | None = None
    """End before the run has cost more than this, idle GPUs included. The rate decays in time."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.max_cost is not None and not self.price_per_gpu_hour:
            raise ValueError("max_cost needs a price: set train.price_per_gpu_hour")
        if self.offload == "all" and self.zero_stage != 3:
            raise ValueError("offload: all needs zero_stage: 3; use offload: optimizer with other stages")
        _refuse_managed_keys(self.deepspeed)
        return self


# Set behind mallam's back, these would silently change the recipe or break the checkpoints.
_MANAGED_KEYS = {
    "optimizer": "optimizer",
    "scheduler": "schedule",
    "gradient_clipping": "clip",
    "fp16": "precision",
    "bf16": "precision",
    "train_batch_size": "global_batch",
    "train_micro_batch_size_per_gpu": "micro_batch",
    "gradient_accumulation_steps": "micro_batch",
    "managed_gradient_accumulation": "micro_batch",
    "zero_optimization.stage": "zero_stage",
    "zero_optimization.offload_optimizer.device": "offload",
    "zero_optimization.offload_param.device": "offload",
}


def _refuse_managed_keys(raw: dict[str, Any], prefix: str = "") -> None:
    for key, value in raw.items():
        path = f"{prefix}{key}"
        if path in _MANAGED_KEYS:
            raise ValueError(f"deepspeed.{path} cannot be set directly: use train.{_MANAGED_KEYS[path]}")
        if isinstance(value, dict):
            _refuse_managed_keys(value, f"{path}.")


class Workers(Section):
    """How many workers train, one a GPU. `8` is exactly eight; `[8, 40]` or `8-40` is a range."""

    min: PositiveInt = 1
    """With fewer than this, training waits."""
    max: PositiveInt | None = None
    """By default every GPU; on CPUs two, or `min` if that is more."""

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, value: Any) -> Any:
        if isinstance(value, str) and (match := re.fullmatch(r"(\d+)(?:\s*(?:-|:|\.\.)\s*(\d+))?", value)):
            value = [match[1], match[2] or match[1]]
        if isinstance(value, int) and not isinstance(value, bool):
            value = [value, value]
        if isinstance(value, list | tuple) and len(value) == 2:
            return {"min": value[0], "max": value[1]}
        if value is None or value == "auto":
            return {}
        if not isinstance(value, dict | cls):
            raise ValueError("write a number of workers such as 8, or a range such as [8, 40]")
        return value

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.max is not None and self.max < self.min:
            raise ValueError(f"the least number of workers, {self.min}, is above the greatest, {self.max}")
        return self


class SpikeConfig(Section):
    """The spike guard. A non-finite update is never applied, whatever is set here."""

    enabled: bool = True
    """Whether a sustained spike in loss or gradient norm sends training back to an earlier checkpoint."""
    patience: PositiveInt = 5
    """How many suspect steps in a row make a spike."""
    sigmas: PositiveFloat = 4.0
    """A suspect value lies this many standard deviations of the step-to-step noise above its recent level."""
    min_loss_rise: PositiveFloat = 0.3
    """A suspect loss also lies at least this far above its recent level."""
    grad_norm_ratio: float = Field(default=8.0, gt=1)
    """A suspect gradient norm is also at least this many times its recent level."""
    lr_factor: float = Field(default=0.5, gt=0, le=1)
    """After a rollback the learning rate is multiplied by this."""
    low_steps: NonNegativeInt = 100
    """For how many steps past the spike the rate stays low."""
    ramp_steps: NonNegativeInt = 100
    """Over how many steps it then returns to its schedule."""
    defer_steps: NonNegativeInt = 0
    """Train the suspect batches this many steps later; 0 keeps the order. None is ever dropped."""
    max_rollbacks: NonNegativeInt = 8
    """A spike after this many automatic rollbacks stops the run."""


class RecoveryConfig(Section):
    """Deadlines and retries."""

    stall_seconds: PositiveFloat = 180
    """A group is restarted when a rank is silent, or a step takes, this long (or ten times recent steps)."""
    slow_seconds: PositiveFloat = 1800
    """The same deadline while starting, compiling, loading, saving or evaluating."""
    node_seconds: PositiveFloat = 10
    """A Ray node that does not answer for this long is left out of the next group."""
    wait_minutes: PositiveFloat = 60
    """How long to wait for `train.workers.min` workers before giving up."""
    grow_seconds: PositiveFloat = 60
    """How long more workers must have been free before the group saves and takes them in."""
    max_crashes: PositiveInt = 3
    """The same crash this many times with no progress stops the run. Evictions never count."""


class TrainConfig(RecipeConfig, MixConfig):
    """Training."""

    steps: PositiveInt = 1000
    """The step at which training ends."""
    global_batch: PositiveInt = 32
    """Sequences a step, whatever the number of workers."""
    workers: Workers = Field(default_factory=Workers)
    launcher: Literal["ray", "local"] = "ray"
    """Ray actors, or plain processes on this machine. Under torchrun or srun, they are the launcher."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """`auto` takes GPUs if the first workers have some. `gpu` waits for them."""
    heldout_every: NonNegativeInt | None = None
    """Steps between measurements of held-out loss; by default a tenth of `steps`, with a few earlier ones if the text
    is read many times; 0 for never."""
    heldout_samples: PositiveInt | None = None
    """Sequences of each source in that measurement; by default the sources share `global_batch`, or 64 if more."""
    tasks_every: PositiveInt | None = None
    """Steps between scores on `eval.tasks` during training; by default there are none."""
    spikes: SpikeConfig = Field(default_factory=SpikeConfig)
    recovery: RecoveryConfig = Field(default_factory=RecoveryConfig)
    webhook_env: str = "MALLAM_WEBHOOK_URL"
    """The environment variable that holds a URL to tell of stops, stalls and rollbacks, if it is set."""


class WandbConfig(Section):
    """The mirror of the metrics in wandb. The key comes from WANDB_API_KEY."""

    mode: Literal["offline", "online", "disabled"] = "offline"
    """`offline` writes under `train/wandb/` and contacts nobody."""
    project: str = "mallam"
    """The wandb project."""
    entity: str | None = None
    """The wandb team; by default your own."""
    name: str | None = None
    """The run's name there; by default that of `run_dir`."""


class CheckpointConfig(Section):
    """When to save, and what to keep. The last step is always saved."""

    every_steps: PositiveInt = 100
    """Save at every multiple of this step. The spike guard goes back only to these."""
    every_minutes: PositiveFloat | None = 10
    """Also save when this long has passed without a save."""
    keep_last: PositiveInt = 3
    """How many of the newest checkpoints to keep. The spike guard's way back is kept besides."""
    keep_every: PositiveInt | None = None
    """Save every multiple of this step, and keep it for good."""
    keep_best: bool = True
    """Keep the checkpoint with the lowest held-out loss, which becomes the model if the last one is clearly worse."""
    patience_seconds: NonNegativeFloat = 60
    """How long to retry a read error, or a file that a shared volume does not show yet."""


class PlanConfig(Section):
    """Assumptions of `mallam plan`. Training ignores them."""

    tokens: dict[str, Annotated[Count, Field(gt=0)]] = Field(default_factory=dict)
    """The tokens expected from each source, such as 31.7B, used until its shards exist."""
    gpu: str = "a100-80gb"
    """The GPU to plan for, such as a100-80gb, h100 or l4."""
    mfu: float = Field(default=0.4, gt=0, le=1)
    """The share of the GPU's peak that a step reaches; `make gpu-check` measures it."""
    link_gbps: PositiveFloat = 25.0
    """Gigabits a second from a node to the others, over all its adapters; `mallam drill --preflight` measures it."""
    gpus_per_node: PositiveInt | None = None
    """The GPUs that share that link; by default `k8s.workers.gpus`."""
    evictions_per_day: NonNegativeFloat = 2.0
    """How often the run is expected to lose any of its nodes."""
    restart_minutes: NonNegativeFloat = 10.0
    """The time from an eviction to the next step."""
    storage_speed: Size = Field(default=500_000_000, gt=0)
    """The bytes that shared storage takes in a second, from all workers together."""
    disk_price: NonNegativeFloat = 0.1
    """Of a GB of the run's disk for a month; by default about that of a cloud's SSD, in USD."""
    bucket_price: NonNegativeFloat = 0.023
    """Of a GB in the `backup` for a month; by default about that of a cloud's standard bucket, in USD."""
    bytes_per_token: PositiveFloat = 3.85
    """The bytes of text for each token, which sizes the stages before packing."""
    base_tokens: Annotated[Count, Field(ge=0)] = 10**9
    """For `--budget`: what an open model already knows, as so many tokens of your own text. It is a guess."""
