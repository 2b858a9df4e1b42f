"""Documents to tokens: with gigatoken where it agrees with `tokenizers`, and with `tokenizers` elsewhere."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from tokenizers import pre_tokenizers

from mallam.batching import in_groups
from mallam.documents import Texts, arrow_array, text_bytes, utf8_buffers, utf8_texts
from mallam.shards import Encoded, Encoder
from mallam.shards.mds import token_dtype

from .existing import PROBES

Bodies = tuple[npt.NDArray[np.integer], npt.NDArray[np.int64]]
"""Texts' ids end to end, and how many each text has."""

# gigatoken remembers every word that it has met, so it is built anew once the process has grown by this much.
_ALLOWED_GROWTH = 128 << 20
_BYTES_BETWEEN_LOOKS = 250_000_000
_BYTES_FOR_EACH_CHECK, _CHECKED_CHARACTERS = 2_000_000, 1000
_DIFFERS = "it gives other ids than `tokenizers`"
# `tokenizers` takes about a hundred times a batch's size in memory.
_REFERENCE_BATCH_BYTES = 1_000_000


class FastEncoder:
    """gigatoken, from Arrow's buffers to one run of ids with no Python a document.

    Raises ImportError where it is missing, and whatever it raises for a tokenizer that it refuses.
    """

    def __init__(self, reference: Encoder) -> None:
        self._reference, self._definition = reference, _for_gigatoken(reference)
        self._tokenizer = self._build()
        self._bytes_since_look = 0
        self._settled_size: int | None = None

    def __call__(self, texts: Texts) -> Bodies:
        import awkward
        from awkward.contents import ListOffsetArray, NumpyArray

        data, offsets = utf8_buffers(texts)
        self._limit_memory(int(offsets[-1] - offsets[0]))
        batch = awkward.Array(ListOffsetArray(awkward.index.Index64(offsets), NumpyArray(data)))
        lists = self._tokenizer.encode_batch(batch, parallel=False).layout
        bounds = np.asarray(lists.offsets, np.int64)
        ids, bounds = np.asarray(lists.content.data)[bounds[0] : bounds[-1]], bounds - bounds[0]
        if ids.max(initial=0) < (size := self._reference.vocabulary.size):
            return ids, np.diff(bounds)
        runs = np.split(ids, bounds[1:-1])
        for at in np.unique(bounds.searchsorted(np.flatnonzero(ids >= size), "right") - 1):
            text = data[offsets[at] : offsets[at + 1]].tobytes().decode()
            runs[at] = np.array(self._reference.encode([text])[0], ids.dtype)
        return np.concatenate(runs), np.array([len(run) for run in runs], np.int64)

    def _build(self) -> Any:
        import gigatoken

        return gigatoken.Tokenizer.from_json(self._definition)

    def _limit_memory(self, more_bytes: int) -> None:
        self._bytes_since_look += more_bytes
        if self._bytes_since_look < _BYTES_BETWEEN_LOOKS:
            return
        self._bytes_since_look, size = 0, _resident_bytes()
        if self._settled_size is None:
            self._settled_size = size
        elif size > self._settled_size + _ALLOWED_GROWTH:
            self._tokenizer = None  # freed before the next is built
            self._tokenizer = self._build()


def _for_gigatoken(reference: Encoder) -> str:
    """Rewrites tokenizer.json in terms that gigatoken accepts."""
    parsed: dict[str, Any] = json.loads(reference.definition)
    # Without the special tokens, their spellings in a document stay text.
    parsed["added_tokens"] = [token for token in parsed["added_tokens"] if not token["special"]]
    if '"ByteLevel"' in json.dumps(parsed["pre_tokenizer"]):
        # SmolLM2 lacks 21 bytes. They get ids past the vocabulary, and the reference encodes a document that has one.
        missing = sorted(set(pre_tokenizers.ByteLevel.alphabet()).difference(parsed["model"]["vocab"]))
        parsed["model"]["vocab"] |= {byte: number for number, byte in enumerate(missing, reference.vocabulary.size)}
    return json.dumps(parsed)


def _resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


class TableEncoder:
    """Encodes tables of documents as they are packed: framed by begin and end tokens, and chats by the template."""

    def __init__(self, folder: Path) -> None:
        self.reference = Encoder(folder)
        self._dtype = token_dtype(self.reference.vocabulary.size)
        self._unusable: str | None
        try:
            self._fast = FastEncoder(self.reference)
            self._unusable = None if self._same(PROBES) else _DIFFERS
        except ImportError:
            self._unusable = "it is not installed"
        except Exception as error:  # its refusals have no class of their own
            cause = str(error).partition("\n")[0]  # the rest is a place in its source
            self._unusable = f"it refuses this tokenizer: {cause}"

    def doubt(self, table: pa.Table) -> str | None:
        """Why gigatoken cannot be used, if it cannot. It is tried on documents from all over the table."""
        count = min(len(table), max(table.nbytes // _BYTES_FOR_EACH_CHECK, 2))
        texts = [table["text"][at * len(table) // count].as_py()[:_CHECKED_CHARACTERS] for at in range(count)]
        return self._unusable or (None if not texts or self._same(texts) else _DIFFERS)

    def encode(self, table: pa.Table, fast: bool) -> Encoded:
        """`fast` is for a table about which there is no `doubt`."""
        bodies = self._fast(table["text"]) if fast and len(table) else self._by_reference(utf8_texts(table))
        tokens, lengths = self._framed(*bodies)
        if chats := dict(self._chats(table)):
            documents = np.split(tokens, np.cumsum(lengths)[:-1])
            tokens, lengths = self._joined(chats.get(at, document) for at, document in enumerate(documents))
        return Encoded(tokens, lengths, table["id"].combine_chunks(), text_bytes(table))

    def _framed(self, ids: Any, lengths: Any) -> Bodies:
        """With each document between its begin and end token, where the tokenizer has them."""
        begin, end = self.reference.vocabulary.begin_id, self.reference.vocabulary.end_id
        lengths = lengths + (begin is not None) + (end is not None)
        stops = np.cumsum(lengths)
        tokens, is_body = np.empty(lengths.sum(), self._dtype), np.ones(lengths.sum(), bool)
        for token, places in ((begin, stops - lengths), (end, stops - 1)):
            if token is not None:
                tokens[places], is_body[places] = token, False
        tokens[is_body] = ids.astype(self._dtype)
        return tokens, lengths

    def _chats(self, table: pa.Table) -> Iterator[tuple[int, list[int]]]:
        """Chats are laid out by the template, as they will be when the model is served."""
        if table["messages"].null_count == len(table) or not self.reference.has_chat_template:
            return
        end = self.reference.vocabulary.end_id
        for position, messages in enumerate(table["messages"].to_pylist()):
            if messages:
                ids = self.reference.chat(messages)
                yield position, ids if ids[-1] == end else [*ids, end]

    def _by_reference(self, texts: Iterable[bytes]) -> Bodies:
        batches = in_groups(((text.decode(), len(text)) for text in texts), _REFERENCE_BATCH_BYTES)
        return self._joined(ids for batch, _ in batches for ids in self.reference.encode(batch))

    def _joined(self, documents: Iterable[Any]) -> Bodies:
        runs = [np.asarray(ids, self._dtype) for ids in documents]
        return np.concatenate([np.empty(0, self._dtype), *runs]), np.array([len(run) for run in runs], np.int64)

    def _same(self, texts: list[str]) -> bool:
        return all(map(np.array_equal, self._fast(arrow_array(texts)), self._joined(self.reference.encode(texts))))


@lru_cache(maxsize=1)
def encoder_for(folder: Path, _digest: str) -> TableEncoder:
    """One for each worker process. The digest tells a new tokenizer in the same folder from the last."""
    return TableEncoder(folder)
