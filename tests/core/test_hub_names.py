import pytest

from mallam.errors import UserError
from mallam.hub_names import existing_folder_or_hub_name, folder_or_hub_name


@pytest.fixture
def base(tmp_path):
    (tmp_path / "bases" / "smol").mkdir(parents=True)
    return tmp_path


@pytest.mark.parametrize(
    "name",
    ["smol", "bases/smoll", "bsaes/smol", "Bases/smol", "runs/first", "a/b/c", "./a/b", "a/b/", "a/tokenizer.json"],
)
def test_a_mistyped_path_is_no_hub_name(base, name):
    assert folder_or_hub_name(name, base) == base / name
    with pytest.raises(UserError, match=r"does not exist.*hf://"):
        existing_folder_or_hub_name(name, base)


def test_folders_and_hub_names(base):
    assert existing_folder_or_hub_name("bases/smol", base) == base / "bases" / "smol"
    assert existing_folder_or_hub_name("HuggingFaceTB/SmolLM2-135M", base) == "HuggingFaceTB/SmolLM2-135M"
    assert existing_folder_or_hub_name("hf://bases/smol", base) == "bases/smol"


@pytest.mark.parametrize("name", ["s3://bucket/model", "https://example.org/a/b", "hf://only-one"])
def test_a_url_is_no_path(base, name):
    with pytest.raises(UserError, match="is a URL"):
        folder_or_hub_name(name, base)
