"""The quality score and the spam rules, on model-written text."""

import random
import re

import pytest

from mallam.errors import UserError
from tests.small_run import paragraphs

from .samples import CODE, PROSE, chat, cleaned, read_rows, reasons, write_rows

SENTENCES = [each for text in paragraphs("berita/*.html") for each in re.split(r"(?<=\.) ", text)]
GOODS = re.findall(r"\w+", "kasut beg jam baju tudung seluar telefon laptop kamera sofa tilam periuk kipas lampu")
BRANDS = ["Nike", "Adidas", "Casio", "Sony", "Canon", "Acer", "Honda", "Philips", "Tefal", "Puma", "Lenovo", "Xiaomi"]
WANTED = [
    "x tau la nk ckp mcm mane, sy dh penat sgt dgn keje ni, esok pn kena dtg awal jugak. bos asyik membebel je, "
    "gaji x naik2 pun. korg rs patut x aku benti pastu bukak gerai burger kt dpn umah? huhu pening pale weh",
    "Weh korang, I think we should just tapau lah, the queue so long one. Parking also susah gila, later kena saman "
    "how? Aiyo, next time we go mamak only can or not, cheaper some more.",
    "Ambo tok se gi kedai tu doh, demo nok gapo? Kawe make nasi kerabu sokmo, sedak sungguh. Mu bakpo tok mari "
    "kelmarin, ore tunggu lamo sapa gelak. Guano gamok, kito gi esok pagi deh?",
    "Pulau Pandan jauh ke tengah\nGunung Daik bercabang tiga\nHancur badan dikandung tanah\nBudi baik dikenang juga\n\n"
    "Pisang emas bawa belayar\nMasak sebiji di atas peti\nHutang emas boleh dibayar\nHutang budi dibawa mati",
    "okey jadi masa tu saya pun pergi lah ke kedai kan lepas tu jumpa dia dekat situ dia cakap eh awak buat apa kat "
    "sini saya pun kata tak ada apa saja je jalan jalan nak cari barang sikit untuk mak saya kat rumah tu",
    *(PROSE[language] for language in ("ta", "zh", "ar", "th", "ms-Arab")),
]


def news(count):
    return [" ".join(random.Random(seed).sample(SENTENCES, 6)) for seed in range(count)]


def junk(seed):
    rng = random.Random(seed)
    return [
        " | ".join(f"{rng.choice(BRANDS)} {rng.choice(GOODS).title()} RM{rng.randrange(999)}" for _ in range(25)),
        " ".join(rng.choices([*GOODS, *map(str.lower, BRANDS)], k=120)),
        " ".join("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randrange(3, 9))) for _ in range(120)),
    ][seed % 3]


@pytest.mark.parametrize("bad", [0, 6, 120])
def test_junk_goes_however_much_there_is_and_slang_dialect_and_verse_stay(bad):
    good = [*news(150), *WANTED]
    result = cleaned([*good, *map(junk, range(bad))])
    assert result.kept["text"].to_pylist() == good
    assert result.dropped["reason"].to_pylist() == ["low_quality"] * bad
    limit = result.tally.min_quality
    assert all(0 <= score < limit for score in result.dropped["quality"].to_pylist())
    assert all(limit <= score <= 1 for score in result.kept["quality"].to_pylist())


REFRAIN = "Rasa sayang hey\nRasa sayang sayang hey\nHey lihat nona jauh\nRasa sayang sayang hey\n"
UNUSUAL = [
    "\n".join([WANTED[3], *[REFRAIN] * 6]),
    "abadi (adj) kekal; tidak berkesudahan: cinta yang ~; mengabadikan (v) mengekalkan; keabadian (n) kekekalan.\n"
    "abah (n) 1. arah; tuju; 2. bapa; ayah; mengabah (v) menuju.\nabai (adj) lalai; cuai; mengabaikan (v) melalaikan, "
    "mencuaikan; terabai (v) terbiar; pengabaian (n) perihal mengabaikan.\nabang (n) kakak lelaki; ~ ipar; ~ angkat; "
    "berabang (v) memanggil abang.\nabdi (n) hamba; sahaya; mengabdi (v) berkhidmat; pengabdian (n) perhambaan.",
    "[12/03/2021, 10:01] Aina: weyyy korg katne 😭😭\n[12/03/2021, 10:02] Mira: otw!! jem gilerrr\n"
    "[12/03/2021, 10:02] Aina: cpt sket, lect dh msuk\n[12/03/2021, 10:03] Mira: alamakkk sign kn attendance jap pls\n"
    "[12/03/2021, 10:05] Aina: xleh weh dia pggil sorg2\n[12/03/2021, 10:06] Mira: mampos aku 💀\n"
    "[12/03/2021, 10:09] Aina: hahahah padan muka",
    "Contoh dalam Python:\n```\n" + "".join(f"z_{n} = compute(x[{n}], y[{n}]) * scale\n" for n in range(12)) + "```",
]


def test_a_song_a_dictionary_a_chat_log_and_a_lesson_in_code_stay_among_news():
    assert reasons([*UNUSUAL, *news(150)]) == {}


def test_doubtful_text_goes_only_from_a_source_that_is_full_of_junk():
    doubtful = [f"{text} {junk(3 * seed)[:300]}" for seed, text in enumerate(news(260)[200:])]
    assert reasons([*news(150), *doubtful]) == {}
    assert set(reasons([*WANTED, *news(150), *doubtful, *map(junk, range(60))])) == set(range(160, 280))


def test_threads_chats_and_code_are_never_low_quality():
    assert reasons([*news(50), junk(0), chat("Senaraikan harga", junk(3))]) == {50: "low_quality"}
    assert reasons([*news(50), junk(0)], profile="forum") == reasons([*news(50), junk(0)], skip=["low_quality"]) == {}
    assert cleaned([CODE], profile="code").kept["quality"].to_pylist() == [None]


def test_the_user_may_set_the_limit():
    documents = [*news(50), junk(0)]
    assert reasons(documents, quality={"min": 0}) == {}
    assert len(reasons(documents, quality={"min": 1})) == 51


def test_a_good_sample_lets_a_tiny_source_be_judged(cli, tmp_path):
    documents = [*news(3), junk(1)]
    assert reasons(documents) == {}
    source, sample = write_rows(tmp_path / "in.jsonl", documents), write_rows(tmp_path / "good.jsonl", news(80))
    cli("clean", source, "--out", tmp_path / "kept.jsonl", "--good-sample", sample)
    assert [row["text"] for row in read_rows(tmp_path / "kept.jsonl")] == documents[:3]
    assert read_rows(tmp_path / "kept.dropped.jsonl")[0]["quality"] < 0.319


def test_a_sample_that_cannot_be_read_is_refused_with_a_remedy_that_works(tmp_path):
    sample = write_rows(tmp_path / "good.jsonl", [{"text": PROSE["ms"]}, {"tajuk": 1}])
    with pytest.raises(UserError, match=r"line 2.*do not apply to a sample"):
        cleaned(news(1), quality={"sample": str(sample)})


SPAM = [
    (
        "gambling_spam",
        "Selamat datang di situs slot gacor terpercaya dengan RTP tertinggi hari ini. Daftar "
        "sekarang dan dapatkan bonus "
        "new member, karena kami adalah agen judi online yang memberikan jackpot maxwin dengan "
        "deposit minimal sepuluh ribu.",
    ),
    (
        "gambling_spam",
        "Mega888 ialah kasino dalam talian yang paling dipercayai di Malaysia. Muat turun aplikasi, "
        "daftar akaun dan tuntut "
        "kredit percuma anda hari ini. Pemain boleh menang jackpot besar dalam permainan slot setiap hari.",
    ),
    (
        "adult_spam",
        "Nonton video bokep terbaru gratis, koleksi porno tante bugil dan abg sange yang viral, streaming full HD.",
    ),
]
REPORTS = [
    "Polis menahan 14 lelaki dalam serbuan ke atas pusat judi dalam talian di Klang. Menurut siasatan, sindiket itu "
    "menawarkan kasino, poker dan mesin slot serta bonus deposit percuma kepada ahli. Mereka akan "
    "didakwa di mahkamah esok.",
    "Kominfo memblokir ribuan situs judi online yang memakai kata slot gacor, maxwin dan togel. "
    "Menteri mengatakan bahwa "
    "korban tergiur bonus dan deposit murah, lalu kecanduan.",
    "Doktor menasihatkan pesakit supaya mengamalkan seks selamat. Jangkitan boleh merebak melalui "
    "seks oral atau anal, dan "
    "kajian mendapati ketagihan video lucah dan porno menjejaskan ghairah serta kesihatan mental.",
    "Poker is a family of card games in which players bet on the best hand. It is played in casinos and at home, and "
    "differs from blackjack and roulette in that the house takes no side in the game.",
    "Seks anal dan seks oral boleh menyebarkan HIV. Gunakan kondom setiap kali. Porno bukan panduan seks yang baik, "
    "dan melancap tidak menyebabkan buta. Tonton video penuh kami secara percuma sekarang.",
    "Mahjong is a tile game for four. Players draw tiles to win, and may bet small sums. Like poker and domino, it is "
    "easy to play online for free.",
    "Olympus melancarkan kamera terbaru dengan dua slot kad, video 4D dan bonus lensa percuma di kedai online.",
]


def test_gambling_and_adult_spam_go_and_reports_about_them_stay():
    documents = [*(text for _, text in SPAM), *REPORTS]
    assert reasons(documents) == dict(enumerate(rule for rule, _ in SPAM))
    assert reasons(documents, skip=["gambling_spam", "adult_spam"]) == {}
