"""Removes what is not the article: lines, templates and footers that repeat across a site, passages that repeat
across the corpus, and well-known phrases.

What repeats is learnt from the pages with the lowest hashes. That sample is the same however the documents are cut
into parts, its size is bounded, and exact copies of a page count once.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
import xxhash
from numpy.typing import NDArray

from mallam.config.data import Boilerplate

from .lines import CODE_LIKE, FIELD, HAS_LETTER, LABEL, SENTENCE, SHORT_LINE_BYTES, STRUCTURE, split_lines
from .measuring import word_list

_PAGES_A_SITE, _PAGES_OF_SITES, _PAGES_OF_ANY_SITE = 400, 40_000, 20_000
_LINES_AT_EACH_END, _TEMPLATES_AT_EACH_END, _MAX_LINKS = 100, 12, 8
_MIN_OWN_SHARE, _PARAGRAPH_BYTES, _PASSAGE_BYTES, _TAG_BYTES, _PHRASE_BYTES = 0.1, 150, 120, 40, 400
_CODE_SHARE, _MIN_QUANTITIES = 0.2, 3
_QUANTITY = r"^(?:[-*•] ?)?[0-9¼-¾][0-9¼-¾/.,-]* ?\p{Ll}+ \pL"
# Documents without an address may come from anywhere, so more is asked of them: (pages, share) by kind of key.
_LINE, _TEMPLATE, _FOOTER, _PASSAGE = range(4)
_WITHOUT_URL = np.array([(50, 0.3), (20, 0.05), (50, 0.3), (0, 0)])
_HAS_URL, _KIND = np.uint64(1), np.uint64(3)  # the lowest bit of a site's hash, and the lowest two of a key
NO_PAGES = pa.schema(
    {
        "site": pa.uint64(),
        "page": pa.uint64(),
        "size": pa.int64(),
        "keys": pa.large_list(pa.uint64()),
        "sizes": pa.large_list(pa.int32()),
    }
).empty_table()


class Repeated(NamedTuple):
    keys: NDArray[np.uint64] = np.empty(0, np.uint64)
    """Sorted."""
    first_pages: NDArray[np.uint64] = np.empty(0, np.uint64)
    """For each key, the hash of one page that has it. That page keeps a passage."""

    def find(self, keys: NDArray[np.uint64]) -> tuple[NDArray[np.bool_], NDArray[np.uint64]]:
        """Whether each key repeats, and if so its first page."""
        if not len(self.keys):
            return np.zeros(keys.shape, bool), keys
        places = np.searchsorted(self.keys, keys) % len(self.keys)
        return self.keys[places] == keys, self.first_pages[places]


class Removal(NamedTuple):
    texts: pa.Array
    """What is left of every document."""
    rows: NDArray[np.int64]
    """Of each removed line or footer, its document, its text, and a key that its variants share."""
    lines: pa.Array
    keys: NDArray[np.uint64]


class Pages:
    """Documents as lines, with the keys under which each line may repeat."""

    def __init__(self, documents: pa.Table) -> None:
        self.lines = lines = split_lines(documents["text"])
        self.sites, self.owners, self.sizes = _sites(documents), lines.owners, lines.sizes
        self.counts, self.page_sizes = np.diff(lines.offsets), lines.sum_by_text(self.sizes)
        self.place = np.arange(len(self.owners)) - lines.offsets[self.owners]
        self.from_end = self.counts[self.owners] - 1 - self.place
        self.from_edge = np.minimum(self.place, self.from_end)
        is_code = lines.sum_by_text(lines.flags & CODE_LIKE != 0) > np.maximum(_CODE_SHARE * self.counts, 2)
        is_page = ~is_code & documents["messages"].is_null().to_numpy(zero_copy_only=False)
        self.is_prose = is_page[self.owners] & (lines.flags & STRUCTURE == 0)
        sums = np.concatenate(
            [np.zeros(1, np.uint64), np.cumsum(lines.hashes * (2 * self.place + 1).astype(np.uint64))]
        )
        self.hashes = np.diff(sums[lines.offsets])

    def sample(self) -> pa.Table:
        """A row for each sampled page: its site, its hash, its size, and its keys with the sizes that they cover."""
        found = [(*self._exact_lines(), True), (*self._templates(), False), (*self._passages(), True)]
        chosen = np.concatenate([each for each, _, _ in found])
        keys = np.concatenate([each for _, each, _ in found])
        sizes = np.concatenate([self.sizes[each] * counts for each, _, counts in found])
        last = np.flatnonzero(self.is_prose & (self.from_end < _TEMPLATES_AT_EACH_END) & self._ends_body())
        footers, footer_sizes = self._footers(last)
        rows, columns = np.nonzero(footer_sizes)
        is_copy = columns == footers.shape[1] - 1
        chosen, keys = np.concatenate([chosen, last[rows]]), np.concatenate([keys, footers[rows, columns]])
        sizes = np.concatenate([sizes, footer_sizes[rows, columns] * is_copy])
        near_edge = np.flatnonzero(self.from_edge[chosen] < _LINES_AT_EACH_END)
        order = near_edge[np.argsort(chosen[near_edge], kind="stable")]
        offsets = np.searchsorted(chosen[order], self.lines.offsets)
        lists = [pa.LargeListArray.from_arrays(offsets, each[order]) for each in (keys, sizes.astype(np.int32))]
        return pa.table([self.sites, self.hashes, self.page_sizes, *lists], schema=NO_PAGES.schema)

    def without(self, repeated: Repeated) -> Removal:
        """Removes the boilerplate. A page that is made of well-known phrases alone is left for the notice rules."""
        keys = self.lines.hashes.copy()
        removed, tails = self._known_phrases()
        removed &= (self.lines.sum_by_text(removed) < self.counts)[self.owners]
        repeats = np.zeros_like(removed)
        for chosen, own in (self._exact_lines(), self._templates()):
            found = repeated.find(own)[0]
            repeats[chosen[found]], keys[chosen[found]] = True, own[found]
        removed |= repeats & ~self._in_body(repeats | removed, keys)
        removed |= self._tags(removed) | self._links(tails & removed, removed)
        removed |= self._repeated_passages(repeated, removed)
        return self._cut(removed, keys, repeated)

    def _keys(self, chosen: NDArray[np.int64], hashes: NDArray[np.uint64], kind: int) -> NDArray[np.uint64]:
        keys: NDArray[np.uint64] = (hashes.T ^ self.sites[self.owners[chosen]]).T & ~_KIND | np.uint64(kind)
        return keys

    def _exact_lines(self) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        has_url = (self.sites & _HAS_URL != 0)[self.owners]
        flags = self.lines.flags
        fits = (flags & HAS_LETTER != 0) & (has_url | (flags & (LABEL | CODE_LIKE) == LABEL))
        chosen = np.flatnonzero(self.is_prose & fits)
        return chosen, self._keys(chosen, self.lines.hashes[chosen], _LINE)

    def _templates(self) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        """Short lines near either end, in a page that has a body. In a dialogue or a data sheet, fields are text."""
        flags, is_short = self.lines.flags, self.sizes <= SHORT_LINE_BYTES
        is_field = flags & FIELD != 0
        many_fields = self.lines.sum_by_text(self.sizes * is_field * is_short) > 0.4 * self.page_sizes
        fits = (flags & (HAS_LETTER | SENTENCE | CODE_LIKE) == HAS_LETTER) & ~(is_field & many_fields[self.owners])
        fits &= is_short & (self.from_edge < _TEMPLATES_AT_EACH_END) & (3 * self.sizes < self.page_sizes[self.owners])
        fits &= (self.sites & _HAS_URL != 0)[self.owners] | (self.lines.data[self.lines.starts] - ord("a") >= 26)
        chosen = np.flatnonzero(self.is_prose & fits)
        hashes = self.lines.templates(chosen)
        return chosen[hashes != 0], self._keys(chosen, hashes, _TEMPLATE)[hashes != 0]

    def _passages(self) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        chosen = np.flatnonzero(self.is_prose & (self.sizes >= _PASSAGE_BYTES))
        return chosen, self.lines.hashes[chosen] | np.uint64(_PASSAGE)

    def _footers(self, chosen: NDArray[np.int64]) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        hashes, sizes = self.lines.endings(chosen)
        return self._keys(chosen, hashes, _FOOTER), sizes

    def _ends_body(self) -> NDArray[np.bool_]:
        """Each page's last line and its last long one: a footer may be glued to either."""
        is_long = self.sizes > SHORT_LINE_BYTES
        ends: NDArray[np.bool_] = (self.from_end == 0) | (is_long & (self._after(is_long) == 0))
        return ends

    def _after(self, values: NDArray[np.int64] | NDArray[np.bool_]) -> NDArray[np.int64]:
        """For each line, the sum of the values of its page's later lines."""
        sums = np.cumsum(values, dtype=np.int64)
        return np.asarray(sums[self.lines.offsets[self.owners + 1] - 1] - sums)

    def _before(self, values: NDArray[np.int64] | NDArray[np.bool_]) -> NDArray[np.int64]:
        return np.asarray(self.lines.sum_by_text(values)[self.owners] - self._after(values) - values)

    def _known_phrases(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The lines that the lists name, and those of them that begin a tail of links."""
        known, tails = np.zeros((2, len(self.owners)), bool)
        is_prose_line = (self.lines.flags & SENTENCE != 0) & (self.sizes > _PASSAGE_BYTES) & (self.from_end > 0)
        chosen = np.flatnonzero(self.is_prose & (self.sizes <= _PHRASE_BYTES) & ~is_prose_line)
        for marks, headings in ((known, ("lines", "tails")), (tails, ("tails",))):
            marks[chosen := self._matching(chosen, _whole_line(headings))] = True
        return known, tails

    def _matching(self, chosen: NDArray[np.int64], pattern: str) -> NDArray[np.int64]:
        strings = self.lines.strings(self.lines.starts[chosen], self.lines.ends[chosen])
        return np.asarray(chosen[pc.match_substring_regex(strings, pattern).to_numpy(zero_copy_only=False)])

    def _in_body(self, repeats: NDArray[np.bool_], keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """The repeated lines that are the text's own form: headings, speakers, clauses and ingredients.

        They stand between the page's own sentences, where furniture seldom does, apart from dates, links and appeals.
        """
        is_sentence = (self.lines.flags & SENTENCE != 0) & (self.sizes > _TAG_BYTES)
        own = ~repeats & (is_sentence | (self.sizes > SHORT_LINE_BYTES))
        inner, (form, furniture) = repeats & self._between(own), np.zeros((2, len(repeats)), bool)
        furniture[self._matching(np.flatnonzero(inner), _whole_line(("inner",)))] = True
        may_be_item = (self.sizes <= SHORT_LINE_BYTES) & ((self.lines.data[self.lines.starts] | 32) - ord("a") >= 26)
        form[self._matching(np.flatnonzero(may_be_item), _QUANTITY)] = True
        form &= (self.lines.sum_by_text(form) >= _MIN_QUANTITIES)[self.owners]
        # "Section 1" stands above the first sentence, but is like "Section 2" further down.
        key_in_page = keys + self.owners.astype(np.uint64)
        form[repeats] |= np.isin(key_in_page[repeats], key_in_page[inner & ~furniture])
        # A list's heading stands above it, and a section's text below its heading.
        beside = (np.roll(form & ~inner, -1) & (self.from_end > 0)) | (np.roll(form, 1) & (self.place > 0))
        return np.asarray(self._between(own | form | beside) & ~furniture)

    def _between(self, marks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The lines from each page's first mark to its last."""
        return np.asarray((self._before(marks) + marks > 0) & (self._after(marks) + marks > 0))

    def _tags(self, removed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Short lines above the title, where the title is the last line above boilerplate at the top of a page."""
        is_sentence = ~removed & (self.lines.flags & SENTENCE != 0) & (self.sizes > _TAG_BYTES)
        at_top = (self._before(is_sentence) < 2) & (4 * self._before(self.sizes) < self.page_sizes[self.owners])
        above = ~removed & (self._after(removed & at_top & (self.lines.flags & SENTENCE == 0)) > 0)
        is_tag = (
            (self.sizes <= _TAG_BYTES)
            & (self.lines.flags & SENTENCE == 0)
            & (self._before(self.sizes > _TAG_BYTES) == 0)
        )
        return np.asarray(self.is_prose & above & is_tag & (self._after(above) > 0))

    def _links(self, tails: NDArray[np.bool_], removed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """What follows "Related posts" or the like, if it is a small part of the page and has no paragraph."""
        left = self.sizes * ~removed
        is_last = (self._after(left > SHORT_LINE_BYTES) == 0) & (self._after(left > 0) <= _MAX_LINKS)
        is_last &= 2 * self._after(left) < self._before(left)
        return np.asarray(self.is_prose & (self._before(tails & is_last) > 0))

    def _repeated_passages(self, repeated: Repeated, removed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """A page that is mostly such passages is a near-copy, and is left whole for dedup."""
        chosen, keys = self._passages()
        found, first_pages = repeated.find(keys)
        copies = np.zeros(len(removed), bool)
        copies[chosen[found & (first_pages != self.hashes[self.owners[chosen]])]] = True
        copied, left = (self.lines.sum_by_text(self.sizes * ~removed * each) for each in (copies, True))
        return np.asarray(copies & (2 * copied < left)[self.owners])

    def _cut(self, removed: NDArray[np.bool_], keys: NDArray[np.uint64], repeated: Repeated) -> Removal:
        lines, kept = self.lines, np.flatnonzero(~removed)
        owners = self.owners[kept]
        is_first, is_last = np.diff(owners, prepend=-1) != 0, np.diff(owners, append=-1) != 0
        last = kept[is_last]
        footers, sizes = self._footers(last)
        sizes *= repeated.find(footers)[0] & (self.page_sizes[self.owners[last]] > 2 * sizes.T).T
        sizes = sizes[:, :-1] * self.is_prose[last, None]
        footer, has_footer = sizes.max(1, initial=0), sizes.any(1)
        changed = lines.sum_by_text(removed) > 0
        changed[self.owners[last[has_footer]]] = True
        # A kept line takes the blank lines after it along. A page that changed is trimmed at both ends.
        starts, ends = lines.line_starts[kept], np.append(lines.line_starts[1:], 0)[kept]
        ends[is_last] = lines.ends[last] - footer
        starts[is_first & ~changed[owners]] = lines.bounds[owners[is_first & ~changed[owners]]]
        ends[is_last & ~changed[owners]] = lines.bounds[owners[is_last & ~changed[owners]] + 1]
        offsets = np.concatenate([[0], np.cumsum(ends - starts)])[np.searchsorted(kept, lines.offsets)]
        buffers = [None, pa.py_buffer(offsets.astype(np.int32)), lines.strings(starts, ends).buffers()[2]]
        gone, glued = np.flatnonzero(removed), last[has_footer]
        spans = [(lines.starts[gone], lines.ends[gone]), (lines.ends[glued] - footer[has_footer], lines.ends[glued])]
        return Removal(
            pa.Array.from_buffers(pa.string(), len(changed), buffers),
            self.owners[np.concatenate([gone, glued])],
            pa.concat_arrays([lines.strings(*span) for span in spans]),
            np.concatenate([keys[gone], footers[has_footer, sizes[has_footer].argmax(1)]]),
        )


def thinned(pages: pa.Table) -> pa.Table:
    """The sample of these pages: some of each site, for its lines, and some of all, for passages."""
    sites, hashes = pages["site"].to_numpy(), pages["page"].to_numpy()
    order = np.lexsort((hashes, sites))
    sites, hashes = sites[order], hashes[order]
    new = np.concatenate([[True], (sites[1:] != sites[:-1]) | (hashes[1:] != hashes[:-1])])[: len(order)]
    order, sites, hashes = order[new], sites[new], hashes[new]
    by_hash = np.argsort(hashes, kind="stable")
    few = (np.arange(len(sites)) - np.searchsorted(sites, sites) < _PAGES_A_SITE)[by_hash]
    wanted = (few & (np.cumsum(few) <= _PAGES_OF_SITES)) | (np.arange(len(few)) < _PAGES_OF_ANY_SITE)
    return pages.take(order[by_hash[wanted]])


def learn_repeated(pages: pa.Table, settings: Boilerplate) -> Repeated:
    """Finds the keys that stand on enough of a thinned sample's original pages."""
    pages = pages.combine_chunks()
    keys, sizes = pc.list_flatten(pages["keys"]).to_numpy(), pc.list_flatten(pages["sizes"]).to_numpy()
    owners = pc.list_parent_indices(pages["keys"]).to_numpy()
    slots = (keys >> np.uint64(42)).astype(np.int64)  # most keys stand once, and need not be sorted
    often = np.flatnonzero(np.bincount(slots)[slots] >= settings.min_pages)
    order = often[np.argsort(keys[often], kind="stable")]
    keys, sizes, owners = keys[order], sizes[order], owners[order]
    is_new = np.diff(keys, prepend=~keys[:1]) != 0
    groups, votes = np.cumsum(is_new) - 1, is_new | (np.diff(owners, prepend=-1) != 0)  # one vote a page
    needed = _votes_needed(pages["site"].to_numpy(), owners, (keys & _KIND).astype(np.int64), settings)
    common = np.bincount(groups, votes)[groups] >= needed
    votes &= _is_original(pages["size"].to_numpy(), owners, sizes * common, keys & _KIND)[owners]
    wanted = votes & (np.bincount(groups, votes)[groups] >= needed)
    repeated, first = np.unique(keys[wanted], return_index=True)
    return Repeated(repeated, pages["page"].to_numpy()[owners[wanted][first]])


def _is_original(
    sizes: NDArray[np.int64], owners: NDArray[np.int64], shared: NDArray[np.int64], kinds: NDArray[np.uint64]
) -> NDArray[np.bool_]:
    """A page with little text of its own, or less than it shares in whole paragraphs, is a near-copy.

    It shows that an article repeats rather than a template, so it has no vote, and dedup will keep one copy.
    """
    original = np.ones(len(sizes), bool)
    for kind in (_LINE, _FOOTER, _PASSAGE):
        own = sizes - np.bincount(owners, shared * (kinds == kind), len(sizes))
        paragraphs = np.bincount(owners, shared * (kinds == kind) * (shared > _PARAGRAPH_BYTES), len(sizes))
        original &= own >= np.maximum(_MIN_OWN_SHARE * sizes, paragraphs)
    return original


def _votes_needed(
    sites: NDArray[np.uint64], owners: NDArray[np.int64], kinds: NDArray[np.int64], settings: Boilerplate
) -> NDArray[np.float64]:
    _, site_of_page, counts = np.unique(sites, return_inverse=True, return_counts=True)
    pages = counts[site_of_page][owners]
    shares = settings.min_share * np.array([1, 0.5, 0.5, 0])[kinds]
    strict = np.maximum(_WITHOUT_URL[kinds, 0], _WITHOUT_URL[kinds, 1] * pages) * (sites & _HAS_URL == 0)[owners]
    return np.asarray(np.maximum(np.maximum(settings.min_pages, shares * pages), strict))


def _sites(documents: pa.Table) -> NDArray[np.uint64]:
    """A hash of each document's host, or of its source if it has none."""
    found = pc.extract_regex(documents["url"], r"(?i)^https?://(?:www\.)?(?P<host>[^/?#]+)")
    hosts = pc.utf8_lower(pc.struct_field(found, "host"))
    names = pc.coalesce(hosts, documents["source"], "").combine_chunks().dictionary_encode()
    hashes = np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names.dictionary.to_pylist()], np.uint64)
    has_url = hosts.is_valid().to_numpy(zero_copy_only=False)
    sites: NDArray[np.uint64] = hashes[names.indices.to_numpy()] & ~_HAS_URL | has_url
    return sites


@functools.cache
def _whole_line(headings: Sequence[str]) -> str:
    return f"(?i)^(?:{'|'.join(line for heading in headings for line in word_list('boilerplate')[heading])})$"


@functools.cache
def script_notices() -> "regex.Pattern[str]":
    """Matches what a page's scripts leave inside an article."""
    return regex.compile(f"(?im) ?(?:{'|'.join(word_list('boilerplate')['scripts'])})")
