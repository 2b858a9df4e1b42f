import pytest

from mallam.config.data import NOTICES as RULES
from mallam.dedup.cleaning.measuring import word_list

from .samples import PROSE, chat, cleaned, reasons

NOTICES = [
    ("error_page", "401 Unauthorized: Access is denied due to invalid credentials."),
    ("error_page", "Error 403 Forbidden nginx"),
    ("login_notice", "Login\nUsername\nPassword\nRemember me\nLost your password?"),
    ("error_page", "404 Not Found"),
    ("error_page", "404\nPage not found\nHome\nAbout us\nContact"),
    (
        "error_page",
        "Not Found\nThe requested URL /berita/1 was not found on this server.\nApache/2.4 Server at x Port 80",
    ),
    ("error_page", "502 Bad Gateway\nnginx/1.18.0 (Ubuntu)"),
    ("error_page", "403 Forbidden You don't have permission to access / on this server."),
    ("error_page", "Error 404 - Page Not Found. The link may be broken, or it may have been typed wrongly."),
    (
        "error_page",
        "Oops! That page can’t be found.\nIt looks like nothing was found at this location. Maybe try a search?",
    ),
    (
        "error_page",
        "503 Service Unavailable\nThe server is temporarily unable to service your request. Try again later.",
    ),
    ("error_page", "HTTP Error 500. The request could not be completed at this time."),
    ("error_page", "Ralat 404\nMaaf, halaman yang anda cari tidak dijumpai. Sila kembali ke laman utama."),
    ("error_page", "Harap maaf, laman web ini sedang diselenggara. Kami akan kembali tidak lama lagi."),
    ("login_notice", "You must be logged in to view this thread.\nUsername\nPassword\nForgot your password?"),
    ("login_notice", "Please log in to continue reading this article."),
    ("login_notice", "Sila log masuk untuk melihat kandungan ini. Belum mempunyai akaun? Daftar sekarang."),
    ("cookie_notice", "We use cookies to improve your experience. By continuing you agree to our policy.\nAccept"),
    ("cookie_notice", "Laman web ini menggunakan kuki untuk menambah baik pengalaman anda. Terima semua kuki."),
    ("javascript_notice", "You need to enable JavaScript to run this app."),
    ("javascript_notice", "Just a moment...\nEnable JavaScript and cookies to continue"),
    ("javascript_notice", "JavaScript is disabled. For a better experience, please enable JavaScript in your browser."),
    ("javascript_notice", "Sila aktifkan JavaScript dalam pelayar anda untuk meneruskan."),
    ("login_notice", "Log Masuk\nNama pengguna\nKata laluan\nIngat saya\nDaftar akaun baharu"),
    ("login_notice", "Sign in\nEmail address\nPassword\nKeep me signed in\nCreate an account"),
    ("login_notice", "ID Pengguna: Kata Laluan: Log Masuk"),
    ("login_notice", "Hanya ahli berdaftar boleh melihat topik ini. Sila daftar atau log masuk."),
    ("login_notice", "You have to be logged in to do that."),
    ("error_page", "404 - File or directory not found."),
    ("error_page", "Error 522\nConnection timed out"),
    ("error_page", "This page is no longer available. Return to the home page."),
    ("error_page", "Maaf, halaman ini tidak dapat dijumpai. Sila semak alamat dan cuba lagi."),
    ("error_page", "Sistem sedang diselenggara. Segala kesulitan amat dikesali."),
    ("cookie_notice", "Our portal uses cookies to personalise content and ads. OK"),
    ("cookie_notice", "Portal ini menggunakan kuki bagi meningkatkan pengalaman anda."),
    ("javascript_notice", "Your browser has JavaScript turned off. Turn it on and reload."),
    ("javascript_notice", "Anda mesti mengaktifkan JavaScript untuk menggunakan sistem ini."),
]
MENTIONS = [
    "Something went wrong during the landing, the pilot told reporters in Subang on Monday.",
    "Akses ditolak oleh pemilik tanah, penduduk terpaksa meredah sungai ke sekolah.",
    "Saya lupa kata laluan emel pejabat.",
    "Jangan kongsi nama pengguna, kata laluan atau nombor TAC dengan sesiapa pun.",
    "Anda perlu mendaftar sebagai pengundi sebelum 31 Disember untuk mengundi pada pilihan raya negeri.",
    "We use cookies from the bakery next door for the base of this cheesecake. Crush them with butter.",
    f"Nama pengguna\nKata laluan\n{PROSE['ms']}",
    "We use cookies.\nSungai deras di hujung kampung\nPerahu kecil ditambat rapi\nHujan lebat air melambung\n"
    "Anak nelayan menunggu pagi\nPokok kelapa condong ke laut\nDaunnya luruh ditiup bayu",
    "Sila log masuk untuk memberi komen.\nSeramai 4,000 mangsa telah dipindahkan ke 30 pusat di Pasir Mas sejak Isnin. "
    "Pentadbir daerah berkata air dijangka surut. Kenderaan yang tersadai telah dialihkan ke padang sekolah.",
    f"Ralat 404: portal tergendala\n{PROSE['ms']}",
    "Portal JPJ memaparkan mesej 404 Not Found selama tiga jam semalam, kata jurucakap jabatan itu.",
    'The site showed "Please log in to continue" to everyone for an hour, the bank said on Monday.',
    "Error 404 means that a server has no page at an address. The code dates from the first years of the web.",
    "Apa maksud 404 Not Found?\nKod itu dihantar apabila alamat yang ditaip tiada pada pelayan. " + PROSE["ms"],
    f"404 Not Found\n{PROSE['ms']} {PROSE['en']}",
    f"We use cookies to improve your experience.\n{PROSE['ms']}",
    f"{PROSE['ms']}\nSila log masuk untuk memberi komen.",
    f"Please enable JavaScript to watch the video.\n{PROSE['zh']}",
    f"{PROSE['ta']} 500 Internal Server Error {PROSE['ms-Arab']}",
    "Banks that tell visitors we use cookies must now offer a way to refuse them, the regulator said.",
    "Seramai 404 orang tidak dijumpai selepas banjir, dan 500 lagi dipindahkan.",
    "Bake the cookies for ten minutes. Please let them cool before you put them in a jar.",
]


@pytest.mark.parametrize(("rule", "text"), NOTICES)
def test_a_page_that_is_a_notice_is_dropped(rule, text):
    (dropped,) = cleaned([text]).dropped.to_pylist()
    assert (dropped["reason"], dropped["text"]) == (rule, text)
    assert dropped["detail"].startswith("says '")


@pytest.mark.parametrize("text", MENTIONS)
def test_an_article_that_mentions_one_is_kept(text):
    assert reasons([text]) == {}


def test_code_and_chats_are_not_pages():
    assert reasons(['raise Error("x")  # 404\n404 Not Found'], profile="code") == {}
    assert reasons([chat("404 Not Found", "Sila cuba lagi.")]) == {}


def test_phrases_are_config_in_any_script():
    pages = ["抱歉，页面不存在。", "பக்கம் கிடைக்கவில்லை. மன்னிக்கவும்.", "Domain ini untuk dijual (murah)", "404 Not Found"]
    notices = {"error_page": ["页面不存在", "பக்கம் கிடைக்கவில்லை"], "parked": ["Domain ini untuk dijual"]}
    assert reasons(pages) == {3: "error_page"}
    assert reasons(pages, notices=notices) == {0: "error_page", 1: "error_page", 2: "parked", 3: "error_page"}
    assert reasons(pages, notices=notices, skip=["error_page"]) == {2: "parked"}


def test_every_built_in_phrase_can_be_turned_off():
    assert set(word_list("notices")) == {*RULES, "hints", "sequels", "keys", "weak keys"}
    assert reasons([text for _, text in NOTICES], skip=RULES) == {}
