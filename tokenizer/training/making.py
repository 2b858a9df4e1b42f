"""Making a tokenizer folder, and measuring it on held-out text."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mallam.config.data import HeldOutConfig, TokenizerConfig
from mallam.console import Progress, human_bytes, say, warn
from mallam.errors import UserError
from mallam.executor import Executor
from mallam.files import write_json
from mallam.lease import Lease
from mallam.manifest import Fingerprint
from mallam.output import Output, Part

from .. import existing
from ..held_out import HeldOut, Survey, survey
from ..windows import Corpus
from . import bpe, comparison
from .folder import COMPARISON, COMPARISON_FILE, TOKENIZER, label
from .sampling import Sampler, sampling_rates


@dataclass(frozen=True)
class Maker:
    corpus: Corpus
    settings: TokenizerConfig
    held_out: HeldOutConfig
    executor: Executor

    def run(self, folder: Path, fingerprint: Fingerprint | None) -> list[dict[str, Any]]:
        """Makes the tokenizer, unless there is no fingerprint to make it for, and returns the comparison."""
        others = {label(name): comparison.load(str(name)) for name in self.settings.compare}  # fails before long work
        with Lease(folder) as lease:
            if fingerprint is not None:
                self._make(Output(folder, TOKENIZER, fingerprint, lease))
            rows = comparison.measure(
                {comparison.OURS: comparison.load(str(folder / "tokenizer.json")), **others}, self._unseen()
            )
            lease.check()
            stored = COMPARISON.stamped({"compared_with": list(others)})
            write_json(folder / COMPARISON_FILE, {**stored, "rows": rows})
        comparison.show(rows)
        return rows

    def _make(self, output: Output) -> None:
        if self.settings.use:
            names, details = existing.fetch(str(self.settings.use), output.scratch), {}
        else:
            names, details = list(existing.FILES), self._train(output.scratch)
        output.add("tokenizer", Part.of(output.scratch, names))
        (output.folder / COMPARISON_FILE).unlink(missing_ok=True)
        output.commit(details)

    def _train(self, folder: Path) -> dict[str, Any]:
        sample, asked = self._sample(), self.settings.vocab_size
        sizes = {language: sum(len(text.encode()) for text in sample[language]) for language in sorted(sample)}
        say(f"Learning {asked:,} tokens from a sample of {human_bytes(sum(sizes.values()))}.")
        texts = [text for language in sizes for text in sample[language]]
        train = bpe.train_byte_level if self.settings.kind == "byte_level" else bpe.train_sentencepiece
        tokenizer = train(texts, asked)
        if (size := tokenizer.get_vocab_size()) < asked:
            warn(f"The text is enough for only {size:,} of the {asked:,} tokens, so the vocabulary has that size.")
        bpe.save(tokenizer, folder)
        return {"vocab_size": size, "sample_bytes": sizes}

    def _sample(self) -> dict[str, list[str]]:
        sizes = sum((found.language_bytes for found in self._surveys.values()), Counter[str]())
        if not sizes:
            raise UserError("There is no text to train a tokenizer on. Check the sources and what was dropped.")
        rates = sampling_rates(sizes, self.settings.sample_size, self.settings.temperature)
        limits = {name: held.limit for name, held in self._held_out.items()}
        sampler = Sampler(rates, limits, self.held_out, self.settings.seed)
        sample: dict[str, list[str]] = {}
        with Progress("sampling", self.corpus.size()) as progress:
            for size, drawn in self.executor.map(sampler, self.corpus.windows()):
                for language, texts in drawn.items():
                    sample.setdefault(language, []).extend(texts)
                progress.advance(size)
        return sample

    def _unseen(self) -> dict[str, list[str]]:
        texts: dict[str, list[str]] = {}
        for held in self._held_out.values():
            for document in held.documents.to_pylist() if held.documents else ():
                texts.setdefault(document["lang"], []).append(document["text"])
        return texts

    @cached_property
    def _surveys(self) -> Mapping[str, Survey]:
        return survey(self.corpus, self.corpus.sources, self.held_out, self.executor, languages=True)

    @cached_property
    def _held_out(self) -> Mapping[str, HeldOut]:
        return {name: found.held_out(self.held_out) for name, found in self._surveys.items()}
