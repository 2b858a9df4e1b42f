"""Names the language of a text: by samples, by its script, by word lists, and by CLD2 where those leave it open."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mallam.languages import CODE, JAWI, UNKNOWN, detect, detectable, label_of

from .measuring import NUMBER, SCRIPTS, WORD, Lexicon, Measures, hashed, word_list

Guess: TypeAlias = tuple[str, ...]
"""A text's language, then any others that it mixes in or may be. A keep-list needs to hold only one."""
WordCounts: TypeAlias = dict[int, int]
"""How often each of a language's frequent words occurs in a million, by its hash."""

_STRANGER = (UNKNOWN, "clearly none of the well-known languages")
_ONE_LANGUAGE = {"Tamil": "ta", "Thai": "th", "Lao": "lo", "Khmer": "km", "Hangul": "ko"}
_WELL_KNOWN = {"ms", "id", "en", "zh", "ja", "ar", JAWI, *_ONE_LANGUAGE.values()}
_HUNCHES = ("en", "zh", "ta", "ar")
# CLD2 gives these labels to the language's own text, even with a hint.
_MISTAKEN_FOR = {"ks": ("ur", "hi", "bh")}
_CLD2_CHARACTERS = 1500
# Function words make a third or more of running text. A tenth can be a neighbouring language's.
_SURE_SHARE, _LIKELY_SHARE, _TAUGHT_SHARE, _STRANGER_SHARE = 0.22, 0.12, 0.08, 0.05
_FEW_WORDS, _MANY_WORDS = 12, 20
# In the weights of the Malay and Indonesian lists, where one telling word is 5.
_CLD2_VOTES, _SURE_MARGIN = {"ms": 1.5, "id": -1.5}, 5
_PROFILE_WORDS, _FUNCTION_WORDS, _RAREST = 1000, 20, 50


class Evidence(NamedTuple):
    script: int
    words: int
    jawi_letters: int
    persian_letters: int
    kana_share: float
    malay_points: int
    indonesian_points: int
    different_words: int
    """Of the Malay and English function words."""
    malayic_words: int
    english_words: int
    jawi_words: int
    arabic_words: int
    core_words: int
    telling_words: int


@functools.cache
def function_words(name: str) -> dict[int, int]:
    """A built-in list: `ms-id`, `en`, `ms-Arab` or `ar`."""
    return hashed(word_list(name)["1"])


@functools.cache
def _telling_words(name: str) -> dict[int, int]:
    words: dict[int, int] = {}
    for ending in ("nya", ""):
        for weight, lines in word_list(name).items():
            words |= hashed([word + ending for word in " ".join(lines).split()], int(weight))
    return words


@functools.cache
def _built_in() -> Lexicon:
    """In the order of the last fields of Evidence."""
    malay, indonesian = _telling_words("ms"), _telling_words("id")
    lists = [function_words(name) for name in ("ms-id", "en", JAWI, "ar")]
    core, telling = hashed(word_list("ms-id")["core"]), dict.fromkeys((malay | indonesian).keys() - lists[0].keys(), 1)
    return Lexicon([malay, indonesian, lists[0] | lists[1], *lists, core, telling])


def identify(texts: pa.Array, measures: Measures) -> list[Guess]:
    """A guess for each text, without the languages that were taught."""
    every, distinct = _built_in().scores(measures)
    letters = (measures.jawi_letters, measures.persian_letters, _kana_shares(texts, measures))
    columns: tuple[Any, ...] = (measures.script, measures.words, *letters, *distinct.T[:3], *every.T[3:])
    is_plain, margin = _plainly_malayic(Evidence(*columns))
    guesses: list[Guess] = [("ms",) if is_malay else ("id",) for is_malay in (margin >= 0).tolist()]
    rows = np.flatnonzero(~is_plain)
    for row, *fields in zip(rows.tolist(), *(column[rows].tolist() for column in columns), strict=True):
        evidence, cld2 = Evidence(*fields), functools.cache(functools.partial(_ask_cld2, texts, row))
        guess = _guess(evidence, cld2)
        guesses[row] = _unsure(evidence, cld2(insist=True)) if guess == (UNKNOWN,) else guess
    return guesses


def _plainly_malayic(columns: Any) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """A shortcut, over Evidence of arrays, for the texts that `_guess` would call Malay or Indonesian at once."""
    margin = columns.malay_points - columns.indonesian_points
    is_plain = (columns.script == SCRIPTS.index("Latin")) & (abs(margin) >= 1.5 * _SURE_MARGIN)
    is_plain &= (columns.malayic_words >= _SURE_SHARE * columns.words) & (columns.different_words >= 6)
    return is_plain & (3 * columns.english_words < columns.malayic_words), margin


def word_counts(hashes: NDArray[np.uint64]) -> WordCounts:
    """The profile of a language, from the words of its sample."""
    words, counts = np.unique(hashes[hashes & NUMBER == 0] & WORD, return_counts=True)
    top = np.argsort(-counts, kind="stable")[:_PROFILE_WORDS]
    return dict(zip(words[top].tolist(), (counts[top] * 1_000_000 // counts.sum()).tolist(), strict=True))


class Taught:
    """Tells taught languages from each other and from their neighbours, by naive Bayes over frequent words."""

    def __init__(
        self, samples: Mapping[str, WordCounts], neighbours: Sequence[WordCounts], words: Mapping[str, Sequence[str]]
    ) -> None:
        self._sampled, self._listed = list(samples), list(map(label_of, words))
        self._lists = Lexicon([hashed(each) for each in words.values()])
        profiles = [*samples.values(), *neighbours]
        self._odds = Lexicon([{key: round(4 * math.log(1 + n / _RAREST)) for key, n in p.items()} for p in profiles])
        built_in = [function_words(name) for name in ("ms-id", "en")]
        frequent = [dict(list(sample.items())[: 5 * _FUNCTION_WORDS]) for sample in samples.values()]
        self._usual = np.array([sum(each.values()) / 1e6 for each in frequent])
        # For each sample: its frequent words, those of them that are its own, and the built-in ones that it lacks.
        columns = [dict.fromkeys(each, 1) for each in frequent]
        known = {*built_in[0], *built_in[1], *_telling_words("ms"), *_telling_words("id")}
        columns += [{key: 1 for key in sample if key not in known} for sample in samples.values()]
        columns += [
            {key: 1 for key in (*built_in[0], *built_in[1]) if sample.get(key, 0) < 10 * _RAREST}
            for sample in samples.values()
        ]
        self._shares = Lexicon(columns)

    def relabel(self, guesses: list[Guess], measures: Measures) -> None:
        if self._sampled:
            self._by_samples(guesses, measures)
        if self._listed:
            counts = self._lists.scores(measures)[0]
            for row in np.flatnonzero(counts.max(1) >= np.maximum(2, _TAUGHT_SHARE * measures.words)).tolist():
                guesses[row] = (self._listed[counts[row].argmax()],)

    def fit(self, measures: Measures) -> NDArray[np.float64]:
        """For each text, how many of a sample's frequent words it has, as a share of that sample's own rate."""
        frequent = self._shares.scores(measures)[0][:, : len(self._sampled)]
        return np.asarray((frequent / self._usual).max(1) / measures.words.clip(1))

    def _by_samples(self, guesses: list[Guess], measures: Measures) -> None:
        odds, taught = self._odds.scores(measures)[0], len(self._sampled)
        best, rows = odds[:, :taught].argmax(1), np.arange(len(guesses))
        every, distinct = (
            each.reshape(len(rows), 3, taught)[rows, :, best].T for each in self._shares.scores(measures)
        )
        fit = every[0] / self._usual[best] / measures.words.clip(1)
        # A few short words may be any language's, however often they occur.
        likely = (
            (odds.argmax(1) < taught)
            & (distinct[1] > distinct[2])
            & (distinct[0] >= np.minimum(measures.words // 8, 5))
        )
        for row in np.flatnonzero(likely & (fit >= 0.15)).tolist():
            code = self._sampled[best[row]]
            if fit[row] >= 0.3:
                guesses[row] = (code,)
            else:
                guesses[row] = (guesses[row][0], code, *guesses[row][1:])


def learn_neighbours(
    samples: Mapping[str, WordCounts], guesses: Sequence[Guess], measures: Measures
) -> list[WordCounts]:
    """Profiles of the corpus's other languages, each from the texts of one label that are least like any sample.

    Such texts may still be a taught language on another subject. They are not if they lack its commonest words.
    """
    fit, labels = Taught(samples, [], {}).fit(measures), np.array([guess[0] for guess in guesses])
    neighbours = []
    for label in sorted(set(labels.tolist()) - {UNKNOWN, "ms", "id", "en"}):  # these three have built-in lists
        rows = np.flatnonzero((labels == label) & (measures.words >= _MANY_WORDS))
        rows = rows[np.argsort(fit[rows], kind="stable")]
        for part in (rows, rows[: len(rows) // 2], rows[: len(rows) // 4]):
            if measures.words[part].sum() >= 500:
                profile = word_counts(np.concatenate([measures.of(row) for row in part]))
                if all(_lacked_share(sample, profile) > 0.15 for sample in samples.values()):
                    neighbours.append(profile)
                    break
    return neighbours


def _lacked_share(sample: WordCounts, other: WordCounts) -> float:
    commonest = list(sample.items())[:_FUNCTION_WORDS]
    return sum(n for key, n in commonest if 30 * other.get(key, 0) < n) / sum(n for _, n in commonest)


class KeepList:
    """Decides whether a text is clearly in none of a source's languages."""

    def __init__(self, codes: Sequence[str], taught: Collection[str], main: tuple[str, int] | None) -> None:
        """`main` is the commonest label and script of the source."""
        self.codes = {label_of(code) for code in codes}
        self._wanted = {CODE, *self.codes, *(other for code in self.codes for other in _MISTAKEN_FOR.get(code, ()))}
        self._unsure = sorted(self.codes - _WELL_KNOWN - {*taught, CODE})
        self._unrecognised = any(code not in detectable() and code != UNKNOWN for code in self._unsure)
        self._main = main

    def keeps(self, guess: Guess, script: int, texts: pa.Array, row: int) -> bool:
        if not self._wanted.isdisjoint(guess) or (UNKNOWN in guess and (self._unsure or _STRANGER[1] not in guess)):
            return True
        if self._unrecognised:  # any label may be its own, but for English and for other scripts
            label, main_script = self._main or (guess[0], script)
            return script == main_script and (guess[0] != "en" or label == "en")
        hints = (code for code in self._unsure if code != UNKNOWN and guess[0] not in _WELL_KNOWN)
        return any(detect(texts[row].as_py()[:_CLD2_CHARACTERS], hint=code) in (code, UNKNOWN) for code in hints)


def _kana_shares(texts: pa.Array, measures: Measures) -> NDArray[np.float64]:
    """Some katakana without any hiragana is a name that Mandarin quotes, and does not count."""
    shares: NDArray[np.float64] = measures.kana_letters / measures.letters.clip(1)
    rows = np.flatnonzero((shares > 0) & (shares < 0.4))
    shares[rows] *= pc.match_substring_regex(texts.take(rows), r"\p{Hiragana}").to_numpy(zero_copy_only=False)
    return shares


def _ask_cld2(texts: pa.Array, row: int, insist: bool = False) -> str:
    return detect(texts[row].as_py()[:_CLD2_CHARACTERS], insist=insist)


def _unsure(evidence: Evidence, hunch: str) -> Guess:
    """CLD2's hunch about a short text is believed only for a common language, and never drops the text."""
    if evidence.words < _FEW_WORDS or SCRIPTS[evidence.script] != "Latin":
        may_be_jawi = hunch == "ar" and evidence.jawi_letters + evidence.jawi_words > evidence.arabic_words
        if hunch in ("ms", "id"):
            return (*_malay_or_indonesian(evidence, lambda: hunch), UNKNOWN)
        if hunch in _HUNCHES and not may_be_jawi:
            return hunch, UNKNOWN
    elif hunch in ("ms", "id") and _has_malay_words(evidence):
        return (*_malay_or_indonesian(evidence, lambda: hunch), UNKNOWN)
    known = max(evidence.malayic_words, evidence.english_words, evidence.jawi_words + evidence.arabic_words)
    is_odd = known < _STRANGER_SHARE * evidence.words or (evidence.different_words < 3 and hunch not in _WELL_KNOWN)
    if evidence.words >= _MANY_WORDS and is_odd:
        return (UNKNOWN, hunch, *_STRANGER[1:]) if hunch in ("ms", "id", "en") else _STRANGER
    return (UNKNOWN,)


def _guess(evidence: Evidence, cld2: Callable[[], str]) -> Guess:
    """CLD2 is slower than all the rest, so it is asked only where the evidence is not enough."""
    script = SCRIPTS[evidence.script]
    if script == "Latin":
        return _latin(evidence, cld2)
    # A Malay article may quote more scripture than it has words of its own.
    has_malay = evidence.malayic_words >= max(4, 0.05 * evidence.words)
    return _by_script(script, evidence, cld2) + ("ms",) * has_malay


def _by_script(script: str, evidence: Evidence, cld2: Callable[[], str]) -> Guess:
    if script == "Arabic":
        return _arabic(evidence, cld2)
    if script == "Han":
        return ("ja",) if evidence.kana_share > 0.15 else ("zh",)
    return (_ONE_LANGUAGE.get(script) or cld2(),)


def _latin(evidence: Evidence, cld2: Callable[[], str]) -> Guess:
    malayic, english = evidence.malayic_words, evidence.english_words
    known, other = malayic + english, None
    is_varied = evidence.different_words >= min(1 + evidence.words // _FEW_WORDS, 6)
    if known < max(4, _SURE_SHARE * evidence.words) or not is_varied:
        other = cld2()
        likely = known >= max(1, _LIKELY_SHARE * evidence.words) and is_varied
        if other not in ("ms", "id") and not (likely and other in (UNKNOWN, "en")):
            if other == "en" and evidence.words >= _FEW_WORDS and not is_varied:
                return (UNKNOWN,)
            # CLD2 takes short slang for all sorts of things.
            return (other, "ms") if malayic >= max(2, _SURE_SHARE * evidence.words) and is_varied else (other,)
    if malayic < 0.3 * known and other not in ("ms", "id"):
        return ("en", "ms") if malayic >= max(2, 0.1 * known) else ("en",)
    if other == "en" and malayic == 1:  # a name, or a word that both languages have, such as "pun"
        return ("en", "ms", "id")
    if other and not _has_malay_words(evidence):
        return ("en", "ms") if other == "en" else (UNKNOWN,)
    return _malay_or_indonesian(evidence, cld2) + ("en",) * (english >= max(2, 0.3 * known))


def _has_malay_words(evidence: Evidence) -> bool:
    """CLD2 calls Indonesian whatever is like it. Its neighbours have few of its commonest words."""
    listed = evidence.malayic_words + evidence.telling_words
    has_core = evidence.core_words >= 0.025 * evidence.words
    return evidence.words < _FEW_WORDS or listed >= (0.27 if has_core else 0.35) * evidence.words - 3


def _malay_or_indonesian(evidence: Evidence, cld2: Callable[[], str]) -> Guess:
    margin: float = evidence.malay_points - evidence.indonesian_points
    if abs(margin) < 1.5 * _SURE_MARGIN:
        margin += _CLD2_VOTES.get(cld2(), 0)
    guess = ("ms", "id") if margin >= 0 else ("id", "ms")
    return guess[:1] if abs(margin) >= _SURE_MARGIN else guess


def _arabic(evidence: Evidence, cld2: Callable[[], str]) -> Guess:
    """Jawi quotes much Arabic, while Arabic has only the odd ڤ for a foreign v."""
    jawi = evidence.jawi_words + evidence.jawi_letters
    if jawi > max(evidence.arabic_words, 2 * evidence.persian_letters, 0.1 * evidence.words):
        if evidence.words >= _MANY_WORDS and evidence.jawi_words + evidence.arabic_words < 0.08 * evidence.words:
            return UNKNOWN, JAWI  # Acehnese and Minangkabau are written with the same letters
        # Arabic spells some foreign names as Jawi spells a word: Harry is "hari".
        return ("ar", JAWI) if jawi == 1 and cld2() == "ar" else (JAWI,)
    if evidence.arabic_words > max(evidence.persian_letters, 0.08 * evidence.words):
        return ("ar", JAWI) if jawi > max(2, 0.1 * evidence.words) else ("ar",)
    return (cld2(),)
