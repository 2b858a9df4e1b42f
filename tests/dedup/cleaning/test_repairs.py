import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mallam.dedup.cleaning.measuring import measure
from mallam.dedup.cleaning.repairs import repair

from .samples import CODE, PROSE, chat, cleaned, texts


def misread(text, codec="cp1252"):
    return "".join(bytes([byte]).decode(codec, "ignore") or chr(byte) for byte in text.encode())


def test_sound_text_in_every_script_comes_out_as_it_went_in():
    sound = [*PROSE.values(), CODE, "Baris satu\r\nbaris dua\tberjadual\u2028dan keluarga 👨\u200d👩\u200d👧 kami"]
    assert texts(sound) == sound
    assert texts([CODE], profile="code") == [CODE]


@pytest.mark.parametrize(
    ("run", "capped"),
    [("\n" * 6, "\n" * 6), ("\n" * 7, "\n" * 6), ("\r" * 40, "\r" * 6), ("\r\n" * 9, "\n" * 6), ("\n\0" * 9, "\n" * 6)],
)
def test_runs_of_line_breaks_are_capped_at_six(run, capped):
    assert texts([f"satu dua{run}tiga empat{run}"]) == [f"satu dua{capped}tiga empat{capped}"]


@pytest.mark.parametrize("language", PROSE)
@pytest.mark.parametrize("codec", ["cp1252", "latin-1"])
def test_misread_utf8_is_mended_and_then_labelled(language, codec):
    text = f"“{PROSE[language]}” – café"
    (kept,) = cleaned([misread(text, codec)]).kept.to_pylist()
    assert (kept["text"], kept["lang"]) == (text, language)


def test_a_misread_line_is_mended_beside_sound_ones():
    sound = f"{PROSE['ta']}\nItu ‘kafé’ milik Dato’ Ali"
    assert texts([f"{PROSE['ta']}\n" + misread("Itu ‘kafé’ milik Dato’ Ali")]) == [sound]
    assert texts(["Tuanku Ja\x92afar berangkat pulang"]) == ["Tuanku Ja’afar berangkat pulang"]


@pytest.mark.parametrize(
    "sound",
    [
        "Tấm biển ghi “ỦY BAN XÃ” được treo trước cổng từ sáng hôm qua.",
        "Chữ “Â” và “ĐÃ” được viết hoa, NHÃ—đi rồi.",
        "A “IRMÃ” chegou à ESTAÇÃO e disse «AMANHÃ» à IRMÃ\xa0MARIA.",
        "Ela gritou “AMANHÃ” e saiu.",
    ],
)
def test_sound_vietnamese_and_portuguese_stay_and_misread_ones_are_fixed(sound):
    assert texts([sound, f"{sound} {misread('Dato’ Ali')}", misread(sound)]) == [sound, f"{sound} Dato’ Ali", sound]


def test_leftover_tags_and_entities_go_unless_the_text_is_about_them():
    left = '<p class="a">Ali &amp; Abu&#8217;s&nbsp;<b>kedai</b><br/>dibuka &amp;quot;esok&amp;quot;</p>'
    left += "<script>x()</script>"
    assert texts([left]) == ['Ali & Abu’s kedai\ndibuka "esok"\n']
    for text in ("Dalam HTML, <b>tebal</b> dan &amp; ditulis begini.", "Jika a <b> c maka R&D; harga <s>RM50</s>"):
        assert texts([text]) == [text]
    assert texts([left], profile="code") == texts([chat(left)]) == texts([left], skip=["markup"]) == [left]


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        ("<table><tr><th>Harga ikan</th><td>12</td><td>50</td></tr></table>", "Harga ikan 12 50"),
        ("Satu hari<div>dua malam</div>tiga pagi<hr>empat", "Satu hari\ndua malam\ntiga pagi\nempat"),
        ("Lihat terms&notes; dan harga &amp; kos", "Lihat terms&notes; dan harga & kos"),
    ],
)
def test_removing_markup_neither_joins_nor_alters_words(left, expected):
    assert [text.strip() for text in texts([left])] == [expected]


def test_controls_go_without_joining_pages():
    dirty = "\ufeffmu\xadka \x00surat\x07 satu\x0cmuka \x1b[31mdua\x1b[0m\x7f"
    assert texts([dirty]) == ["muka surat satu\nmuka dua"]


@pytest.mark.parametrize("language", ["yo", "ta", "ar"])
def test_text_is_composed(language):
    decomposed = unicodedata.normalize("NFD", PROSE[language])
    assert decomposed != PROSE[language]
    assert texts([decomposed]) == [PROSE[language]]


def test_a_repair_can_be_turned_off():
    text = "satu dua" + "\n" * 9 + "tiga\0"
    assert texts([text], skip=["line_breaks"]) == [text[:-1]]


def test_a_chat_is_repaired_in_its_messages_and_its_text():
    stale = chat("Apa\0 khabar semua?", misread("Baik – terima kasih.")) | {"text": "teks yang lain"}
    (kept,) = cleaned([stale]).kept.select(["text", "messages"]).to_pylist()
    assert kept == chat("Apa khabar semua?", "Baik – terima kasih.")


TRICKY = st.sampled_from(
    "aeo<=é\n\r\0 \u0301\u0323\u0338\u0344\u0bc6\u0bbeகا\u0653\u064e\u0651\u1100\u1161\u11a8가Å\u212b"
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.text(TRICKY | st.characters(codec="utf-8"), max_size=10), min_size=1, max_size=20))
def test_the_compiled_pass_flags_every_text_that_a_repair_would_change(batch):
    for text, flags in zip(batch, measure(batch).suspected.tolist(), strict=True):
        assert repair(text, flags, skip=["encoding"]) == repair(text, -1, skip=["encoding"])


def test_sound_prose_is_spared_the_slow_path():
    assert not measure([PROSE[name] for name in PROSE if name != "yo"] + [CODE]).suspected.any()
