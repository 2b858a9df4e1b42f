import json
import shutil
import urllib.error

import pytest

from mallam import pipeline
from mallam.buckets import Bucket, Unavailable
from mallam.config import load_config
from mallam.errors import RunError, UserError
from mallam.shards import Loader, claim_shards, data_order, open_shards, rank_samples, remote, run_shards
from mallam.tokenizer import push, pushing
from tests.shards.helpers import flip

from .corpus import contents, rows, texts, write_dedup, write_jsonl


def pushed_part(folder):
    return {name: data for name, data in contents(folder).items() if name.startswith(("tokenizer/", "shards/"))}


def test_a_volume_gets_a_copy_and_later_only_what_is_new(packed, cli, sources):
    target = packed.parent / "volume"
    cli("push", target, "-c", packed)
    assert contents(target) == pushed_part(packed.parent)
    assert push(packed.parent, target) == []
    write_dedup(packed.parent, sources | {"wiki": rows("zh", 20)})
    cli("pack", "-c", packed)
    sent = [name for name in push(packed.parent, target) if not name.startswith("shards/wiki/")]
    assert sent == ["shards/index.json", "shards/manifest.json"]
    assert contents(target) == pushed_part(packed.parent)


def test_other_shards_at_the_destination_are_replaced_only_on_request_and_never_under_a_run(packed, cli):
    target = packed.parent / "volume"
    cli("push", target, "-c", packed)
    cli("pack", "-c", packed, "--context", 32)
    assert "--overwrite" in cli("push", target, "-c", packed, status=2).stderr
    claim_shards(open_shards(target / "shards"), packed.parent / "unseen")
    assert "depends on it" in cli("push", target, "-c", packed, "--overwrite", status=2).stderr
    shutil.rmtree(target / "shards/.claims")
    cli("push", target, "-c", packed, "--overwrite")
    assert open_shards(target / "shards").context == 32


def test_a_push_does_not_silently_take_a_source_from_the_destination(packed, cli, sources):
    target = packed.parent / "volume"
    cli("push", target, "-c", packed)
    write_dedup(packed.parent, {"news": sources["news"]})
    cli("pack", "-c", packed)
    assert "the source 'forum'" in cli("push", target, "-c", packed, status=2).stderr
    claim_shards(open_shards(target / "shards"), packed.parent / "unseen")
    assert "depends on them" in cli("push", target, "-c", packed, "--overwrite", status=2).stderr
    assert list(open_shards(target / "shards").sources) == ["news", "forum"]
    shutil.rmtree(target / "shards/.claims")
    cli("push", target, "-c", packed, "--overwrite")
    assert list(open_shards(target / "shards").sources) == ["news"]


def test_damage_is_not_pushed(packed):
    flip(shard := next(packed.parent.glob("shards/news/train/*.mds")), 500)
    with pytest.raises(UserError, match=f"{shard} is missing or damaged"):
        push(packed.parent, packed.parent / "volume")
    assert not (packed.parent / "volume/shards/manifest.json").exists()


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the Hub's client, with one dataset."""
    import huggingface_hub

    class Hub:
        private, commits, faults, stored = None, 0, [], {}

        def create_repo(self, repository, private, **options):
            Hub.private = private if Hub.private is None else Hub.private

        def repo_info(self, repository, **options):
            return Hub

        def list_repo_files(self, repository, **options):
            return list(Hub.stored)

        def create_commit(self, repository, additions, **options):
            if Hub.faults:
                raise Hub.faults.pop()
            Hub.commits += 1
            for addition in additions:
                with addition.as_file() as file:
                    Hub.stored[addition.path_in_repo] = file.read()

    monkeypatch.setattr(huggingface_hub, "HfApi", Hub)
    monkeypatch.setattr(pushing, "read_small", lambda url: Hub.stored.get(remote.hub_location(url)[1]))
    return Hub


def test_the_hub_gets_a_private_dataset_in_few_commits_despite_its_rate_limit(packed, hub, monkeypatch):
    monkeypatch.setattr("mallam.buckets.RETRY_S", 0)
    hub.faults = [urllib.error.HTTPError("", 429, "Too Many Requests", None, None)]
    push(packed.parent, url := "hf://datasets/team/corpus/v1")
    assert hub.private is True and hub.commits == 5
    assert {f"v1/{name}": data for name, data in pushed_part(packed.parent).items()}.items() <= hub.stored.items()
    assert push(packed.parent, url) == []


def test_a_public_dataset_needs_the_flag_and_its_other_files_are_not_replaced(packed, hub, cli):
    hub.private, command = False, ("push", "hf://datasets/team/corpus", "-c", packed)
    assert "add --public" in cli(*command, status=2).stderr and not hub.stored
    hub.stored["tokenizer/tokenizer.json"] = b"theirs"
    assert "--overwrite" in cli(*command, "--public", status=2).stderr and len(hub.stored) == 1
    cli(*command, "--public", "--overwrite")
    assert "shards/manifest.json" in hub.stored


@pytest.mark.parametrize(("status", "error"), [(429, Unavailable), (503, Unavailable), (404, FileNotFoundError)])
def test_only_the_hub_s_404_means_that_a_file_is_missing(tmp_path, monkeypatch, status, error):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def download(*_, **__):
        raise LocalEntryNotFoundError("not in the cache") from urllib.error.HTTPError("", status, "", None, None)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("mallam.buckets.RETRY_S", 0)
    with pytest.raises(error):
        remote.download("hf://datasets/team/corpus/shards/manifest.json", tmp_path / "file")


def test_shards_that_hold_a_source_s_key_are_not_pushed(run_file, cli, sources):
    url = "https://example.my/feed?api_key=s3cr3tKey99"
    write_dedup(run_file.parent, {"news": [row | {"id": f"{url}#{n}"} for n, row in enumerate(sources["news"])]})
    cli("tokenizer", "-c", run_file)
    cli("pack", "-c", run_file)
    target = run_file.parent / "volume"
    refusal = cli("push", target, "-c", run_file, "--set", f"sources.news={url}", status=2).stderr
    assert "holds the key" in refusal and "s3cr3t" not in refusal and not target.exists()


def batches(config):
    shards = run_shards(config)
    with Loader(shards, data_order(shards, config.train), rank_samples(0, 8)) as loader:
        return [next(loader).labels.tolist() for _ in range(30)]


@pytest.mark.slow
def test_shards_in_a_bucket_train_in_the_same_order_under_a_cache_limit(run_file, cli, bucket, tmp_path, fork_server):
    small = "--set", "pack.shard_size=4kB", "--set", "pack.compression=zstd"
    cli("tokenizer", "-c", run_file)
    cli("pack", "-c", run_file, *small)
    cli("push", f"{bucket}/v1", "-c", run_file)
    train = {"shards": f"{bucket}/v1/shards", "shuffle_window": 2, "shard_cache": "cache", "shard_cache_limit": "20kB"}
    settings = {"run_dir": "far", "tokenizer": {"use": f"{bucket}/v1/tokenizer"}, "train": train}
    (far := tmp_path / "far.yaml").write_text(json.dumps(settings))
    cli("run", "-c", far, "--until", "pack")
    local = load_config(run_file, ["train.shuffle_window=2", f"train.shard_cache={tmp_path / 'near'}"])
    assert batches(load_config(far)) == batches(local)
    cached, whole = (sum(p.stat().st_size for p in (tmp_path / f).glob("*.cached")) for f in ("cache", "near"))
    assert 0 < cached <= 20_000 < whole
    with pytest.raises(UserError, match="no finished shards"):
        open_shards(f"{bucket}/absent")
    shutil.rmtree(tmp_path / "cache")
    tiny = {"model": {"hidden_size": 32, "layers": 1, "heads": 2}, "wandb": {"mode": "disabled"}}
    train |= {"steps": 2, "global_batch": 2, "workers": 1, "launcher": "local", "device": "cpu"}
    far.write_text(json.dumps(settings | tiny))
    assert "Training is done, at step 2" in cli("train", "-c", far).stdout


@pytest.mark.slow
def test_an_interrupted_push_to_a_bucket_resumes(packed, bucket, monkeypatch, cli):
    monkeypatch.setattr(pushing, "_GROUP_FILES", 6)
    upload, sent = Bucket.upload, []

    def failing(self, key, source):
        if len(sent) >= 10:
            raise RunError("the line dropped")
        upload(self, key, source)
        sent.append(key)

    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr(Bucket, "upload", failing)
        push(packed.parent, bucket)
    with pytest.raises(UserError, match="no finished shards"):
        open_shards(f"{bucket}/shards")
    assert sorted(push(packed.parent, bucket) + sent[1:7]) == sorted(pushed_part(packed.parent))
    assert len(open_shards(f"{bucket}/shards").sources["news"].train) > 0
    with pytest.raises(UserError, match="does not exist"):
        push(packed.parent, bucket.partition("://")[0] + "://absent-bucket")
    cli("pack", "-c", packed, "--context", 32)
    assert "--overwrite" in cli("push", bucket, "-c", packed, status=2).stderr


@pytest.mark.slow
def test_pruning_frees_documents_leaves_all_up_to_date_and_a_source_can_still_be_added(tmp_path, cli):
    def configure(*names):
        sources = {name: str(write_jsonl(tmp_path / f"{name}.jsonl", texts(name, 40))) for name in names}
        settings = {"run_dir": "run", "sources": sources, "executor": {"workers": 1}, "tokenizer": {"vocab_size": 400}}
        (tmp_path / "run.yaml").write_text(json.dumps(settings))
        return "-c", tmp_path / "run.yaml"

    def folders_with_documents():
        return {path.parent.parent.name for path in tmp_path.glob("run/*/*/part-*.parquet")}

    options = configure("ms", "en")
    assert "out of date" in cli("prune", *options, status=2).stderr
    cli("run", *options, "--until", "pack")
    shards = contents(tmp_path / "run/shards/ms")
    cli("prune", *options, "--dry-run")
    assert folders_with_documents() == {"documents", "clean", "dedup"}
    for flags, left in ((), {"dedup"}), (("--all",), set()):
        cli("prune", *options, *flags)
        assert folders_with_documents() == left
        assert not any(pipeline.outdated(load_config(options[1]), pipeline.DATA_STAGES).values())
    cli("run", *configure("ms", "ta"), "--until", "pack")
    assert list(open_shards(tmp_path / "run/shards").sources) == ["ms", "ta"]
    assert contents(tmp_path / "run/shards/ms") == shards
    cli("prune", *options)
    assert not (tmp_path / "run/shards/en").exists()
