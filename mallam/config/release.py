"""The sections that follow training: `eval`, `export` and `finetune`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from .base import ConfigPath, Count, Section, Several, Size


class PromptConfig(Section):
    """How a multiple-choice question is put. The default wording is that of the original Tatabahasa test."""

    answer_with: Literal["letter", "text", "gap"] = "letter"
    """Weigh the letters of listed choices; each choice's own text, which small models follow better; or the whole
    sentence that each choice makes in the question's gap."""
    instruction: str = "Jawab soalan yang diberikan"
    """The instruction of a question that has none of its own."""
    objective: str = "objektif:"
    """The words before the instruction."""
    question: str = "soalan:"
    """The words before the question."""
    answer: str = "jawapan:"
    """The words before the answer."""
    example: str = "Contoh soalan"
    """The heading of a solved example, before its number."""


class EvalConfig(Section):
    """Evaluation."""

    heldout_tokens: Annotated[Count, Field(ge=0)] = 100_000
    """Held-out tokens to score, shared evenly among the sources; 0 scores none."""
    tasks: Several[ConfigPath] = ()
    """Files of multiple-choice questions or of minimal pairs."""
    shots: Several[NonNegativeInt] = Field(default=(0, 1, 3), min_length=1)
    """Each task is scored with each of these numbers of solved examples."""
    method: Literal["likelihood", "vote"] = "likelihood"
    """Take the likeliest choice, or the original's majority of five sampled answers."""
    prompt: PromptConfig = Field(default_factory=PromptConfig)
    limit: PositiveInt | None = None
    """Score only a seeded sample of this many questions of each task."""
    overlap: bool = True
    """Whether to search the training data for the tasks' questions, which reads all of it once."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is fp32 on a CPU and bf16 on a GPU. bf16 halves the memory and rounds the scores."""
    batch_tokens: PositiveInt | None = None
    """Tokens in one pass of the model; by default 1,024 on a CPU and 16,384 on a GPU."""

    @model_validator(mode="after")
    def _a_vote_is_on_letters(self) -> Self:
        if self.method == "vote" and self.prompt.answer_with != "letter":
            raise ValueError("the vote is on letters, so answering otherwise needs method: likelihood")
        return self


class ExportConfig(Section):
    """The exported model and its card."""

    step: PositiveInt | None = None
    """The checkpoint that is evaluated and becomes `model/`; by default the newest, or the best if that is clearly
    better on held-out text."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The type of the stored weights; `auto` is the one in which the model computed while training."""
    shard_size: Annotated[Size, Field(gt=0)] = 500_000_000
    """The most weight in one safetensors file, and so in memory, unless a single tensor is larger."""
    instruct_twin: ConfigPath | None = None
    """The chat model that was tuned from `model.init_from`, as a folder or hf://owner/name. Its difference from that
    base is added to the exported weights, which then chat by its template."""
    name: str | None = None
    """The title of the model card; by default the name of `run_dir`."""
    description: str | None = None
    """Your own opening paragraph for the card, in Markdown."""
    license: str | None = None
    """The licence under which you release the weights, as the Hub spells it, such as `apache-2.0`."""
    base_name: str | None = None
    """What the card calls the model that was continued or tuned, best its Hub name; by default from its folder."""
    base_license: str | None = None
    """That model's licence; by default the one in its README.md."""


class FinetuneConfig(Section):
    """Instruction tuning. Workers, speed settings, checkpoints and recovery are those of pretraining."""

    data: Several[ConfigPath] = ()
    """Files, folders or globs of chats. With none, `mallam run` ends at the exported base model."""
    prompt_field: str | None = None
    """The field that holds the user's turn, if it is not a usual one such as `prompt` or `soalan`."""
    answer_field: str | None = None
    """The field that holds the assistant's turn, if it is not a usual one such as `answer` or `jawapan`."""
    skip_bad_rows: bool = False
    """Drop and count the rows that are not chats, instead of stopping at the first."""
    license: str | None = None
    """The chats' licence, for the model card."""
    base: ConfigPath | None = None
    """The folder of the model to tune; by default this run's `model/`."""
    context: int | None = Field(default=None, ge=8, le=2**20)
    """Tokens in a sequence; by default `pack.context`. A longer one also widens the attention window."""
    held_out: float = Field(default=0.01, ge=0, le=0.25)
    """The share of the chats, up to 1,000 of them, kept back to measure the loss on."""
    epochs: PositiveFloat = 3
    """How many times the chats are read."""
    steps: PositiveInt | None = None
    """The number of steps, instead of `epochs`."""
    global_batch: PositiveInt | None = None
    """Sequences a step; by default `train.global_batch`, or fewer so that an epoch has 16 steps."""
    lr: PositiveFloat | Literal["auto"] = "auto"
    """AdamW's peak learning rate; auto is a tenth of what a new model of this width takes."""
    warmup_steps: NonNegativeInt | Literal["auto"] = "auto"
    """Steps over which the rate rises; auto is 10."""

    @property
    def enabled(self) -> bool:
        return bool(self.data)
