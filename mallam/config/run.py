"""The whole run file."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ..hub_names import HUB_PREFIX, download_folder, folder_or_hub_name
from .base import ConfigPath, Section, resolve_path
from .data import CleanConfig, DedupConfig, PackConfig, TokenizerConfig
from .k8s import K8sConfig
from .release import EvalConfig, ExportConfig, FinetuneConfig
from .sources import CrawlConfig, Sources
from .train import CheckpointConfig, Location, ModelConfig, PlanConfig, TrainConfig, WandbConfig


class ExecutorConfig(Section):
    """Where the data stages run. `executor: ray` is short for `executor: {kind: ray}`."""

    kind: Literal["local", "ray"] = "local"
    """This machine's cores, or a Ray cluster whose nodes all mount `data_dir`."""
    workers: PositiveInt | None = None
    """Tasks at work at once; by default one a core. It never changes the output."""

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value


class RayConfig(Section):
    """The Ray cluster for training and for `executor: ray`."""

    address: str | None = None
    """An existing cluster, such as `head:6379`. By default RAY_ADDRESS, or else an embedded Ray on loopback."""


class RunConfig(Section):
    """A run file."""

    run_dir: ConfigPath
    """Where the run's checkpoints, logs and model go; by default `runs/NAME` beside the run file NAME.yaml."""
    data_dir: ConfigPath = Path()
    """Where the data stages write; by default `run_dir`. Runs that name the same one share its shards."""
    backup: Location | None = None
    """A bucket's URL, or another folder, that gets a copy of the run. A new machine resumes from it."""
    on_end: str | None = None
    """A shell command, such as `sudo poweroff`, for when `mallam run` has ended for good and the backup is whole."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the initial weights and the data order."""
    sources: Sources = Field(default_factory=dict)
    """The text to train on, by name. Of two duplicates, the one from the earlier source is kept."""
    crawl: CrawlConfig = Field(default_factory=CrawlConfig)
    executor: ExecutorConfig = Field(default_factory=ExecutorConfig)
    ray: RayConfig = Field(default_factory=RayConfig)
    clean: CleanConfig = Field(default_factory=CleanConfig)
    dedup: DedupConfig = Field(default_factory=DedupConfig)
    tokenizer: TokenizerConfig = Field(default_factory=TokenizerConfig)
    pack: PackConfig = Field(default_factory=PackConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    plan: PlanConfig = Field(default_factory=PlanConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    finetune: FinetuneConfig = Field(default_factory=FinetuneConfig)
    export: ExportConfig = Field(default_factory=ExportConfig)
    k8s: K8sConfig = Field(default_factory=K8sConfig)

    @model_validator(mode="before")
    @classmethod
    def _data_beside_run(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("data_dir") is None and "run_dir" in value:
            return {**value, "data_dir": value["run_dir"]}
        return value

    @model_validator(mode="before")
    @classmethod
    def _models_from_the_hub(cls, value: Any) -> Any:
        """Replaces the hf:// name of a base or its twin by the folder that it is downloaded to."""
        for section, key in (("model", "init_from"), ("export", "instruct_twin")):
            keys = value.get(section) if isinstance(value, dict) else None
            given = keys.get(key) if isinstance(keys, dict) else None
            if (
                isinstance(given, str)
                and given.startswith(HUB_PREFIX)
                and isinstance(name := folder_or_hub_name(given), str)
            ):
                data_dir = resolve_path(value.get("data_dir") or value.get("run_dir") or ".")
                value = {**value, section: {**value[section], key: download_folder(data_dir, name)}}
        return value

    @model_validator(mode="after")
    def _twin_has_a_base(self) -> Self:
        if self.export.instruct_twin and not self.model.init_from:
            raise ValueError("export.instruct_twin needs the base that it was tuned from in model.init_from")
        return self
