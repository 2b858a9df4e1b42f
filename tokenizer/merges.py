"""Learns the BPE merges that the `tokenizers` trainer would, and much faster if the text has spaces.

That trainer runs the split pattern over all its text, and cannot be given counted words. Here the pattern sees each
distinct stretch between spaces once. The two differ only on letters that are newer than one's Unicode tables.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import regex
from numpy.typing import NDArray

from mallam.batching import in_groups
from mallam.documents import arrow_array, utf8_buffers

_BATCH_CHARACTERS = 16_000_000
# Merging takes 80 times this in memory. In a script without spaces, nearly all the text is distinct.
_DISTINCT_BYTES = 20_000_000
_SPACE, _NEWLINE, _SLASH = b" \n/"
# The first two bytes of each kind of white space beyond ASCII.
_WIDE_SPACES = [int.from_bytes(space.encode()[:2]) for space in "\x85\xa0\u1680\u2000\u205f\u3000"]
_WORD_END = -1
Places = NDArray[Any]


def count_words(texts: Iterable[str], pattern: str) -> dict[bytes, int]:
    """Counts the matches of one of `bpe.SPLIT_PATTERNS`: exactly, up to 20 MB of distinct text."""
    batches = [batch for batch, _ in in_groups(((text, len(text)) for text in texts), _BATCH_CHARACTERS)]
    counted = pa.concat_arrays([_stretches(batch).value_counts() for batch in batches or [[]]])
    stretches = counted.field("values").dictionary_encode()
    counts = np.bincount(np.from_dlpack(stretches.indices), np.from_dlpack(counted.field("counts")))
    counts = _thinned(counts.astype(np.int64), np.diff(utf8_buffers(stretches.dictionary)[1]))
    kept = stretches.dictionary.filter(arrow_array(counts > 0)).to_pylist()
    words, split = defaultdict[str, int](int), regex.compile(pattern).findall
    for stretch, count in zip(kept, counts[counts > 0].tolist(), strict=True):
        for word in split(stretch):
            words[word] += count
    return {word.encode(): count for word, count in words.items()}


def _thinned(counts: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """If the distinct text is too much, every n-th occurrence of a rare stretch counts n times, and the others not."""
    n = next(n for n in itertools.count(1) if np.minimum(counts, n) @ sizes <= n * _DISTINCT_BYTES)
    rare = counts * (counts < n)
    return np.asarray(counts - rare + n * np.diff(np.cumsum(rare) // n, prepend=0))


def _stretches(texts: list[str]) -> pa.Array:
    """Cuts where the patterns always do: before the last space, or after the line break, that precedes a word."""
    data, offsets = utf8_buffers(arrow_array(texts))
    is_gap = (data == _SPACE) | (data == _NEWLINE)
    is_gap[offsets[offsets > 0] - 1] = False  # the next byte is another text's
    gaps = np.flatnonzero(is_gap[:-2])
    first, second = data[gaps + 1].astype(np.int32), data[gaps + 2]
    gaps = gaps[(first > _SPACE) & (first != _SLASH) & ~np.isin(first << 8 | second, _WIDE_SPACES)]
    cuts = np.sort(np.concatenate([gaps + (data[gaps] == _NEWLINE), offsets]), kind="stable")
    return pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), pa.py_buffer(data))


def learn_merges(words: Mapping[bytes, int], alphabet: bytes, wanted: int) -> list[tuple[int, int]]:
    """Returns up to `wanted` pairs of tokens. Tokens are numbered as in `alphabet`, and then by their merges.

    The commonest pair merges first and, of two as common, the one with the lower numbers.
    """
    text, merges = _Words(words, alphabet), list[tuple[int, int]]()
    while len(merges) < wanted and (pairs := text.next_pairs(wanted - len(merges))):
        text.merge(pairs, len(alphabet) + len(merges))
        merges += [pair.tokens for pair in pairs]
    return merges


class _Pair(NamedTuple):
    """Sorts in the order of merging. Its count and places are those of when it was last looked at."""

    minus_count: int
    key: int
    places: Places

    @property
    def tokens(self) -> tuple[int, int]:
        return divmod(self.key, 1 << 32)


class _Words:
    """The distinct words end to end as a linked list of tokens, and a queue of the pairs in them."""

    def __init__(self, words: Mapping[bytes, int], alphabet: bytes) -> None:
        sizes = np.fromiter(map(len, words), np.int64, len(words))
        letters = np.frombuffer(b"".join(words).translate(bytes.maketrans(alphabet, bytes(range(256)))), np.uint8)
        self._tokens = np.insert(letters.astype(np.int32), np.cumsum(sizes), _WORD_END)
        self._weights = np.repeat(np.fromiter(words.values(), np.int64, len(words)), sizes + 1)
        places: Places = np.arange(len(self._tokens), dtype=np.int32)
        self._before, self._after = np.roll(places, 1), np.roll(places, -1)
        self._keys = np.full(len(places), -1)
        """The pair that starts at each place, or a negative number."""
        self._queue: list[tuple[_Pair, Iterator[_Pair]]] = []
        """A heap of pairs, each with those that arose with it and sort after it. Most of these are never needed."""
        self._add_pairs(places)

    def next_pairs(self, most: int) -> list[_Pair]:
        """The next pairs in order, as far as none overlaps another, so that they can merge at once."""
        pairs, lefts, rights = list[_Pair](), set[int](), set[int]()
        while self._queue and len(pairs) < most:
            pair, rest = heapq.heappop(self._queue)
            self._enqueue(rest)
            places = pair.places[self._keys.take(pair.places) == pair.key]
            now = _Pair(-int(self._weights.take(places).sum()), pair.key, places)
            left, right = pair.tokens
            is_next = now.minus_count == pair.minus_count
            if is_next and left not in rights and right not in lefts:
                pairs.append(now if left != right else now._replace(places=self._every_other(places)))
                lefts.add(left)
                rights.add(right)
            elif len(places):
                self._enqueue(iter([now]))
            if is_next and (left in rights or right in lefts):
                break
        return pairs

    def merge(self, pairs: list[_Pair], first_token: int) -> None:
        places = np.concatenate([pair.places for pair in pairs])
        self._tokens[places] = np.repeat(first_token + np.arange(len(pairs)), [len(pair.places) for pair in pairs])
        gone = self._after[places]
        self._keys[gone], self._after[places] = -1, self._after[gone]
        self._before[self._after[places]] = places
        before = self._before[places]
        self._add_pairs(np.concatenate([places, before[self._tokens[before] < first_token]]))

    def _every_other(self, places: Places) -> Places:
        """A run of one token merges from the left."""
        places, steps = np.sort(places), np.arange(len(places))
        starts_run = np.append(True, self._after[places[:-1]] != places[1:])
        return np.asarray(places[(steps - np.maximum.accumulate(steps * starts_run)) % 2 == 0])

    def _add_pairs(self, places: Places) -> None:
        keys = self._keys[places] = self._tokens[places].astype(np.int64) << 32 | self._tokens[self._after[places]]
        order = np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :]
        places, keys = places[order], keys[order]
        bounds = np.flatnonzero(np.diff(keys, prepend=-1, append=-1))
        counts, keys = np.add.reduceat(self._weights[places], bounds[:-1]), keys[bounds[:-1]]
        self._enqueue(
            _Pair(-counts.item(at), keys.item(at), places[bounds[at] : bounds[at + 1]])
            for at in np.argsort(-counts, kind="stable")
        )

    def _enqueue(self, pairs: Iterator[_Pair]) -> None:
        if pair := next(pairs, None):
            heapq.heappush(self._queue, (pair, pairs))
