import pickle

import pytest

from mallam.config import load_config
from mallam.config.load import SAVED_CONFIG, save_config
from mallam.config.sources import Source
from mallam.errors import UserError
from mallam.url_keys import UrlKeys, without_keys

KEY = "k3yAbc/12+345xyz"
SENT = "k3yAbc%2F12%2B345xyz"


@pytest.mark.parametrize(
    "entry",
    [
        "https://api.example.my/a?api_key={}",
        "{{sitemap: ['https://api.example.my/a?lang=ms&key={}']}}",
        "{{pages: {{url: 'https://api.example.my/a?p={{n}}&accessToken={}'}}}}",
        "{{crossref: {{keywords: a, url: 'https://api.example.my/a?token={}'}}}}",
    ],
)
@pytest.mark.parametrize("written", [SENT, "${NEWS_KEY}"])
def test_only_a_request_gets_the_key(tmp_path, monkeypatch, entry, written):
    monkeypatch.setenv("NEWS_KEY", KEY)
    (tmp_path / "run.yaml").write_text(f"run_dir: .\nsources:\n  news: {entry.format(written)}\n")
    save_config(config := load_config(tmp_path / "run.yaml"))
    assert "k3y" not in (tmp_path / SAVED_CONFIG).read_text() + repr(config)
    source = pickle.loads(pickle.dumps(config.sources["news"]))
    (url,) = [*source.url, *source.sitemap, *(each.url for each in filter(None, [*source.pages, source.crossref]))]
    assert source.url_keys.reveal(url).endswith(f"={SENT}")
    assert source.url_keys.hide(source.url_keys.reveal(url)) == url
    assert b"k3y" not in source.url_keys.hide(f'{{"key": "{KEY}", "next": "?key={SENT}"}} \xff'.encode("latin-1"))


def test_a_page_cannot_ask_for_a_key_or_another_variable(monkeypatch):
    monkeypatch.setenv("NEWS_KEY", KEY)
    keys = Source(url="https://api.example.my/${NEWS_KEY}/a").url_keys
    assert keys.reveal("https://api.example.my/$%7BNEWS_KEY%7D/b") == f"https://api.example.my/{SENT}/b"
    for url in ("https://other.example/?x=${NEWS_KEY}", "https://api.example.my/?x=${HOME}"):
        assert keys.reveal(url) == url


def test_two_typed_keys_stay_apart_and_a_missing_variable_is_named():
    urls = [f"https://a.my/{number}?apikey=rahsia{number}" for number in (1, 2)]
    source = Source(url=urls)
    assert [source.url_keys.reveal(url) for url in source.url] == urls
    with pytest.raises(UserError, match="APIKEY_A_MY"):
        Source(**source.model_dump()).url_keys.check()


@pytest.mark.parametrize("query", ["key=banjir", "keyword=covid2019x", "pageToken=Ab12Cd34Ef", "author=ali2024abc"])
def test_other_parameters_stay(query):
    assert without_keys(f"https://a.my/?{query}") == f"https://a.my/?{query}"


@pytest.mark.parametrize(
    "setting", ["url=htp://a.my/?api_key=rahsia", "url=https://ali:rahsia@a.my/", "ulr=https://a.my/?api_key=rahsia"]
)
def test_a_refusal_does_not_repeat_the_key(tmp_path, setting):
    (tmp_path / "run.yaml").write_text("")
    with pytest.raises(UserError) as refusal:
        load_config(tmp_path / "run.yaml", [f"sources.news.{setting}"])
    assert "rahsia" not in str(refusal.value)


@pytest.mark.parametrize(
    ("query", "is_key"),
    [
        ("key=abcdefghijklmnopqrstuvwxyz", True),
        ("token=abcdefghijkl", True),
        ("wstoken=abcdefgh", True),
        ("token=BTC", False),
        ("nextToken=abcdefghijkl", False),
        ("auth[token]=a1b2c3d4e5", True),
        ("auth%5Btoken%5D=a1b2c3d4e5", True),
        ("client_id=a1b2c3d4e5f6a7b8c9d0", True),
        ("code=Ab3dEf9hIjKl0MnOpQrStUvWxYz==", True),
        ("code=MYR2024", False),
        ("code=akta-pendidikan-1996-pindaan", False),
        ("api=v2", False),
    ],
)
def test_keys_under_rarer_names(query, is_key):
    assert (query not in UrlKeys().collect(f"https://example.my/?{query}")) == is_key
