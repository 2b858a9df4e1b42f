import pytest

from mallam.config import RunConfig, load_config
from mallam.errors import UserError


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        (tmp_path / "run.yaml").write_text(text)
        return load_config(tmp_path / "run.yaml")

    return from_text


def test_short_forms_and_lists_name_their_sources_in_order(load, tmp_path):
    sources = load("sources: [b.jsonl.gz, 'https://www.a.my/x', {name: c, crossref: [malay], licence: CC0}]").sources
    assert [(name, source.kind) for name, source in sources.items()] == [
        ("b", "files"),
        ("a.my", "site"),
        ("c", "papers"),
    ]
    assert (sources["b"].path, sources["c"].license) == ((tmp_path / "b.jsonl.gz",), "CC0")


def test_the_profile_does_not_depend_on_the_disk(load, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.py").touch()
    sources = load("sources: {a: src, b: {recipe: lowyat}, c: {path: src, profile: code}}").sources
    assert [source.profile for source in sources.values()] == ["prose", "forum", "code"]


def test_a_dumped_config_loads_as_itself(load):
    config = load(
        "sources: {a: {recipe: cari, max_pages: 5}, b: {dataset: ./d}, c: {pages: 'http://a.my/{n}'}, d: null}"
    )
    assert list(config.sources) == ["a", "b", "c"]
    for options in ({"exclude_unset": True}, {"exclude_defaults": False}):
        assert RunConfig.model_validate(config.model_dump(**options)) == config


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("{urll: 'http://a.my'}", "Did you mean 'url'"),
        ("{url: a.my}", "http://"),
        ("{url: 'http://a.my', path: x}", "does not go with"),
        ("{path: x, cap: 1GB}", "`cap` does not go with `path`"),
        ("{license: CC0}", "give one of"),
        ("{recipe: lowyatt}", "Did you mean 'lowyat'"),
        ("{url: 'http://a.my', include: '('}", "regular expression"),
        ("{url: 'http://a.my', select: {text: 'div..a'}}", "CSS selector"),
        ("{pages: 'http://a.my/page/'}", "{n}"),
        ("{path: x, prompt_field: q}", "answer_field"),
    ],
)
def test_a_faulty_entry_is_named_with_its_line(load, entry, words):
    with pytest.raises(UserError) as error:
        load(f"sources:\n  a: {entry}")
    assert words in str(error.value)
    assert "line 2" in str(error.value)


@pytest.mark.parametrize(
    "sources", ["{../x: a.txt}", "{manifest.json: a.txt}", "{a: a.txt, A: b.txt}", "[a/x.txt, b/x.txt]"]
)
def test_names_must_be_distinct_folders(load, sources):
    with pytest.raises(UserError, match="name"):
        load(f"sources: {sources}")
