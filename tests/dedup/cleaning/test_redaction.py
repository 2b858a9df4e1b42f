import pytest

from mallam.errors import UserError

from .samples import PROSE, chat, cleaned, texts

ALL = ["email", "phone", "mykad"]
PHONES = ["012-345 6789", "0123456789", "011-2345 6789", "+60 12-345 6789", "+60123456789", "03-8000 8000"]
PHONES += ["(03) 8000 8000", "+603-8000 8000", "082-123456", "+44 20 7946 0958", "1-300-88-5465", "60123456789"]
PHONES += ["082 – 58 1221", "(+603) 7960 8833", "+603 – 6192 9200", "019-6318-173", "011-273 55039"]
PRIVATE = [
    *((number, "[PHONE]") for number in PHONES),
    *((number, "[MYKAD]") for number in ("900101-14-5678", "900101145678", "011231 10 1234")),
    *((address, "[EMAIL]") for address in ("ali.bin+abu@contoh.com.my", "0123456789@contoh.test")),
]


@pytest.mark.parametrize(("detail", "placeholder"), PRIVATE)
def test_personal_details_are_replaced_in_any_script(detail, placeholder):
    frames = ["Sila hubungi {}.", "请联系{}了解详情", PROSE["ta"] + " {}, சரி", "هوبوڠي {} سکارڠ"]
    assert texts([frame.format(detail) for frame in frames]) == [f.format(placeholder) for f in frames]


def test_other_numbers_stay():
    numbers = "RM1,234,567.00 2024-01-15 03.04.2024 05-06-2020 09.30 "
    numbers += "978-983-62-1234-5 991399-14-5678 0.0123456789 @ali 1998-2003 logo@2x.png ikon@3x.webp "
    numbers += "ISBN 0306406152, RM 60123456789 0930 – 1200 3.2058/2088 a3f0123456789bc1 DD0123456789 "
    numbers += "https://a.test/p/900101145678 git@github.com:a/b.git Ali@Abu.Beliau 601.234.567 hubungi 2019-2020"
    numbers += " http://a.test/Kawasaki+Z+250-20158957.htm 0,0123456789 Ali @ Abu.com left-pad@1.3.0.tgz"
    numbers += " log in at gmail.com, at the dot com boom, JKR/012/3456789 012/3456789/2024 03/2019123"
    numbers += " Sign up at gmail dot com. She worked at Yahoo dot com."
    assert texts([f"{PROSE['ms']} {numbers}"], redact=ALL) == [f"{PROSE['ms']} {numbers}"]


def test_only_what_is_asked_for_is_replaced_and_patterns_are_config():
    text = "Hubungi ali@contoh.test atau 012-345 6789, pasport A12345678."
    assert texts([text], redact=[]) == [text]
    redacted = texts([text], redact=["email", "passport"], patterns={"passport": r"\b[AHK]\d{8}\b"})
    assert redacted == ["Hubungi [EMAIL] atau 012-345 6789, pasport [PASSPORT]."]


def test_chats_and_dropped_documents_are_redacted_too():
    result = cleaned([chat("Apa e-mel Ali?", "Ia ali@contoh.test."), "Please log in, ali@a.test"], redact=ALL)
    assert result.kept.select(["text", "messages"]).to_pylist() == [chat("Apa e-mel Ali?", "Ia [EMAIL].")]
    assert result.dropped["text"].to_pylist() == ["Please log in, [EMAIL]"]


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("03-42663686atau", "[PHONE]atau"),
        ("JOHOR07-3614221", "JOHOR[PHONE]"),
        ("SELANGOR03-9075846403-90754464SELATAN", "SELANGOR[PHONE]SELATAN"),
        ("hubungi0123456789sekarang", "hubungi[PHONE]sekarang"),
        ("019-2531000/0193971000 (012-345 6789)", "[PHONE]/[PHONE] ([PHONE])"),
        ("https://wa.me/601152300300", "https://wa.me/[PHONE]"),
        ("api.whatsapp.com/send?phone=6281234567890&text=hai", "api.whatsapp.com/send?phone=[PHONE]&text=hai"),
        ("Telp: 0812 3456 7890", "Telp: [PHONE]"),
        ("KP900101-14-5678Umur", "KP[MYKAD]Umur"),
        ("ali@contoh.com.Terima kasih, abu[at]contoh[dot]my", "[EMAIL].Terima kasih, [EMAIL]"),
        ("Ali,900101-14-5678,012-3456789,0198765432,25", "Ali,[MYKAD],[PHONE],[PHONE],25"),
        ("1.012-3456789 2._019-876 5432_", "1.[PHONE] 2._[PHONE]_"),
        ("K/P900101145678 IC=900101145678 Tel/0123456789", "K/P[MYKAD] IC=[MYKAD] Tel/[PHONE]"),
        ("900101-145678 dan 900101.14.5678 dan 012-34 56 789", "[MYKAD] dan [MYKAD] dan [PHONE]"),
        ("٠١٢-٣٤٥٦٧٨٩ ٢٠٢٤ ０１２－３４５６７８９", "[PHONE] ٢٠٢٤ [PHONE]"),
        ("012—3456789 — 012\u202f345\u202f6789", "[PHONE] — [PHONE]"),
        ("E-mel:-ali@contoh.my _abu@contoh.my_ josé@correo.es", "E-mel:-[EMAIL] _[EMAIL]_ [EMAIL]"),
        ("ali @ gmail.com, abu@yahoo,com, Ali@Yahoo.Co.Id", "[EMAIL], [EMAIL], [EMAIL]"),
        ("ali [AT] contoh [DOT] my", "[EMAIL]"),
        ("ali＠contoh.my", "[EMAIL]"),
        ("ali at gmail dot com", "[EMAIL]"),
        ("Siti.Aminah.binti.Abdullah88 AT Hotmail DOT com dot my, abu@yahoo dot com", "[EMAIL], [EMAIL]"),
        ("012/3456789 atau 011/23456789", "[PHONE] atau [PHONE]"),
    ],
)
def test_details_are_found_in_links_and_glued_to_words(text, redacted):
    assert texts([f"{PROSE['ms']} {text}"]) == [f"{PROSE['ms']} {redacted}"]


PROGRAM = """# Written by Ali <ali@contoh.test>, 012-345 6789
OWNER, DIGITS, SEED = "abu@contoh.test", "0123456789", 60123456789
phone = "0198765432"
def product(x, self):
    return x@self.net
result = DIGITS.index("7") + SEED % 900101145678 + 603-8000-8000
"""


def test_code_is_redacted_in_strings_and_comments_and_still_works():
    (code,) = texts([PROGRAM], profile="code")
    expected = PROGRAM.replace("ali@contoh.test", "[EMAIL]").replace("abu@contoh.test", "[EMAIL]")
    assert code == expected.replace("012-345 6789", "[PHONE]").replace("0198765432", "[PHONE]")
    exec(PROGRAM, before := {})
    exec(code, after := {})
    assert after["result"] == before["result"]
    assert texts([chat("Tulis satu atur cara", f"```python\n{PROGRAM}```")])[0].endswith(f"{code}```")
    assert texts(["author: ali@contoh.com"], profile="code") == ["author: email@example.com"]
    table = "<td>{}</td>\n<td>{}</td>\n<td>{}</td>"
    assert texts([table.format("012-345 6789", "900101-14-5678", "Ali@contoh.co.uk")], profile="code") == [
        table.format("[PHONE]", "[MYKAD]", "email@example.com")
    ]


def test_another_countrys_numbers_are_a_line_of_config():
    text = "Piga simu 0712 345 678 au 020 2222222 kabla ya 2024-01-15."
    assert texts([text], phone_countries=["KE"]) == ["Piga simu [PHONE] au [PHONE] kabla ya 2024-01-15."]
    assert texts(["Nambari ya siri ni K1234."], patterns={"pin": r"K\d{4}"}) == ["Nambari ya siri ni [PIN]."]
    with pytest.raises(UserError, match="phone_countries has 'Kenya'"):
        cleaned([text], phone_countries=["Kenya"])


def test_the_replacements_in_kept_documents_are_counted():
    tally = cleaned(["Hubungi a@b.my, c@d.my atau 012-345 6789", "Please log in, ali@a.test"]).tally
    assert tally.redactions == {"email": 2, "phone": 1}


@pytest.mark.parametrize("pattern", ["(", r"\d*"])
def test_a_faulty_pattern_is_refused_by_name(pattern):
    with pytest.raises(UserError, match=r"clean\.patterns\.mine"):
        cleaned(["satu dua tiga"], redact=["mine"], patterns={"mine": pattern})
