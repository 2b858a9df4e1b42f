import base64
import random
import sysconfig
from pathlib import Path

import pytest

from mallam.errors import UserError

from .samples import CODE, PROSE, article, cleaned, reasons

JUNK = [
    ("empty", " \n\u200b\t"),
    ("too_short", "Tiada konten"),
    ("garbled", "Berita " + "\ufffd\ufffda " * 20),
    ("symbols", "jual >>> $$$ *** beli !!! ### murah @@@ ~~~ |||"),
    ("few_letters", "Jadual " + " ".join(str(7919 * number) for number in range(50))),
    ("long_words", "data imej " + base64.b16encode(random.Random(0).randbytes(300)).decode()),
    ("repeated_lines", "Klik di sini\n" * 20 + "Tamat"),
    ("repeated_phrases", "beli sekarang murah " * 50),
]


@pytest.mark.parametrize(("rule", "text"), JUNK)
def test_junk_is_dropped_by_its_rule(rule, text):
    assert reasons([PROSE["ms"], text, PROSE["zh"]]) == {1: rule}


def test_a_drop_names_the_value_and_the_limit():
    details = cleaned(["Tiada konten", "a b c " + "#" * 9]).dropped["detail"].to_pylist()
    assert details == ["2, and min_words is 3", "0.75, and max_symbols is 0.5"]


@pytest.mark.parametrize("language", PROSE)
def test_every_script_is_kept_once_and_dropped_when_it_loops(language):
    text = PROSE[language]
    assert reasons([text, f"{text} " * 12, f"{text}\n" * 12, text]) == {1: "repeated_phrases", 2: "repeated_lines"}


def test_vowel_marks_are_not_symbols():
    assert reasons(["ذَهَبَ الوَلَدُ إِلَى المَدْرَسَةِ مُبَكِّرًا", PROSE["ta"]], profiles={"prose": {"max_symbols": 0.03}}) == {}


def test_a_long_text_without_spaces_is_not_repetitive():
    words = ["ชาวบ้าน", "รวมตัวกัน", "หลังจาก", "ประธาน", "ช่วยเหลือ", "วันจันทร์", "เสียหาย", "กล่าวว่า", "เพราะ", "หลายหลัง"]
    assert reasons(["".join(random.Random(0).choices(words, k=1000))]) == {}


def test_the_forum_profile_keeps_short_replies_and_quotes():
    posts = ["up", "setuju 👍👍👍👍👍👍👍👍👍 !!", "".join(f"{article(0)}\nBalasan {number}\n" for number in range(4))]
    assert set(reasons(posts)) == {0, 1, 2}
    assert reasons(posts, profile="forum") == {}


def test_real_code_is_kept_whole_and_minified_code_is_not():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    modules = [path.read_text().replace("\f", "") for path in paths]
    assert cleaned(modules, profile="code", redact=[]).kept["text"].to_pylist() == modules
    minified = ";".join(f"var a{number}=b({number})" for number in range(300))
    assert reasons([CODE, minified], profile="code") == {1: "long_lines"}


def test_one_limit_changes_and_the_profile_keeps_its_others():
    profiles = {"forum": {"max_words": 10}}
    assert reasons(["up", PROSE["ms"]], profile="forum", profiles=profiles) == {1: "too_long"}
    assert reasons(["up"], skip=["too_short"]) == {}


def test_a_misspelt_rule_is_refused():
    with pytest.raises(UserError, match="Did you mean 'too_short'"):
        cleaned(["up"], skip=["to_short"])


def test_the_tally_counts_each_document_once_by_script():
    tally = cleaned([PROSE["ms"] + "\0", "ya", PROSE["ta"], "சரி", "404 Not Found"]).tally
    counts = {script: {rule: entry[0] for rule, entry in rules.items()} for script, rules in tally.outcomes.items()}
    assert counts == {"Latin": {"kept": 1, "too_short": 1, "error_page": 1}, "Tamil": {"kept": 1, "too_short": 1}}
    assert tally.changes == {"Latin": {"controls": [1, 1]}}
    assert tally.languages == {"ms": 1, "ta": 1}
