"""The first pass: a sample of the corpus, and what the rules learn from it."""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from mallam.documents import SCHEMA, with_column

from .boilerplate import NO_PAGES, Pages, Repeated, thinned
from .languages import WordCounts
from .quality import Scorer

_TEXTS_A_SOURCE, _TEXTS_IN_ALL, _TEXT_CHARACTERS = 1200, 4000, 4000
_TEXT_COLUMNS = ["text", "source", "url", "messages"]
_NO_TEXTS = SCHEMA.empty_table().select(_TEXT_COLUMNS).append_column("page", pa.array([], pa.uint64()))


class Sample(NamedTuple):
    """The documents with the lowest hashes, which are the same however the corpus is cut into pieces."""

    pages: pa.Table = NO_PAGES
    """Many, as the keys of their lines, for boilerplate."""
    texts: pa.Table = _NO_TEXTS
    """Fewer, as text, for languages and quality."""

    @classmethod
    def of(cls, slices: Iterable[pa.Table]) -> Self:
        pages, texts = cls.merged(map(cls._whole, slices))
        return cls(pages, with_column(texts, "text", _openings(texts["text"].combine_chunks())))

    @classmethod
    def _whole(cls, documents: pa.Table) -> Self:
        pages = Pages(documents).sample()
        texts = documents.select(_TEXT_COLUMNS).append_column("page", pages["page"])
        has_chats = texts["messages"].null_count < len(texts)
        return cls(pages, texts.filter(texts["messages"].is_null()) if has_chats else texts)

    @classmethod
    def merged(cls, samples: Iterable[Self]) -> Self:
        pages, texts = [NO_PAGES], [_NO_TEXTS]
        for sample in samples:
            for tables, table, thin in ((pages, sample.pages, thinned), (texts, sample.texts, _thinned_texts)):
                tables.append(table)
                if sum(map(len, tables)) > 2 * len(tables[0]) + 10_000 or len(tables) > 500:
                    tables[:] = [thin(pa.concat_tables(tables))]
        return cls(thinned(pa.concat_tables(pages)), _thinned_texts(pa.concat_tables(texts)))


@dataclass(frozen=True)
class Learnt:
    """What the rules learnt from a sample of the whole corpus."""

    repeated: Repeated = field(default_factory=Repeated)
    neighbours: Sequence[WordCounts] = ()
    scorer: Scorer = field(default_factory=Scorer)

    @functools.cached_property
    def digest(self) -> str:
        scorer = self.scorer
        parts = [self.repeated, self.neighbours, list(scorer.models.items()), scorer.main, scorer.strict]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=np.ndarray.tolist).encode())


def _openings(texts: pa.Array) -> pa.Array:
    is_long = pc.greater(pc.binary_length(texts), _TEXT_CHARACTERS)
    return pc.replace_with_mask(texts, is_long, pc.utf8_slice_codeunits(texts.filter(is_long), 0, _TEXT_CHARACTERS))


def _thinned_texts(texts: pa.Table) -> pa.Table:
    """Each source's first text by hash, then each one's second, and so on. Exact copies count once."""
    names = texts["source"].fill_null("").combine_chunks().dictionary_encode()
    sources = pc.rank(names.dictionary).to_numpy().astype(np.int64)[names.indices.to_numpy()]
    order = np.lexsort((texts["page"].to_numpy(), sources))
    sources, pages = sources[order], texts["page"].to_numpy()[order]
    is_new = (np.diff(sources, prepend=-1) != 0) | (np.diff(pages, prepend=pages[:1]) != 0)
    order, sources, pages = order[is_new], sources[is_new], pages[is_new]
    ranks = np.arange(len(order)) - np.searchsorted(sources, sources)
    chosen = np.argsort(ranks, kind="stable")[:_TEXTS_IN_ALL]
    return texts.take(order[chosen[ranks[chosen] < _TEXTS_A_SOURCE]])
