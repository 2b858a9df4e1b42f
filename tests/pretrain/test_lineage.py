"""Resuming, pruning and fencing, on real folders with no training."""

import itertools
import os
import shutil
import threading

import pytest

from mallam import runlog
from mallam.config import RunConfig
from mallam.errors import UserError
from mallam.lease import Lease, LeaseLost
from mallam.pretrain.checkpoints import (
    Checkpoint,
    CheckpointManager,
    Reader,
    every_folder,
    find_checkpoint,
    list_checkpoints,
    roll_back_to,
)
from mallam.pretrain.outcomes import GaveUp
from mallam.pretrain.recovery.spikes import Rollback

from .stored import random_tensors, write_files

SHAPES = {"w": (10,)}


class Attempt:
    def __init__(self, run_dir, **settings):
        settings = {"every_steps": 10, "keep_last": 9, "patience_seconds": 0} | settings
        self.config = RunConfig(run_dir=run_dir, checkpoint=settings)
        with Lease(runlog.folder(run_dir)) as lease:
            self.fence = lease.fence
        self.manager = CheckpointManager(self.config, self.fence)
        self.loaded = next(self.manager.candidates(), None)
        self.manager.begin(self.loaded)

    def save(self, *steps, safe=None):
        for step in steps:
            checkpoint = Checkpoint.of(self.config.run_dir, step, self.fence.attempt)
            fields = write_files(checkpoint, random_tensors(SHAPES), SHAPES, 2)
            self.manager.commit(checkpoint, fields | {"reason": "minutes" if step % 10 else "steps"})
            self.manager.prune(step - 2 if safe is None else safe)
        return self


def names(checkpoints):
    return [checkpoint.name.removeprefix("step-") for checkpoint in checkpoints]


def test_after_a_rollback_and_a_kill_the_abandoned_checkpoint_is_not_resumed(tmp_path):
    Attempt(tmp_path).save(10, 20, 30).manager.roll_back(Rollback(33, 20, "spike", 0.5, 40, 5))
    for _ in range(2):  # each is killed before it saves
        again = Attempt(tmp_path)
        assert again.loaded.name == "step-20-a1"
        assert [rollback.lr_factor for rollback in again.manager.lineage.rollbacks] == [0.5]
    again.save(25)
    assert names(every_folder(tmp_path)) == ["10-a1", "20-a1", "25-a3"]


def test_a_leftover_worker_can_neither_commit_nor_prune(tmp_path):
    old = Attempt(tmp_path, keep_last=1).save(10, 20)
    Attempt(tmp_path)
    with pytest.raises(LeaseLost):
        old.save(30)
    with pytest.raises(LeaseLost):
        old.manager.prune(99)
    assert names(list_checkpoints(tmp_path)) == ["10-a1", "20-a1"]


def test_a_commit_that_slips_past_the_fence_is_not_on_the_line(tmp_path):
    Attempt(tmp_path).save(10)
    Attempt(tmp_path)
    late = Checkpoint.of(tmp_path, 20, 1)
    late.commit(write_files(late, random_tensors(SHAPES), SHAPES, 1))
    assert Attempt(tmp_path).loaded.name == "step-10-a1"


class Killed(BaseException):
    pass


def test_a_kill_at_each_write_of_a_save_leaves_a_sound_checkpoint(tmp_path, monkeypatch):
    resumed = set()
    for fatal in itertools.count():
        attempt, calls = Attempt(tmp_path / str(fatal), keep_last=1).save(10, safe=10), itertools.count()

        def dying(real, fatal=fatal, calls=calls):
            def call(*arguments, **options):
                if next(calls) >= fatal:
                    raise Killed
                return real(*arguments, **options)

            return call

        try:
            with monkeypatch.context() as patch:
                for name in ("fsync", "replace", "unlink", "mkdir", "rmdir"):
                    patch.setattr(os, name, dying(getattr(os, name)))
                attempt.save(20, safe=20)
        except Killed:
            loaded = Attempt(tmp_path / str(fatal)).loaded
            assert len(Reader(loaded, 0).read("w", 0, 10)) == 10
            resumed.add(loaded.step)
        else:
            break
    assert resumed == {10, 20}


def test_the_last_n_every_kth_and_the_way_back_are_kept(tmp_path):
    Attempt(tmp_path, keep_last=2, keep_every=40).save(*range(10, 70, 10), 63, 66, 69)
    assert names(every_folder(tmp_path)) == ["40-a1", "60-a1", "66-a1", "69-a1"]


def test_pruning_spares_the_next_save_that_a_quicker_rank_has_begun(tmp_path):
    attempt, following = Attempt(tmp_path, keep_last=1).save(10), Checkpoint.of(tmp_path, 21, 1)
    fields = write_files(following, random_tensors(SHAPES), SHAPES, 2)
    attempt.save(20, safe=20).manager.commit(following, fields)
    assert names(every_folder(tmp_path)) == ["20-a1", "21-a1"]
    assert len(Reader(following, 0).read("w", 0, 10)) == 10


def test_the_way_back_is_kept_while_a_spike_builds(tmp_path):
    attempt = Attempt(tmp_path, keep_last=1).save(10, 20).save(30, 40, safe=25)
    assert names(every_folder(tmp_path)) == ["20-a1", "40-a1"]
    assert attempt.manager.way_back(25) == 20


@pytest.mark.parametrize("harm", [lambda path: path.write_text("{"), lambda path: path.unlink()])
def test_a_damaged_one_is_set_aside_never_deleted_and_never_counted_as_kept(tmp_path, harm):
    Attempt(tmp_path).save(10, 20)
    harm(find_checkpoint(tmp_path).path / "manifest.json")
    attempt = Attempt(tmp_path, keep_last=1)
    assert attempt.loaded.step == 10
    attempt.save(15, safe=15).save(30, safe=30)
    assert names(every_folder(tmp_path)) == ["20-a1", "30-a2"]
    assert [event["checkpoint"] for event in runlog.read_events(tmp_path)] == ["step-20-a1"]


def test_with_every_checkpoint_gone_the_run_never_starts_again_unasked(tmp_path):
    first = Attempt(tmp_path).save(10, 20)
    shutil.rmtree(runlog.folder(tmp_path) / "checkpoints")
    for _ in range(2):
        with pytest.raises(GaveUp, match="damaged or missing"):
            Attempt(tmp_path)
    with Lease(runlog.folder(tmp_path)) as lease:
        roll_back_to(first.config, lease.fence, 0)
    assert Attempt(tmp_path).loaded is None


def test_a_manifest_that_shows_late_is_waited_for(tmp_path):
    Attempt(tmp_path).save(10, 20)
    manifest = find_checkpoint(tmp_path).path / "manifest.json"
    threading.Timer(0.3, manifest.rename(tmp_path / "hidden").rename, [manifest]).start()
    assert Attempt(tmp_path, patience_seconds=60).loaded.step == 20


def test_checkpoints_copied_without_their_records_still_know_their_line(tmp_path):
    Attempt(tmp_path).save(10, 20, 30).manager.roll_back(Rollback(33, 10, "spike", 0.5, 40, 5))
    Attempt(tmp_path, keep_every=10).save(20)
    shutil.rmtree(runlog.folder(tmp_path) / "attempts")
    assert names(list_checkpoints(tmp_path)) == ["10-a1", "20-a2"]


def test_a_rollback_by_hand_keeps_the_checkpoint_that_it_leaves(tmp_path):
    first = Attempt(tmp_path).save(10, 20, 30)
    with pytest.raises(UserError, match="It has these steps: 10, 20, 30"):
        roll_back_to(first.config, first.fence, 15)
    roll_back_to(first.config, first.fence, 10)
    Attempt(tmp_path).save(20)
    assert names(every_folder(tmp_path)) == ["10-a1", "20-a2", "30-a1"]
