"""Scores documents by how far they are from the running text of their language, as the corpus itself shows it.

Five signals add up to a penalty. Two are about wording: stretches without any of the language's commonest words,
and unknown words. Three are about form: symbols, repeated phrases, and strings of names or a lack of sentences.
Slang and dialect differ in wording, chat logs and dictionaries in symbols too, and songs in repeats. Those three are
never enough to drop a text from an ordinary source.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from mallam.kernels import UNCOUNTED
from mallam.languages import UNKNOWN

from .languages import function_words
from .measuring import NUMBER, WORD, Measures, repeats

_COMMON_WORDS, _KNOWN_WORDS, _MIN_WORD_DOCUMENTS = 40, 3000, 3
_MIN_DOCUMENTS, _MIN_OWN_DOCUMENTS, _MAX_DOCUMENTS, _MIN_WORDS = 100, 30, 1000, 20
# The signals, each a count for each word: its unit of penalty, and the most that any text's usual rate can be.
_GAPS, _UNKNOWN, _NAMES, _COMMON, _SYMBOLS, _REPEATS, _STOPS = range(7)
_UNITS = np.array([0.05, 0.06, 0.06, np.inf, 0.03, 0.05, np.inf])
_HIGHEST_USUAL = np.array([0.3, 1, 0.1, 1, 0.2, 0.15, 0.05])
_USUAL_FORM = np.array([1, 1, 0.03, 1, 0.05, 0.05, 0])
_MAX_SIGNAL, _MAX_WORDING, _TITLE_WORDS = 7, 12, 20
# A short text is pulled towards a middling penalty, as if it had this many more words of such text.
_PRIOR_WORDS, _PRIOR_PENALTY, _HALVING_PENALTY = 10, 3, 10
_CLEAR_JUNK, _STRICTEST = 16.5, 5.5
# Above the first, wording, symbols and repeats count so little that their sum of 26 stays under _CLEAR_JUNK.
_UNUSUAL, _UNUSUAL_SLOPE = 13, 0.25
_JUNK_SHARES, _DOUBTFUL_SHARES = (0.06, 0.11), (0.12, 0.22)
_TOO_LONG_TO_BE_UNKNOWN = 50
_MALAYIC = ("ms", "id")
# A hash's top bits are its slot in a table, the next check it, and while learning the low ones number its text.
_SLOT, _CHECK, _TEXT_BITS = np.uint64(48), np.uint64(24), np.uint64(0xFFFFC)

Group = tuple[str, str]
"""A language and a source, or "" for the whole corpus."""


class Model(NamedTuple):
    """The running text of one language."""

    words: NDArray[np.uint64]
    """The hashes of its known words, the rarest first. The lowest bit marks the commonest."""
    gap: int
    """More words in a row than this without a common one are unusual."""
    usual: NDArray[np.float64]
    script: int


@dataclass(frozen=True)
class Scorer:
    models: dict[Group, Model] = field(default_factory=dict)
    main: dict[str, tuple[str, int]] = field(default_factory=dict)
    """Each source's commonest language and script."""
    strict: dict[str, float] = field(default_factory=dict)
    """The limit of each source that has shown much junk."""

    def limit(self, source: str) -> float:
        return self.strict.get(source, _quality(_CLEAR_JUNK).item())

    def scores(
        self, measures: Measures, labels: NDArray[np.str_], source: str, wanted: Collection[str] = ()
    ) -> NDArray[np.float64]:
        """The quality of each text of a source, from 0 to 1. `wanted` is the source's keep-list."""
        rows = np.arange(len(labels))
        is_noisy = source in self.strict
        return _quality(self.penalties(measures, rows, labels, source, is_noisy, wanted, lenient=not is_noisy))

    def penalties(
        self,
        measures: Measures,
        rows: NDArray[np.int64],
        labels: NDArray[np.str_],
        source: str,
        is_noisy: bool,
        wanted: Collection[str] = (),
        lenient: bool = False,
    ) -> NDArray[np.float64]:
        penalties = np.zeros(len(labels))
        main, main_script = self.main.get(source, (UNKNOWN, -1))
        for label in np.unique(labels[rows]).tolist():
            own = rows[labels[rows] == label]
            models = self._models(label, source)
            if not models:
                # A stray is junk in a noisy crawl. Elsewhere it is taken for good text, if its language has a name.
                may_be_junk = is_noisy | ((label == UNKNOWN) & (measures.words[own] >= _TOO_LONG_TO_BE_UNKNOWN))
                is_stray = (measures.script[own] == main_script) & may_be_junk & (label not in wanted)
                penalties[own] = _penalty(measures, own, None, False, lenient)
                own, label, models = own[is_stray], main, self._models(main, source)
            for number, model in enumerate(models):
                penalty = _penalty(measures, own, model, is_noisy and label in _MALAYIC, lenient)
                penalties[own] = np.minimum(penalty, penalties[own]) if number else penalty
                own = own[penalties[own] > _PRIOR_PENALTY]
        return penalties[rows]

    def _models(self, label: str, source: str) -> list[Model]:
        """A text may be like its language as a whole, or like its own source, as transcripts are."""
        return [self.models[group] for group in ((label, ""), (label, source)) if group in self.models]


def learn_scorer(
    measures: Measures, labels: NDArray[np.str_], sources: NDArray[np.str_], is_good: NDArray[np.bool_]
) -> Scorer:
    """Learns from a sample of the corpus, and from the texts that the user gave as good."""
    scorer, is_long = Scorer(), measures.words >= _MIN_WORDS
    by_source = {
        source: np.flatnonzero(~is_good & (sources == source)) for source in np.unique(sources[~is_good]).tolist()
    }
    for source, rows in by_source.items():
        label = _commonest(labels[rows], measures.words[rows])
        scorer.main[source] = label, _script(measures, rows[labels[rows] == label])
    for label in np.unique(labels).tolist():
        rows, good = (np.flatnonzero(is_long & (labels == label) & (is_good == each)) for each in (False, True))
        mains = [source for source, (main, _) in scorer.main.items() if main == label]
        enough = len(good) >= _MIN_OWN_DOCUMENTS or len(rows) >= (_MIN_OWN_DOCUMENTS if mains else _MIN_DOCUMENTS)
        if enough and label != UNKNOWN:  # which may be another language in each source
            scorer.models[label, ""] = _learn_model(measures, rows, good, label)
        for source in mains:
            own = rows[sources[rows] == source]
            if len(own) >= _MIN_OWN_DOCUMENTS and (len(own) < 0.8 * len(rows) or label == UNKNOWN):
                scorer.models[label, source] = _learn_model(measures, own, good[:0], label)
    for source, rows in by_source.items():
        if len(rows := rows[is_long[rows]]) >= _MIN_DOCUMENTS:
            _set_limit(
                scorer, source, *(scorer.penalties(measures, rows, labels, source, each) for each in (False, True))
            )
    return scorer


def _set_limit(scorer: Scorer, source: str, penalties: NDArray[np.float64], if_noisy: NDArray[np.float64]) -> None:
    """Where much is clear junk and much is doubtful, the doubtful is junk too. The limit then nears the best texts."""
    rest = if_noisy[if_noisy <= _CLEAR_JUNK]
    doubtful = np.count_nonzero(rest > _CLEAR_JUNK / 2) / max(len(rest), 1)
    noise = np.interp(np.mean(penalties > _CLEAR_JUNK), _JUNK_SHARES, (0, 1)) * np.interp(
        doubtful, _DOUBTFUL_SHARES, (0, 1)
    )
    if noise:
        strictest = np.clip(3 * np.quantile(if_noisy, 0.25), _STRICTEST, _CLEAR_JUNK)
        scorer.strict[source] = _quality(_CLEAR_JUNK + noise * (strictest - _CLEAR_JUNK)).item()


def _quality(penalty: float | NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.round(0.5 ** (np.asarray(penalty) / _HALVING_PENALTY), 3))


def _commonest(labels: NDArray[np.str_], weights: NDArray[np.int64]) -> str:
    kinds, which = np.unique(labels, return_inverse=True)
    return str(kinds[np.bincount(which, weights.clip(1, 200)).argmax()])


def _script(measures: Measures, rows: NDArray[np.int64]) -> int:
    return int(np.bincount(measures.script[rows]).argmax())


def _learn_model(measures: Measures, rows: NDArray[np.int64], good: NDArray[np.int64], label: str) -> Model:
    """From the good texts and the better half of the others, so that even half junk does not spoil it."""
    rows, script = rows[:_MAX_DOCUMENTS], _script(measures, np.concatenate([rows, good]))
    first = Model(
        _known_words(measures, good if len(good) >= _MIN_OWN_DOCUMENTS else rows, label), 0, _USUAL_FORM, script
    )
    better = rows[np.argsort(-_signals(measures, rows, first)[:, _COMMON], kind="stable")[: (len(rows) + 1) // 2]]
    better = np.concatenate([better, good])
    model = first._replace(words=_known_words(measures, better, label))
    common = np.median(_signals(measures, better, model)[:, _COMMON])
    model = model._replace(gap=round(2 / max(common, 0.05)))
    return model._replace(usual=np.minimum(np.median(_signals(measures, better, model), axis=0), _HIGHEST_USUAL))


def _known_words(measures: Measures, rows: NDArray[np.int64], label: str) -> NDArray[np.uint64]:
    """Words are ranked by the number of texts that have them. A common word is one that is so in lower case."""
    tagged = np.concatenate(
        [measures.of(row) & ~_TEXT_BITS | np.uint64(row << 2) & _TEXT_BITS for row in rows.tolist()]
    )
    tagged.sort()
    tagged = tagged[(np.diff(tagged, prepend=~tagged[:1]) != 0) & (tagged & NUMBER == 0)]
    words = tagged & ~_TEXT_BITS & WORD
    is_new = np.diff(words, prepend=~words[:1]) != 0
    groups, words = np.cumsum(is_new) - 1, words[is_new]
    counts, lower_counts = np.bincount(groups), np.bincount(groups, tagged & ~WORD == 0)
    words[np.argsort(-lower_counts, kind="stable")[:_COMMON_WORDS]] |= np.uint64(1)
    order = np.argsort(counts, kind="stable")[-_KNOWN_WORDS:]
    # The lists have the slang and the English that Malay and Indonesian mix in.
    listed = [*function_words("ms-id"), *function_words("en")] if label in _MALAYIC else []
    return np.concatenate(
        [words[order[counts[order] >= _MIN_WORD_DOCUMENTS]], np.array(listed, np.uint64) | np.uint64(1)]
    )


def _penalty(
    measures: Measures, rows: NDArray[np.int64], model: Model | None, spares_wording: bool, lenient: bool
) -> NDArray[np.float64]:
    signals, usual = _signals(measures, rows, model), model.usual if model else _USUAL_FORM
    excess = ((signals - usual) / _UNITS).clip(0)
    form = excess[:, [_SYMBOLS, _REPEATS, _NAMES]].clip(0, _MAX_SIGNAL).sum(1)
    wording = (excess[:, _GAPS] + excess[:, _UNKNOWN].clip(0, _MAX_SIGNAL)).clip(0, _MAX_WORDING)
    if usual[_STOPS] > 0.02:  # a transcript has no sentences either, but it has the common words
        form += _MAX_SIGNAL * (1 - 5 * signals[:, _STOPS] / usual[_STOPS]).clip(0) * (wording / _MAX_WORDING) ** 2
    if spares_wording:  # Malay's dialects and neighbours are wanted, even from a noisy crawl
        wording = np.minimum(wording, 2 * form)
    if lenient:
        unusual = wording + excess[:, [_SYMBOLS, _REPEATS]].clip(0, _MAX_SIGNAL).sum(1)
        form -= (1 - _UNUSUAL_SLOPE) * (unusual - _UNUSUAL).clip(0)
    words = measures.words[rows]
    return np.asarray(((wording + form) * words + _PRIOR_PENALTY * _PRIOR_WORDS) / (words + _PRIOR_WORDS))


def _signals(measures: Measures, rows: NDArray[np.int64], model: Model | None) -> NDArray[np.float64]:
    firsts, words = measures.first_word[rows], measures.words[rows]
    counts, table = np.zeros((len(rows), len(_UNITS)), np.int64), np.zeros(1 << 16, np.uint32)
    if model:  # of two words with one slot, the later and commoner wins
        one = np.uint64(1)
        table[model.words >> _SLOT] = (model.words >> _CHECK & ~one | model.words & one).astype(np.uint32)
    _count(measures.hashes, firsts, words, table, model.gap if model else 0, counts)
    # A title may recur.
    counts[:, _REPEATS] = repeats(measures.hashes, firsts, words, np.full(len(rows), 3)) - _TITLE_WORDS
    counts[:, _SYMBOLS], counts[:, _STOPS] = measures.symbols[rows], measures.stops[rows]
    return np.asarray(counts.clip(0) / words.clip(1)[:, None])


@njit(nogil=True, cache=True, **UNCOUNTED)
def _count(
    hashes: NDArray[np.uint64],
    firsts: NDArray[np.int64],
    words: NDArray[np.int64],
    table: NDArray[np.uint32],
    gap: int,
    out: NDArray[np.int64],
) -> None:
    for text in range(len(firsts)):
        since_common = capitals = gaps = unknown = names = commons = 0
        for word in hashes[firsts[text] : firsts[text] + words[text]]:
            entry, kind = np.int64(table[word >> _SLOT]), int(np.int64(word & np.uint64(3)))
            known = entry | 1 == np.int64(np.uint32(word >> _CHECK)) | 1
            common = int(np.int64(known & entry))
            since_common, capitals = (since_common + 1) * (1 - common), (capitals + 1) * (kind & 1)
            gaps, names, commons = gaps + (since_common > gap), names + (capitals > 1), commons + common
            unknown += (kind == 0) & (not known)
        out[text, _GAPS], out[text, _UNKNOWN], out[text, _NAMES], out[text, _COMMON] = gaps, unknown, names, commons
