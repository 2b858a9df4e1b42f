import itertools
import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mallam.errors import UserError
from mallam.files import FileEntry, content_checksums
from mallam.lease import Lease, LeaseLost
from mallam.ledger import Ledger
from mallam.manifest import Fingerprint, Format, Manifest, damage, read_manifest, why_outdated
from mallam.output import Output, Part

FORMAT = Format("words", 1)


def fingerprint(word):
    return Fingerprint({"stage": {"word": word}})


def make(folder, word, count, calls=None):
    def work(number, scratch):
        (calls if calls is not None else []).append(number)
        (scratch / f"{number}.txt").write_text(word * (number + 1))
        return Part.of(scratch, [f"{number}.txt"])

    with Lease(folder) as lease:
        output = Output(folder, FORMAT, fingerprint(word), lease)
        for number in range(count):
            if str(number) not in output.parts:
                output.add(str(number), work(number, output.scratch))
        return output.commit()


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


class Killed(BaseException):
    pass


def test_a_kill_at_any_rename_leaves_one_whole_output_or_none(tmp_path, monkeypatch):
    make(tmp_path / "unbroken", "new", 3)
    replace = Path.replace
    for fatal in itertools.count():
        folder, renames, calls = tmp_path / str(fatal), itertools.count(), []
        make(folder, "old", 5)

        def dying(source, target, renames=renames, fatal=fatal):
            if next(renames) == fatal:
                raise Killed
            return replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            try:
                make(folder, "new", 3, calls)
                break
            except Killed:
                pass
        manifest = read_manifest(folder)
        assert manifest is None or damage(folder, manifest, read_files=True) is None
        make(folder, "new", 3, calls)
        assert content(folder) == content(tmp_path / "unbroken")
        assert len(calls) <= 4, "at most the part in flight is made twice"
    assert fatal >= 8


def test_the_reason_to_run_again_is_named(tmp_path):
    assert why_outdated(tmp_path / "none", FORMAT, fingerprint("a")) == "it has not run"
    make(tmp_path, "a", 2)
    assert why_outdated(tmp_path, FORMAT, fingerprint("a")) is None
    assert why_outdated(tmp_path, FORMAT, fingerprint("b")) == 'stage.word changed from "a" to "b"'
    (tmp_path / "1.txt").unlink()
    assert "1.txt is missing" in why_outdated(tmp_path, FORMAT, fingerprint("a"))


def test_a_newer_format_is_refused_by_name(tmp_path):
    Manifest(Format("words", 2), Fingerprint(), {}).write(tmp_path)
    with pytest.raises(UserError, match=r"version 2 of the 'words' format.*Upgrade"):
        read_manifest(tmp_path, FORMAT)


def test_a_superseded_writer_cannot_commit(tmp_path):
    with Lease(tmp_path, expiry_seconds=10_000) as sleeper:
        output = Output(tmp_path, FORMAT, fingerprint("a"), sleeper)
        with Lease(tmp_path, expiry_seconds=0.1), pytest.raises(LeaseLost):
            output.commit()
    assert read_manifest(tmp_path) is None


def test_a_ledger_that_does_not_balance_cannot_be_made():
    with pytest.raises(AssertionError, match="missing"):
        Ledger(received=3, kept=1, dropped={"empty": 1})


def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("mallam.files._SETTLE_NANOSECONDS", -1)
    (path := tmp_path / "a").write_text("satu")
    before, status = content_checksums([path], tmp_path / "memory"), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("lima")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert content_checksums([path], tmp_path / "memory") != before


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.dictionaries(st.text(), inner), max_leaves=6
)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.text(), VALUES, max_size=3), st.dictionaries(st.text(), st.text(), max_size=3))
def test_any_manifest_survives_storage(settings, inputs):
    files = {name: FileEntry(len(checksum), checksum) for name, checksum in inputs.items()}
    manifest = Manifest(FORMAT, Fingerprint(settings, inputs), files, settings)
    again = Manifest.from_json(json.loads(json.dumps(manifest.to_json())))
    assert again == manifest and again.fingerprint.digest == manifest.fingerprint.digest
    assert manifest.fingerprint.changes_since(again.fingerprint) == []
    assert Fingerprint(settings, inputs | {"extra input": "1"}).changes_since(again.fingerprint)
