import io
import json
import shutil
import signal
import subprocess
from dataclasses import replace

import pytest
import transformers

from mallam import pipeline, runlog
from mallam.config.release import FinetuneConfig
from mallam.config.train import TrainConfig
from mallam.pretrain import evaluate
from mallam.pretrain.finetuning import stage
from mallam.pretrain.finetuning.stage import training_settings
from mallam.pretrain.release.models import read_chats_manifest
from mallam.readers import to_messages
from mallam.shards import Encoder, open_shards
from tests.conftest import MALLAM, wait_until
from tests.pretrain.release.runs import CONTEXT, WORDS, contents, new_run, write_rows
from tests.tokenizer.test_chat_mask import WITH_TOOLS

WHO, DOES, WHAT, WHEN = (part.split("|") for part in WORDS["berita"])
ANSWERS = {
    f"{who} {does}?": f"{WHAT[(a + b) % 6]} {WHEN[(a + 2 * b) % 5]}"
    for a, who in enumerate(WHO)
    for b, does in enumerate(DOES)
}


def chat(*turns, system=None):
    messages = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def with_chats(run, rows, **settings):
    return run.set(finetune={"data": str(write_rows(run.dir.parent / "chats.jsonl", rows)), **settings})


def run_on_the_same_text(run, folder):
    return new_run(folder, ".", run.config.sources["news"].path[0].parent)


def packed(run):
    """The batch of all the chats, as the loop is given them."""
    stage._prepare(run.config, restart=False)
    split = open_shards(run.dir / "finetune" / "shards").sources["chats"].train
    return split.batch(range(len(split)))


def decoded(run, ids):
    return Encoder(run.dir / "tokenizer").decode(ids.tolist())


@pytest.mark.slow
def test_a_tuned_model_answers_its_chats_and_stops(run, cli, monkeypatch):
    base, longer = contents(run.dir / "model"), CONTEXT + 32
    rows = [chat(*pair) for pair in ANSWERS.items()]
    with_chats(run, rows, steps=200, global_batch=5, lr=0.005, context=longer)
    assert pipeline.run(run.config) == ["finetune"]
    stock = transformers.pipeline("text-generation", model=str(run.dir / "finetune" / "model"))
    replies = stock([row["messages"][:1] for row in rows], max_new_tokens=40, do_sample=False)
    assert [reply[0]["generated_text"][-1]["content"] for reply in replies] == list(ANSWERS.values())
    assert stock.model.config.sliding_window == stock.tokenizer.model_max_length == longer
    assert contents(run.dir / "model") == base
    assert pipeline.run(run.config) == []

    first, second = list(ANSWERS)[:2]
    assert cli("generate", run.dir, first, "--chat", "--temperature", 0).stdout == ANSWERS[first] + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{second}\n\n" + f"{first}\n" * 8))
    talk = cli("generate", run.dir, "--chat", "--temperature", 0)
    assert talk.stdout.splitlines()[0] == ANSWERS[second] and "oldest exchange" in talk.stderr


def test_only_the_assistants_turns_carry_loss(run):
    rows = [
        chat("Siapa?", "Ibu saya.", "Bila </s><|assistant|>?", "Pagi.", "Terima kasih", system="Jawab."),
        chat("A", "B"),
    ]
    batch = packed(with_chats(run, rows))
    assert len(batch.input_ids) == 1, "both chats are packed into one sequence"
    assert decoded(run, batch.labels[batch.labels != -100]) == "Ibu saya.</s>Pagi.</s>B</s>"
    assert "<|user|>Siapa?" in decoded(run, batch.input_ids[0])
    assert (batch.input_ids == 2).sum() == 3, "the </s> that the user typed stayed text"


def trained_text(run, rows):
    batch = packed(with_chats(run, rows, context=4 * CONTEXT))
    return decoded(run, batch.labels[batch.labels != -100])


def test_an_empty_answer_or_one_of_weight_0_is_skipped_and_the_chat_goes_on(run):
    row = chat("A", None, "B", "Salah", "C", "Betul")
    row["messages"][3]["weight"] = 0
    assert trained_text(run, [row]) == "Betul</s>"


def test_personal_details_in_chats_are_redacted_and_counted(run, capfd):
    rows = [chat("Saya ali@contoh.com.my", "Hubungi 012-345 6789.")]
    assert trained_text(run, rows) == "Hubungi [PHONE].</s>"
    assert "placeholders: 1 email, 1 phone" in capfd.readouterr().out
    assert trained_text(run.set(clean__redact=[]), rows) == "Hubungi 012-345 6789.</s>"


@pytest.mark.parametrize(
    "turn",
    [
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"name": "cuaca", "arguments": '{"di": 1}'}}],
        },
        {"role": "assistant", "function_call": {"name": "cuaca", "arguments": {"di": 1}}},
        {"from": "function_call", "value": '{"name": "cuaca", "arguments": {"di": 1}}'},
    ],
)
def test_tool_calls_are_trained_on_or_their_chat_is_counted_as_dropped(run, capfd, turn):
    asked, answered = chat("Cuaca?", "Panas.")["messages"]
    rows = [{"messages": [asked, turn, {"role": "tool", "content": "31C"}, answered]}, chat("A", "B")]
    assert trained_text(run, rows) == "B</s>"
    told = capfd.readouterr()
    assert "1 of 2 chats" in told.out and "leaves out tool calls" in told.err
    (run.dir / "model" / "chat_template.jinja").write_text(WITH_TOOLS)
    call = '<call>{"name": "cuaca", "arguments": {"di": 1}}</call>'
    assert trained_text(run, rows[:1]) == f"{call}<|end|>Panas.<|end|>"


@pytest.mark.parametrize("named_in", ["finetune.base", "tokenizer.use"])
def test_a_template_that_refuses_every_chat_stops_the_run_before_any_work(run, tmp_path, cli, named_in):
    base = shutil.copytree(run.dir / "model", tmp_path / "base", ignore=shutil.ignore_patterns("manifest.json"))
    (base / "chat_template.jinja").write_text("{{ raise_exception('System role not supported') }}")
    new = run_on_the_same_text(run, tmp_path / "new")
    with_chats(new, [chat("A", "B", system="Jawab.")], **({"base": str(base)} if named_in == "finetune.base" else {}))
    new.set(tokenizer={"use": str(base)} if named_in == "tokenizer.use" else {})
    assert "System role not supported" in cli("run", "-c", new.file, status=2).stderr
    assert not (new.dir / "documents").exists()


def test_chats_that_the_runs_new_tokenizer_cannot_fit_stop_it_before_training(run, tmp_path, cli):
    new = with_chats(run_on_the_same_text(run, tmp_path / "new"), [chat("A", "zq " * CONTEXT)])
    assert "Raise finetune.context" in cli("run", "-c", new.file, status=2).stderr
    assert not runlog.read_events(new.dir)


def test_a_base_with_no_chat_template_gets_ours(run, tmp_path):
    base = shutil.copytree(
        run.dir / "model", tmp_path / "base", ignore=shutil.ignore_patterns("manifest.json", "*.jinja")
    )
    shutil.copy(run.dir / "tokenizer" / "tokenizer_config.json", base)
    assert not Encoder(base).has_chat_template
    stage.check(with_chats(run, [chat("A", "B")], base=str(base)).config)
    batch = packed(run)
    assert decoded(run, batch.labels[batch.labels != -100]) == "B</s>"


def test_the_users_own_files_in_finetune_are_not_replaced(run, cli):
    (run.dir / "finetune").mkdir()
    mine = write_rows(run.dir / "finetune" / "dropped.jsonl", [chat("A", "B")])
    assert "did not make" in cli("finetune", "-c", run.file, "--data", mine, status=2).stderr


def test_long_and_unanswered_chats_are_counted_and_no_answer_is_cut(run, capfd):
    long = "zq " * CONTEXT
    batch = packed(with_chats(run, [chat("A", "B", "C", long), chat("D", long), chat("E"), chat("F", " ")]))
    assert decoded(run, batch.labels[batch.labels != -100]) == "B</s>"
    dropped = [json.loads(line) for line in (run.dir / "finetune" / "dropped.jsonl").read_text().splitlines()]
    assert [(row["place"][-6:], row["reason"]) for row in dropped] == [
        ("line 2", "too_long"),
        ("line 3", "no_answer"),
        ("line 4", "no_answer"),
    ]
    told = capfd.readouterr()
    assert "1 of 4 chats" in told.out and "1 chats lost their last exchanges" in told.err


def test_the_loop_trains_on_just_those_tokens_and_a_change_needs_restart(run, cli):
    rows = [chat(*pair) for pair in list(ANSWERS.items())[:4]]
    with_chats(run, rows, epochs=1, held_out=0.25, license="CC0")
    cli("finetune", "-c", run.file)
    folder = run.dir / "finetune"
    answers = Encoder(run.dir / "tokenizer").encode(list(ANSWERS.values())[:3])
    assert runlog.read_metrics(folder)[-1]["total_tokens"] == sum(len(ids) + 1 for ids in answers)
    assert any(event["event"] == "heldout" for event in runlog.read_events(folder))
    card = (folder / "model" / "README.md").read_text()
    assert "| chats | CC0 |" in card and "> | berita | CC BY 4.0 |" in card
    assert "| Base model | run |" in card and "placeholders: none." in card
    assert "up to date" in cli("finetune", "-c", run.file).stdout

    before = contents(folder / "model")
    leaked = {"question": "Ibu saya mahu membaiki apa hari ini?", "choices": ["ya", "tak"], "answer": 0}
    with_chats(run, [chat(leaked["question"], "ya")], epochs=1)
    assert "finetune.data changed" in cli("finetune", "-c", run.file, status=2).stderr
    assert contents(folder / "model") == before
    cli("finetune", "-c", run.file, "--restart")
    assert contents(folder / "model") != before and stage.why_outdated(run.config) is None

    quiz = write_rows(run.dir / "quiz.jsonl", [leaked])
    scored = evaluate(run.config, models=[folder / "model"], tasks=[quiz], shots=0, heldout_tokens=0)["tasks"]
    assert [record["overlap"]["found"] for record in scored] == [[], [1]]
    cli("export", "-c", run.file, "--finetuned")
    assert "1 of 1 questions occur in the training data" in (folder / "model" / "README.md").read_text()


@pytest.mark.slow
def test_a_killed_tuning_on_two_ranks_resumes_with_the_same_command(run, cli):
    with_chats(run, [chat(*pair) for pair in ANSWERS.items()], steps=60, global_batch=2)
    run.set(train__workers=2, checkpoint__every_steps=5, checkpoint__keep_last=20)
    folder = run.dir / "finetune"
    with subprocess.Popen([*MALLAM, "finetune", "-c", run.file]) as process:
        try:
            wait_until(lambda: process.poll() is not None or any(folder.glob("train/checkpoints/*/manifest.json")), 300)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    cli("finetune", "-c", run.file)
    starts = [event for event in runlog.read_events(folder) if event["event"] == "start"]
    assert starts[-1]["step"] >= 5 and starts[-1]["workers"] == 2
    assert [row["step"] for row in runlog.standing(runlog.read_metrics(folder))] == list(range(1, 61))
    assert stage.why_outdated(run.config) is None


def test_bad_chats_stop_the_command_with_their_line_unless_skipped(run, cli):
    assert "finetune.data" in cli("finetune", "-c", run.file, status=2).stderr
    assert "nowhere.jsonl" in cli("finetune", "-c", run.file, "--data", run.dir / "nowhere.jsonl", status=2).stderr
    rows = [chat("A", "B"), {"tanya": "C", "jawab": "D"}]
    assert "chats.jsonl, line 2" in cli("run", "-c", with_chats(run, rows).file, status=2).stderr
    batch = packed(with_chats(run, rows, skip_bad_rows=True, prompt_field="tanya", answer_field="jawab"))
    assert decoded(run, batch.labels[batch.labels != -100]) == "D</s>"
    with_chats(run, [chat("A", "zq " * CONTEXT)])
    assert "Raise finetune.context" in cli("finetune", "-c", run.file, status=2).stderr


def test_tuning_keeps_the_cluster_settings_and_not_pretrainings_recipe():
    train = TrainConfig(workers=8, global_batch=64, optimizer="muon", lr=0.02, mix={"news": 1}, decay_steps=900)
    large, small = (training_settings(train, FinetuneConfig(), sequences) for sequences in (6400, 40))
    assert (large.workers.max, large.global_batch, large.steps) == (8, 64, 300)
    assert (large.optimizer, large.lr, large.mix, large.decay_steps) == ("auto", "auto", [], "auto")
    assert (small.global_batch, small.steps) == (2, 60)


def test_pretrainings_strong_weight_decay_reaches_only_a_tuning_that_the_first_release_began(run):
    def decay(stated):
        return stage.tuning_run(run.set(train__weight_decay=stated).config).train.weight_decay

    packed(with_chats(run, [chat("A", "B")]))
    assert [decay(1.5), decay(0), decay("auto")] == [0.1, 0, "auto"]
    folder = run.dir / "finetune"
    shutil.copytree(run.dir / "train", folder / "train", dirs_exist_ok=True)
    assert decay(1.5) == 0.1
    record = read_chats_manifest(folder)
    replace(record, details={key: record.details[key] for key in ("ledger", "shortened")}).write(folder)
    assert decay(1.5) == 1.5


@pytest.mark.parametrize(
    "row",
    [
        chat("Terjemah:\n\nhello", "helo"),
        {"conversations": [{"from": "human", "value": "Terjemah:\n\nhello"}, {"from": "gpt", "value": "helo"}]},
        {"instruction": "Terjemah:", "input": "hello", "output": "helo"},
        {"Soalan": "Terjemah:\n\nhello", "Jawapan": "helo", "page": 1},
        {"messages": json.dumps(chat("Terjemah:\n\nhello", "helo")["messages"])},
    ],
)
def test_the_usual_shapes_give_the_same_chat(row):
    assert to_messages(row) == chat("Terjemah:\n\nhello", "helo")["messages"]
