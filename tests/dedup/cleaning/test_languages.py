import json
import random

import pytest

from mallam.dedup.cleaning.measuring import word_list
from mallam.errors import UserError
from mallam.languages import check_keep_list

from .samples import CODE, PROSE, cleaned, read_rows, reasons, write_rows

OTHERS = {
    "fa": "ساکنان روستا پس از فروکش کردن سیل در تالار گرد هم آمدند و رئیس شورا گفت که کمک‌ها روز دوشنبه پخش می‌شود.",
    "ur": "سیلاب اترنے کے بعد گاؤں کے لوگ ہال میں جمع ہوئے اور چیئرمین نے کہا کہ امداد پیر کو تقسیم کی جائے گی۔",
    "ja": "洪水が引いたあと、村の人々は公民館に集まりました。支援金は月曜日に配られるそうです。",
    "tl": "Nagtipon ang mga taga-nayon sa bulwagan matapos humupa ang baha. Ipamimigay ang tulong sa Lunes.",
    "nl": "De dorpelingen kwamen in de zaal bijeen nadat het water was gezakt. De hulp is er dan niet eerder.",
    "it": "Gli abitanti del paese si sono riuniti nella sala di quartiere dopo il ritiro delle acque di lunedì.",
}
INFORMAL = [
    "Weh korang, aku dah try that new cafe kat Bangsar, the coffee memang sedap gila but parking susah sikit lah.",
    "x tau la nk ckp mcm mane, sy dh penat sgt dgn keje ni, esok pn kena dtg awal jugak",
    "I think we should just tapau lah, the queue is so long and I tak larat to wait for them anymore.",
    "Meeting tu postpone to next week sebab boss tak approve the budget lagi.",
]


def labels(documents, **options):
    return cleaned(documents, **options).kept["lang"].to_pylist()


def test_each_document_gets_its_language():
    samples = PROSE | OTHERS
    assert labels(samples.values()) == list(samples)
    assert labels([CODE], profile="code") == ["code"]


def test_jawi_is_known_in_either_spelling_and_when_it_quotes_arabic():
    older = PROSE["ms-Arab"].replace("ک", "ك").replace("ݢ", "ڬ")
    loanword = PROSE["ar"] + " وعرض ڤيديو عن ذلك."
    assert labels([older, f"{PROSE['ms-Arab']} {PROSE['ar']}", loanword]) == ["ms-Arab", "ms-Arab", "ar"]


def test_a_keep_list_drops_other_languages_and_says_which():
    dropped = cleaned(
        [PROSE[name] for name in ("ms", "id", "ms-Arab", "ar", "en")], languages=["ms", "ms-Arab"]
    ).dropped
    assert dropped["lang"].to_pylist() == ["id", "ar", "en"]
    assert dropped["detail"][0].as_py() == "id, and languages is ms, ms-Arab"


def test_manglish_slang_and_long_quotations_pass_a_malay_keep_list():
    assert reasons([*INFORMAL, f"{PROSE['ar']} {PROSE['ar'][::-1]} {PROSE['ms']}"], languages=["ms"]) == {}
    assert labels(INFORMAL[:2]) == ["ms", "ms"]


def test_an_unknown_language_is_kept():
    assert labels(["ⴰⵣⵓⵍ ⴼⵍⵍⴰⵡⵏ ⴰⵢⵜⵎⴰ", "Xq zzv prrt"], languages=["ms"]) == ["und", "und"]


def test_a_language_can_be_taught():
    iban = "Bala orang rumah panjai nya begempuru ba ruai udah ai bah surut, lalu tuai rumah madah bantu deka diberi."
    words = {"iba": ["enggau", "nya", "ba", "udah", "deka", "iya", "enda", "bisi"]}
    assert labels([iban, PROSE["ms"], PROSE["id"]], language_words=words) == ["iba", "ms", "id"]
    check_keep_list("languages", ["iba", "ms-Arab", "yo", "th", "am"], words)


@pytest.mark.parametrize(("wrong", "right"), [("malay", "ms"), ("jawi", "ms-Arab"), ("ms-arab", "ms-Arab")])
def test_a_code_that_no_document_can_get_is_refused(wrong, right):
    with pytest.raises(UserError, match=f"Did you mean '{right}'"):
        check_keep_list("sources.news.languages", [wrong], {})


def test_an_inputs_own_label_is_not_lost():
    kept = cleaned([{"text": PROSE["ms"], "lang": label, "meta": '{"n":1}'} for label in ("zsm", "ms")]).kept
    assert [json.loads(meta) for meta in kept["meta"].to_pylist()] == [{"n": 1, "lang": "zsm"}, {"n": 1}]


def test_no_word_points_to_both_malay_and_indonesian():
    malay, indonesian = ({w for ls in word_list(name).values() for w in " ".join(ls).split()} for name in ("ms", "id"))
    assert not malay & indonesian


@pytest.mark.parametrize(
    ("label", "text"),
    [
        ("en", "Everyone likes me."),
        ("en", "Ya, for a few seconds my whole house was shaking."),
        ("ar", "وصل الأمير هاري صباح الأحد لحضور الحفل."),
        ("zh", "这款游戏在日本名为スーパーロボット，去年开始在中国发售，很受年轻人欢迎。"),
    ],
)
def test_brevity_or_a_foreign_name_does_not_hide_a_language(label, text):
    assert labels([text], languages=[label]) == [label]


def test_a_hunch_never_drops_a_text():
    assert labels(["Everyone likes me."], languages=["ta"]) == ["en"]


MINANG = [
    "Urang kampuang tu bakumpua di surau sasudah aia gadang surut",
    "Amak indak pai ka pasa karano ari ujan labek bana",
    "Anak nan ketek ko alah pandai mambaco jo manulih",
    "Inyo mangecek baso pitih tu untuak mambali bareh jo lauak",
    "Rumah gadang nan di ateh bukik tu alah lamo indak diuni urang",
    "Kami ka pai ka ladang bisuak pagi jo mamak",
]
EWE = "Amewo katã va kpe ta le dua me esi tsia mie vɔ, eye fia gblɔ be woana ga ame siwo ƒe xɔwo gbã la le Dzoɖagbe."
SERBIAN = "Stanovnici sela okupili su se u sali nakon što se voda povukla, a pomoć će biti podeljena u ponedeljak."


def minang(seed):
    return ". ".join(random.Random(seed).sample(MINANG, 3)) + "."


def test_a_stranger_is_unknown_and_a_keep_list_drops_it_when_that_is_clear():
    assert labels([EWE, minang(0)]) == ["und", "und"]
    assert reasons([EWE, OTHERS["nl"], PROSE["ms"]], languages=["ms"]) == {0: "language", 1: "language"}


def test_a_sample_teaches_a_language_and_tells_it_from_its_neighbour(cli, tmp_path):
    (sample := tmp_path / "minang.txt").write_text("\n".join(map(minang, range(40))))
    new = "Urang nan pai ka surau tu indak mambaok pitih, karano inyo alah mambali lauak jo bareh untuak anak."
    source = write_rows(tmp_path / "in.jsonl", [new, PROSE["id"], PROSE["ms"], PROSE["en"], EWE])
    out = tmp_path / "kept.jsonl"
    cli("clean", source, "--out", out, "--language-sample", f"min={sample}", "--language", "min", "--max-loss", 1)
    assert [(row["text"], row["lang"]) for row in read_rows(out)] == [(new, "min")]
    assert [row["lang"] for row in read_rows(tmp_path / "kept.dropped.jsonl")] == ["id", "ms", "en", "und"]


def test_a_sample_too_small_to_learn_from_is_refused(tmp_path):
    (sample := tmp_path / "minang.txt").write_text(MINANG[0])
    with pytest.raises(UserError, match=r"has only 6\d characters"):
        cleaned([EWE], language_samples={"min": sample})


@pytest.mark.parametrize(
    ("code", "text"), [("sr", SERBIAN), ("hr", SERBIAN), ("srp", SERBIAN), ("ewe", EWE), ("ee", EWE)]
)
def test_a_teams_own_code_keeps_its_text_and_drops_english(code, text):
    check_keep_list("languages", [code], {})
    assert reasons([text, text + " 2", PROSE["en"]], languages=[code]) == {2: "language"}


@pytest.mark.parametrize(
    ("code", "label"),
    [("msa", "ms"), ("zsm_Latn", "ms"), ("may", "ms"), ("yor", "yo"), ("cmn", "zh"), ("zsm_Arab", "ms-Arab")],
)
def test_three_letter_codes_are_understood(code, label):
    assert labels(PROSE.values(), languages=[code]) == [label]
