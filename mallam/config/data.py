"""The sections of the data stages: `clean`, `dedup`, `tokenizer` and `pack`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    model_serializer,
    model_validator,
)

from ..errors import nearest_hint
from ..hub_names import HUB_PREFIX, folder_or_hub_name
from .base import ConfigPath, Count, Section, Several, Size, resolve_path

Share = Annotated[float, Field(ge=0, le=1)]
RuleName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]*$")]
Phrase = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

REPAIRS = ("markup", "encoding", "controls", "nfc", "line_breaks")
NOTICES = ("error_page", "login_notice", "cookie_notice", "javascript_notice")
QUALITY = (
    *("too_short", "too_long", "garbled", "symbols", "few_letters", "long_words", "long_lines"),
    *("repeated_lines", "repeated_phrases", "gambling_spam", "adult_spam", "low_quality"),
)
PERSONAL_DATA = ("email", "mykad", "phone")


class Limits(Section):
    """The quality rules of one profile. The defaults shown are those of `prose`."""

    min_words: NonNegativeInt = 3
    """Fewer words are `too_short`; in a script without spaces, each character is a word."""
    max_words: PositiveInt | None = None
    """More words are `too_long`."""
    max_garbled: Share = 0.05
    """A larger share of U+FFFD among the visible characters is `garbled`."""
    max_symbols: Share = 0.5
    """A larger share of punctuation, emoji and other signs among the visible characters is `symbols`."""
    min_letters: Share = 0.25
    """A smaller share of letters and their marks among the visible characters is `few_letters`."""
    max_long_words: Share = 0.4
    """A larger share of the visible characters in ASCII words of over 30 characters is `long_words`."""
    max_line_length: PositiveInt | None = None
    """Lines of more bytes than this on average are `long_lines`."""
    max_repeated_lines: Share = 0.6
    """A larger share of the text in lines that repeat an earlier one is `repeated_lines`."""
    max_repeated_phrases: Share = 0.6
    """A larger share of ten-word phrases that repeat an earlier one is `repeated_phrases`."""


_PROFILE_DEFAULTS: dict[str, dict[str, Any]] = {
    "forum": {
        "min_words": 1,
        "max_symbols": 0.7,
        "min_letters": 0.15,
        "max_repeated_lines": 0.85,
        "max_repeated_phrases": 0.85,
    },
    "code": {
        "min_words": 1,
        "max_symbols": 0.9,
        "min_letters": 0.05,
        "max_long_words": 0.7,
        "max_line_length": 1000,
        "max_repeated_lines": 0.95,
        "max_repeated_phrases": 0.95,
    },
}


class Profiles(Section):
    """The limits that a source chooses with its `profile`."""

    prose: Limits = Field(default_factory=Limits)
    """For articles, books and transcripts."""
    forum: Limits = Field(default_factory=lambda: Limits(**_PROFILE_DEFAULTS["forum"]))
    """For threads, which have short replies, emoji and quoted posts."""
    code: Limits = Field(default_factory=lambda: Limits(**_PROFILE_DEFAULTS["code"]))
    """For source code."""

    @model_validator(mode="before")
    @classmethod
    def _over_own_defaults(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            name: {**_PROFILE_DEFAULTS.get(name, {}), **(given or {})} if isinstance(given, dict | None) else given
            for name, given in value.items()
        }


class Boilerplate(Section):
    """When a line counts as repeated across a site."""

    min_pages: int = Field(default=5, ge=2, le=200)
    """It stands on at least this many different pages."""
    min_share: Share = 0.1
    """It stands on at least this share of the site's pages."""


class Quality(Section):
    """The quality score, which is learnt for each language from the corpus."""

    sample: ConfigPath | None = None
    """A file of good text, in any input format. It sharpens the score of the languages that it holds."""
    min: Share | None = None
    """Prose of a lower `quality` is dropped. By default 0.319, or more in a source that proves to be full of junk."""


class Benchmark(Section):
    """A file of test questions. A path alone is short for `{path: ...}`."""

    path: ConfigPath
    """JSONL, JSON, CSV, TSV or Parquet with a question a row, or text with a question a line."""
    fields: Several[str] = ()
    """The fields to look for; by default a usual name such as `question` or `soalan`."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"path": value}


def _locate_function(value: Any) -> Any:
    """`rules.py:keep` with its file made absolute; `package.module:keep` as it is."""
    if not isinstance(value, str):
        return value
    place, _, name = value.rpartition(":")
    if not place or not name.isidentifier():
        raise ValueError("name a function as FILE.py:FUNCTION or MODULE:FUNCTION")
    if not place.endswith(".py"):
        return value
    folder = getattr(value, "folder", None)
    return f"{resolve_path(folder / place if folder and place[0] != '~' else place)}:{name}"


class CleanConfig(Section):
    """Repairs, filters and redaction. Each source has its own `profile` and `languages`."""

    max_loss: Share = 0.5
    """Dropping more than this share of a source stops the stage; 1 allows any loss."""
    skip: Several[str] = ()
    """Rules and repairs to turn off, by the names in the stage's table."""
    profiles: Profiles = Field(default_factory=Profiles)
    boilerplate: Boilerplate = Field(default_factory=Boilerplate)
    strip: Several[str] = ()
    """Regular expressions whose matches are removed from the text; `^` and `$` match at each line."""
    quality: Quality = Field(default_factory=Quality)
    notices: dict[RuleName, Several[Phrase]] = Field(default_factory=dict)
    """More phrases that mark a notice page, under a built-in rule such as `error_page` or a name of yours."""
    language_samples: dict[Phrase, ConfigPath] = Field(default_factory=dict)
    """Teaches a language: its code, and a file of its text in any input format. 100 kB is enough."""
    language_words: dict[Phrase, tuple[Phrase, ...]] = Field(default_factory=dict)
    """Teaches a language: its code, and a few dozen frequent words that its neighbours lack."""
    redact: Several[str] | None = None
    """What to replace by a placeholder; by default `email`, `phone`, `mykad` and all `patterns`. `[]` is nothing."""
    phone_countries: Several[str] = ()
    """Countries besides Malaysia whose phone numbers are redacted in their local form too, such as `[ID, SG]`."""
    patterns: dict[RuleName, Phrase] = Field(default_factory=dict)
    """Regular expressions for `redact`, by name; a built-in name replaces that pattern."""
    benchmarks: Several[Benchmark] = ()
    """Documents that hold a question from these files are dropped."""
    benchmark_words: int = Field(default=13, ge=3, le=100)
    """Words in a row that a document must share with a question; a shorter question must be there whole."""
    functions: Several[Annotated[str, BeforeValidator(_locate_function)]] = ()
    """Your own filters and transforms, each as `FILE.py:FUNCTION` or `MODULE:FUNCTION`, applied in order."""

    @property
    def redacted(self) -> tuple[str, ...]:
        """The kinds of personal data that are replaced."""
        return tuple(dict.fromkeys((*PERSONAL_DATA, *self.patterns))) if self.redact is None else self.redact

    @property
    def redaction(self) -> dict[str, Any]:
        """The settings that decide what is redacted, for a fingerprint."""
        return self.model_dump(mode="json", exclude_defaults=True, include={"redact", "phone_countries", "patterns"})

    @property
    def files(self) -> dict[str, Path]:
        """The samples, under names that hold no folder."""
        samples = {f"the sample of {code}": path for code, path in self.language_samples.items()}
        return samples | ({"the sample of good text": self.quality.sample} if self.quality.sample else {})

    def check_keep_list(self, place: str, languages: Iterable[str]) -> None:
        from ..languages import check_keep_list

        check_keep_list(place, languages, [*self.language_words, *self.language_samples])

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        rules = {*REPAIRS, "boilerplate", *NOTICES, *self.notices, *QUALITY}
        for key, known in (("skip", rules), ("redact", {*PERSONAL_DATA, *self.patterns})):
            for name in getattr(self, key) or ():
                if name not in known:
                    raise ValueError(f"`{key}` has the unknown name '{name}'. {nearest_hint(name, known)}")
        for name, phrases in self.notices.items():
            if not all(re.search(r"\w", phrase) for phrase in phrases):
                raise ValueError(f"`notices.{name}` has a phrase without a word")
        return self


Profile = Literal["prose", "forum", "code"]


class DedupConfig(Section):
    """The removal of exact copies, then of near copies."""

    threshold: float = Field(default=0.95, ge=0.1, le=1)
    """A document is removed if the Jaccard similarity of its n-grams to a kept one's is at least this."""
    ngram: int = Field(default=5, ge=1, le=100)
    """Words in an n-gram; in a script written without spaces, each character is a word."""
    scope: Literal["all", "source"] = "all"
    """Whether documents are compared across all sources, or only within their own."""
    near: bool = True
    """Whether near copies are removed too, or only documents whose text is the same byte for byte."""
    bucket_size: int = Field(default=128, ge=2, le=100_000)
    """Look-alike documents are all compared with each other up to this many; each further one meets 16 of them."""


def _resolve_name(value: Any) -> Any:
    """Returns a path, a URL, or a Hub name as hf://owner/name, which means the same from any folder."""
    if not isinstance(value, str | Path):
        return value
    if "://" in str(value):
        return str(value)
    found = folder_or_hub_name(value, getattr(value, "folder", None))
    return found if isinstance(found, Path) else HUB_PREFIX + found


TokenizerName = Annotated[Path | str, BeforeValidator(_resolve_name)]


class TokenizerConfig(Section):
    """The tokenizer. Once made, it stays as it is when sources change, until `mallam tokenizer --retrain`."""

    kind: Literal["byte_level", "sentencepiece"] = "byte_level"
    """BPE over bytes, or over characters in the SentencePiece style, with bytes for the rare ones."""
    split: Literal["qwen3.5", "o200k"] = "qwen3.5"
    """How `byte_level` cuts text into words. `o200k` joins up to three digits, but llama.cpp may not follow it."""
    vocab_size: Count = Field(default=32_000, ge=300, le=2**22)
    """Tokens in the vocabulary, the special ones included. With `use`, leave it out or give that tokenizer's size."""
    sample_size: Size = Field(default=200_000_000, ge=1000)
    """The most text to train on, which bounds time and memory."""
    temperature: float = Field(default=1.25, ge=1)
    """1 samples languages by their size; a higher value gives the small ones more of the vocabulary."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the sample. It is apart from the run's seed, so that runs can share a tokenizer."""
    use: TokenizerName | None = None
    """An existing tokenizer to take instead of training one: a folder, a Hub name, or a bucket URL."""
    add_tokens: Count = Field(default=0, ge=0, le=2**19)
    """Tokens to add to the BPE that `use` names, learnt from the run's text. Its own ids stay as they are."""
    compare: list[TokenizerName] = Field(default_factory=list)
    """Other tokenizers to measure beside this one, on the held-out text."""

    @property
    def is_taken_whole(self) -> bool:
        """Whether an existing tokenizer is used as it is, so that no text decides it."""
        return self.use is not None and not self.add_tokens

    @model_validator(mode="after")
    def _has_a_base(self) -> Self:
        if self.add_tokens and self.use is None:
            raise ValueError("add_tokens extends an existing tokenizer, so name one in `use`")
        if self.add_tokens and "vocab_size" in self.model_fields_set:
            raise ValueError("with add_tokens, the size is the base's plus that many; remove vocab_size")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_size(self, dump: Any) -> Any:
        """Loading the dump of a config must not make a default look like a size that the user asked for."""
        unused = self.use is not None and "vocab_size" not in self.model_fields_set
        return {key: value for key, value in dump(self).items() if not (unused and key == "vocab_size")}


class HeldOutConfig(Section):
    """The documents of each source that neither the tokenizer nor the model is trained on."""

    fraction: float = Field(default=0.01, ge=0, le=0.25)
    """The share of a source's documents to hold out; 0 holds out none."""
    min_documents: NonNegativeInt = 8
    """Raises that number for a small source, but never above a quarter of its documents."""
    max_bytes: Size = Field(default=2_000_000, gt=0)
    """The most text to hold out from one source."""


class PackConfig(Section):
    """How documents become samples."""

    context: int = Field(default=4096, ge=2, le=2**20)
    """Tokens in a sample, which is the length that the model is trained on."""
    method: Literal["best_fit", "concatenate"] = "best_fit"
    """`best_fit` cuts only documents longer than a sample; `concatenate` cuts wherever a sample is full."""
    shard_size: Size = Field(default=2**26, gt=0, lt=2**32)
    """The most that a shard file holds before compression."""
    compression: Literal["zstd"] | None = None
    """Compresses the shards for a bucket; training then unpacks them into `train.shard_cache`."""
    held_out: HeldOutConfig = Field(default_factory=HeldOutConfig)
    repeat_quality: dict[Share, Annotated[int, Field(ge=1, le=8)]] = Field(default_factory=dict)
    """Packs a training document of at least this `quality` so many times, such as `{0.85: 2, 0.93: 3}`."""
    keep_in_use: bool = False
    """Goes on with the shards that checkpoints depend on although some of their documents have changed or gone.
    New documents are packed and trained on in either case."""
