import json

import pytest

from mallam.dedup.cleaning.vocabularies import weighted_words
from mallam.errors import UserError
from mallam.language_codes import check_keep_list

from .samples import CODE, PROSE, cleaned, reasons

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
    assert not weighted_words("ms").keys() & weighted_words("id").keys()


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
