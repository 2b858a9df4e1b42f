"""Finds the lines that repeat across a site's pages, from a sample of them, and removes those lines.

The sample is the pages with the lowest hashes. It is therefore the same however the documents are cut into
parts, its size is bounded, and exact copies of a page count once.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from mallam.config.data import Boilerplate

from .lines import CODE_LIKE, HAS_LETTER, LABEL, STRUCTURE, Lines, split_lines, sum_by_text

_PAGES_A_SITE, _PAGES_IN_ALL = 400, 40_000
_LINES_AT_EACH_END = 100
_MIN_OWN_SHARE, _PARAGRAPH_BYTES = 0.1, 150
_CODE_SHARE = 0.2
# Documents without an address may come from anywhere, so more is asked of them.
_PAGES_WITHOUT_URL, _SHARE_WITHOUT_URL = 50, 0.3
_HAS_URL = np.uint64(1)  # the lowest bit of a site's hash
_SAMPLE = pa.schema(
    {
        "site": pa.uint64(),
        "page": pa.uint64(),
        "size": pa.int64(),
        "keys": pa.large_list(pa.uint64()),
        "sizes": pa.large_list(pa.int32()),
    }
)
_BLANK_START = re.compile(rb"\A\s*\n")


def sample_pages(documents: pa.Table) -> pa.Table:
    """A row for each sampled page: its site, its hash, its size, and the keys and sizes of its lines."""
    sites, lines, keys, removable = _keyed_lines(documents)
    place = np.arange(len(keys)) - lines.offsets[lines.owners]
    from_end = np.diff(lines.offsets)[lines.owners] - place
    chosen = removable & ((place < _LINES_AT_EACH_END) | (from_end <= _LINES_AT_EACH_END))
    offsets = np.concatenate([[0], np.cumsum(sum_by_text(chosen, lines.offsets))])
    pages = np.zeros(len(sites), np.uint64)
    np.add.at(pages, lines.owners, keys * (2 * place + 1).astype(np.uint64))
    columns = {
        "site": sites,
        "page": pages,
        "size": sum_by_text(lines.sizes, lines.offsets),
        "keys": pa.LargeListArray.from_arrays(offsets, keys[chosen]),
        "sizes": pa.LargeListArray.from_arrays(offsets, lines.sizes[chosen].astype(np.int32)),
    }
    return _thinned(pa.table(columns, schema=_SAMPLE))


def merged(samples: Iterable[pa.Table]) -> pa.Table:
    """The sample that the samples' documents would have given together."""
    pending = [_SAMPLE.empty_table()]
    for sample in samples:
        pending.append(sample)
        if sum(map(len, pending)) > 1.5 * _PAGES_IN_ALL:
            pending = [_thinned(pa.concat_tables(pending))]
    return _thinned(pa.concat_tables(pending))


def repeated_lines(samples: Iterable[pa.Table], settings: Boilerplate) -> NDArray[np.uint64]:
    """The sorted keys of the boilerplate lines."""
    pages = merged(samples)
    owners = pc.list_parent_indices(pages["keys"].combine_chunks()).to_numpy()
    keys, lines = np.unique(pc.list_flatten(pages["keys"]).to_numpy(), return_inverse=True)
    votes = np.unique(lines * len(pages) + owners)  # one for a line on a page, however often it stands there
    voted_lines, voters = np.divmod(votes, max(len(pages), 1))
    needed = np.zeros(len(keys))
    needed[lines] = _votes_needed(pages["site"].to_numpy(), settings)[owners]
    common = np.bincount(voted_lines, minlength=len(keys)) >= needed
    original = _is_original(pages, owners, common[lines])
    repeated: NDArray[np.uint64] = keys[np.bincount(voted_lines, original[voters], len(keys)) >= needed]
    return repeated


def without_boilerplate(documents: pa.Table, repeated: NDArray[np.uint64]) -> Iterator[tuple[int, str]]:
    """(row, what is left of its text) for each document that has some of the `repeated` lines."""
    if not len(repeated):
        return
    _, lines, keys, removable = _keyed_lines(documents)
    removable &= repeated[np.searchsorted(repeated, keys) % len(repeated)] == keys
    rows, first = np.unique(lines.owners[removable], return_index=True)
    texts = documents["text"].take(rows).cast(pa.large_binary()).to_pylist()
    for row, text, starts in zip(rows.tolist(), texts, np.split(lines.starts[removable], first[1:]), strict=False):
        yield row, _without_lines(text, starts.tolist())


def _without_lines(text: bytes, starts: list[int]) -> str:
    pieces, at = [], 0
    for start in starts:
        pieces.append(text[at:start])
        at = text.find(b"\n", start) + 1 or len(text)
    return _BLANK_START.sub(b"", b"".join([*pieces, text[at:]])).rstrip().decode()


def _keyed_lines(
    documents: pa.Table,
) -> tuple[NDArray[np.uint64], Lines, NDArray[np.uint64], NDArray[np.bool_]]:
    """Each document's site, the lines, each line's key within its site, and whether it may be removed."""
    sites, lines = _sites(documents), split_lines(documents["text"])
    owners, flags = lines.owners, lines.flags
    is_code = sum_by_text(flags & CODE_LIKE != 0, lines.offsets) > np.maximum(_CODE_SHARE * np.diff(lines.offsets), 2)
    is_page = ~is_code & documents["messages"].is_null().to_numpy(zero_copy_only=False)
    wanted = np.where(sites & _HAS_URL, HAS_LETTER, HAS_LETTER | LABEL)[owners]
    refused = np.where(sites & _HAS_URL, STRUCTURE, STRUCTURE | CODE_LIKE)[owners]
    return sites, lines, lines.hashes ^ sites[owners], is_page[owners] & (flags & (wanted | refused) == wanted)


def _sites(documents: pa.Table) -> NDArray[np.uint64]:
    """A hash of each document's host, or of its source if it has none."""
    found = pc.extract_regex(documents["url"], r"(?i)^https?://(?:www\.)?(?P<host>[^/?#]+)")
    hosts = pc.utf8_lower(pc.struct_field(found, "host"))
    names = pc.coalesce(hosts, documents["source"], "").combine_chunks().dictionary_encode()
    hashes = np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names.dictionary.to_pylist()], np.uint64)
    has_url = hosts.is_valid().to_numpy(zero_copy_only=False)
    sites: NDArray[np.uint64] = hashes[names.indices.to_numpy()] & ~_HAS_URL | has_url
    return sites


def _thinned(pages: pa.Table) -> pa.Table:
    sites, hashes = pages["site"].to_numpy(), pages["page"].to_numpy()
    order = np.lexsort((hashes, sites))
    sites, hashes = sites[order], hashes[order]
    new = np.concatenate([[True], (sites[1:] != sites[:-1]) | (hashes[1:] != hashes[:-1])])[: len(order)]
    order, sites, hashes = order[new], sites[new], hashes[new]
    few = np.arange(len(sites)) - np.searchsorted(sites, sites) < _PAGES_A_SITE
    return pages.take(order[few][np.argsort(hashes[few], kind="stable")[:_PAGES_IN_ALL]])


def _is_original(pages: pa.Table, owners: NDArray[np.int64], common: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A page with little text of its own, or less than it shares in whole paragraphs, is a near-copy.

    It shows that an article repeats rather than a template, so it has no vote, and dedup will keep one copy.
    """
    shared = pc.list_flatten(pages["sizes"]).to_numpy() * common
    size = pages["size"].to_numpy()
    own = size - np.bincount(owners, shared, len(pages))
    paragraphs = np.bincount(owners, shared * (shared > _PARAGRAPH_BYTES), len(pages))
    original: NDArray[np.bool_] = own >= np.maximum(_MIN_OWN_SHARE * size, paragraphs)
    return original


def _votes_needed(sites: NDArray[np.uint64], settings: Boilerplate) -> NDArray[np.float64]:
    _, site_of_page, counts = np.unique(sites, return_inverse=True, return_counts=True)
    pages = counts[site_of_page]
    needed = np.maximum(settings.min_pages, settings.min_share * pages)
    strict = np.maximum(needed, np.maximum(_PAGES_WITHOUT_URL, _SHARE_WITHOUT_URL * pages))
    return np.asarray(np.where(sites & _HAS_URL, needed, strict), np.float64)
