import json
import math
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mallam import pipeline, runlog
from mallam.lease import Lease
from mallam.pretrain import evaluate
from mallam.pretrain.checkpoints import find_checkpoint, find_origin, fork
from mallam.pretrain.evaluation import evaluator, stage
from mallam.pretrain.evaluation.texts import file_passages, unseen_passages
from mallam.pretrain.release.models import checkpoint_model
from mallam.report import write_report
from mallam.report.provenance import step_documents
from mallam.shards import held_out_documents, run_shards
from tests.pretrain.release.runs import CONTEXT, PLANTED, articles, new_run, write_rows

TERSE = {"objective": "", "instruction": "", "question": "", "answer": ":"}


def question(text, answer=0):
    return {"question": text, "choices": ["telah membeli", "zxq vwk"], "answer": answer}


def results(run):
    return json.loads((run.dir / "eval" / "results.json").read_text())


@pytest.fixture
def quiz(tmp_path):
    return write_rows(tmp_path / "quiz.jsonl", [question(who) for who in ("Ibu saya", "Seorang petani", "Pelajar")])


@pytest.fixture
def stranger(run, tmp_path):
    """A model of another architecture, which mallam did not make."""
    config = AutoConfig.for_model("gpt2", vocab_size=600, n_embd=16, n_head=2, n_layer=1, n_positions=200)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "gpt2")
    AutoTokenizer.from_pretrained(run.dir / "tokenizer").save_pretrained(tmp_path / "gpt2")
    return tmp_path / "gpt2"


def test_the_stage_beats_the_unigram_model_on_each_source_and_prints_both(run, cli):
    stored = results(run)
    (record,) = stored["heldout"]
    assert record["model"]["id"] == stored["current"]
    assert (list(record["sources"]), list(record["languages"])) == (["berita", "news"], ["en", "ms"])
    printed = cli("eval", "-c", run.file).stdout
    for measure in record["sources"].values():
        assert measure["loss"] < measure["unigram_loss"] - 1 < math.log(600) - 2
        assert f"{measure['loss']:.4g}" in printed and f"{measure['unigram_loss']:.4g}" in printed


def test_bits_per_byte_are_those_of_stock_transformers(run, tmp_path):
    text = "Ibu saya telah membeli 早餐 <s> di pasar."
    path = write_rows(tmp_path / "own.jsonl", [{"text": text, "lang": "ms"}])
    (record,) = evaluate(models=[run.dir / "model"], texts=[path])["heldout"]
    ids = AutoTokenizer.from_pretrained(run.dir / "model")(
        text, split_special_tokens=True, return_tensors="pt"
    ).input_ids
    assert ids.tolist()[0].count(1) == 1
    with torch.no_grad():
        loss = AutoModelForCausalLM.from_pretrained(run.dir / "model")(ids, labels=ids).loss.item()
    assert record["languages"]["ms"]["loss"] == pytest.approx(loss, rel=1e-5)
    bits = loss * (ids.numel() - 1) / math.log(2)
    assert record["sources"]["own"]["bits_per_byte"] == pytest.approx(bits / len(text.encode()), rel=1e-5)


def test_the_held_out_tokens_are_capped(run):
    (record,) = evaluate(run.config, heldout_tokens=200)["heldout"]
    assert [measure["tokens"] for measure in record["sources"].values()] == pytest.approx([100, 100], abs=2)


def test_models_are_scored_side_by_side_on_the_same_text(run, stranger, capfd):
    scored = evaluate(run.config, steps=[20, 40], models=[run.dir / "model", stranger])["heldout"]
    early, late, exported, untrained = (record["total"] for record in scored)
    assert len({total["bytes"] for total in (early, late, exported, untrained)}) == 1
    assert late["bits_per_byte"] < early["bits_per_byte"] < untrained["bits_per_byte"]
    assert exported["loss"] == pytest.approx(late["loss"], abs=1e-6)
    assert untrained["unigram_loss"] is None
    assert "step 20, bits/byte  step 40, bits/byte" in capfd.readouterr().out


def test_faulty_rows_and_long_prompts_are_named_and_counted(run, tmp_path, cli):
    rows = [question("Ibu"), question("Ayah", None), question("Adik", [0, 1]), question("kata " * CONTEXT)]
    run.set(eval__prompt=TERSE)
    told = cli("eval", "-c", run.file, "--task", write_rows(tmp_path / "t.jsonl", rows), "--shots", "0")
    (record,) = results(run)["tasks"]
    assert (record["rows"], record["score"]["scored"]) == (4, 1) and "1 of 4" in told.stdout
    for line, phrase in enumerate(["no right answer", "more than one right answer", "longer than the context"], 2):
        assert f"{phrase}: line {line} (" in told.stderr
    assert [row["line"] for row in record["unscored"]] == [2, 3, 4]
    assert len((run.dir / "eval" / record["answers"]).read_text().splitlines()) == 1


def test_a_model_picks_the_words_that_it_has_learnt(run, quiz):
    scored = evaluate(run.config, tasks=[quiz], shots=[0, 1], prompt={**TERSE, "answer_with": "text"})["tasks"]
    assert [(record["shots"], record["score"]["accuracy"]) for record in scored] == [(0, 1.0), (1, 1.0)]


@pytest.mark.parametrize("documents_kept", [True, False])
def test_questions_in_the_training_data_are_counted(run, tmp_path, documents_kept):
    if not documents_kept:
        shutil.rmtree(run.dir / "dedup")
    texts = ["Di manakah letaknya gunung yang paling tinggi?", PLANTED.upper().replace("ITU", "<u>itu</u>"), "Ibu saya"]
    path = write_rows(tmp_path / "t.jsonl", map(question, texts))
    (record,) = evaluate(run.config, tasks=[path], shots=0, heldout_tokens=0, prompt=TERSE)["tasks"]
    assert record["overlap"] == {"found": [2], "searched": 2, "too_short": 1}


def test_a_strangers_model_needs_no_run_and_claims_no_clean_data(stranger, quiz, tmp_path, cli):
    told = cli("eval", "--model", stranger, "--task", quiz, "--shots", "0", "--limit", 2, "--out", tmp_path / "out")
    (record,) = json.loads((tmp_path / "out" / "results.json").read_text())["tasks"]
    assert (record["score"]["scored"], record["overlap"], record["model"]["context"]) == (2, None, 200)
    assert "was not searched" in told.stdout


def test_the_vote_is_seeded_and_counts_what_it_cannot_parse(stranger, quiz):
    first, second = (evaluate(models=[stranger], tasks=[quiz], shots=0, method="vote")["tasks"][0] for _ in "12")
    assert first == second
    assert [len(answer["sampled"]) for answer in first["answers"]] == [5, 5, 5]
    assert first["unanswered"] == [answer["line"] for answer in first["answers"] if answer["pick"] is None]
    assert first["score"]["scored"] == 3


def test_a_new_task_outdates_the_stage_and_only_it_is_scored(run, quiz, cli, monkeypatch):
    assert stage.why_outdated(run.config) is None
    run.set(eval__tasks=str(quiz), eval__shots=0)
    assert "quiz.jsonl" in stage.why_outdated(run.config)
    monkeypatch.delattr(evaluator.Evaluator, "score_text")
    cli("eval", "-c", run.file)
    assert stage.why_outdated(run.config) is None
    assert (len(results(run)["heldout"]), len(results(run)["tasks"])) == (1, 1)
    write_rows(quiz, [question("Lain")])
    assert "changed" in stage.why_outdated(run.config)


def test_a_damaged_newest_checkpoint_does_not_keep_training_from_its_turn(run, quiz):
    (find_checkpoint(run.dir).path / "manifest.json").write_text("{")
    stage.check(run.set(eval__tasks=str(quiz)).config)
    assert stage.why_outdated(run.config)


def test_mistakes_are_told_in_one_message(run, quiz, tmp_path, cli):
    assert "20, 40" in cli("eval", "-c", run.file, "--step", 7, status=2).stderr
    assert "does not exist" in cli("eval", "--model", tmp_path / "typo", "--task", quiz, status=2).stderr
    assert "too few for 3 shots" in cli("eval", "-c", run.file, "--task", quiz, "--shots", 3, status=2).stderr
    assert "more than 2 shots" in cli("eval", "-c", run.file, "--task", quiz).stderr
    assert "on letters" in cli("eval", "-c", run.file, "--method", "vote", "--answer-with", "text", status=2).stderr
    assert "missing.jsonl" in cli("run", "-c", run.file, "--set", "eval.tasks=missing.jsonl", status=2).stderr
    assert "--model" in cli("eval", "--task", quiz, status=2).stderr
    (run.dir / "eval" / "results.json").write_text('{"format": "evaluation", "version": 99}')
    assert "version 99" in cli("eval", "-c", run.file, status=2).stderr


def with_context(run, folder, context):
    """The run's model as someone else's, which declares another context."""
    shutil.copytree(run.dir / "model", folder, ignore=shutil.ignore_patterns("manifest.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": context}))
    return folder


def test_equal_weights_score_equally_whatever_context_they_declare(run, tmp_path, cli):
    card, alone = (run.dir / "model" / "README.md").read_text(), results(run)["heldout"][0]
    rows = [question("Ibu saya"), question("Ibu saya " * 12)]
    models = [with_context(run, tmp_path / f"ctx-{context}", context) for context in (24, 4 * CONTEXT)]
    settings = {"shots": 0, "prompt": {**TERSE, "answer_with": "text"}, "tasks": write_rows(tmp_path / "t.jsonl", rows)}
    scored = evaluate(run.config, models=models)["heldout"]
    assert [record["total"]["loss"] for record in scored] == pytest.approx([scored[0]["total"]["loss"]] * 3)
    assert scored[0]["total"]["loss"] != alone["total"]["loss"]
    cli("export", "-c", run.file)
    assert (run.dir / "model" / "README.md").read_text() == card, "the run's own figure stays"
    assert [record["score"]["scored"] for record in evaluate(models=models, **settings)["tasks"]] == [1, 1]


@pytest.mark.parametrize("documents_kept", [True, False])
def test_no_model_is_scored_on_text_that_it_trained_on(run, tmp_path, cli, documents_kept):
    other = new_run(tmp_path / "other", ".", tmp_path).set(tokenizer={"use": str(run.dir / "tokenizer")})
    fresh = [{"text": f"Catatan {n}: " + " ".join(f"kata{n * m}" for m in range(30))} for n in range(1, 41)]
    recleaned = [{"text": "Berita: " + row["text"].upper()} for row in list(articles("berita"))[:40]]
    other.set(sources={"lama": {"path": str(write_rows(tmp_path / "lama.jsonl", recleaned))}})
    other.set(sources__baru={"path": str(write_rows(tmp_path / "baru.jsonl", fresh))})
    pipeline.run(other.set(pack__held_out={"fraction": 0.25}).config, until="pack")
    if not documents_kept:
        shutil.rmtree(run.dir / "dedup")
    told = cli("eval", "-c", other.file, "--model", run.dir / "model")
    (record,) = results(other)["heldout"]
    held_out_there = results(run)["heldout"][0]["sources"]["berita"]["documents"]
    assert record["sources"].get("lama", {"documents": 0})["documents"] <= held_out_there < 9
    assert record["sources"]["baru"]["documents"] >= 5 and f"{run.dir} trained on them" in told.stderr
    seen = write_rows(tmp_path / "seen.jsonl", [row for row in articles("berita") if PLANTED in row["text"]][:1])
    assert "trained on all the text" in cli("eval", "--model", run.dir, "--text", seen, status=2).stderr


@pytest.mark.parametrize("origin", ["run:20", "run/train/checkpoints/step-20-a1"])
def test_a_fork_is_not_scored_on_text_that_its_parent_trained_on(run, tmp_path, monkeypatch, origin):
    """Also from another working folder, and once the parent has pruned that checkpoint."""
    config = new_run(tmp_path / "forks" / "fork", ".", tmp_path).config
    shutil.copytree(run.dir / "tokenizer", config.data_dir / "tokenizer")
    monkeypatch.chdir(tmp_path)
    with Lease(runlog.folder(config.run_dir)) as lease:
        fork(config, lease.fence, origin, find_origin(origin))
    monkeypatch.chdir(config.run_dir)
    find_checkpoint(run.dir, 20).remove()
    fresh = {"text": " ".join(f"kata{n}" for n in range(30))}
    passages = file_passages([write_rows(tmp_path / "text.jsonl", [next(articles("berita")), fresh])])
    model = checkpoint_model(config, find_checkpoint(config.run_dir))
    assert [passage.text for passage in unseen_passages(passages, [model])] == [fresh["text"]]


def test_added_text_is_trained_on_and_what_it_repeats_of_the_held_out_text_is_not_scored(run, tmp_path, cli):
    repeated = held_out_documents(run_shards(run.config), "news").to_pylist()[0]
    week = [{"text": f"Catatan {n}: " + " ".join(f"kata{n * m}" for m in range(30))} for n in range(1, 21)]
    # Dedup prefers the earlier source's copy to the document that the later one holds out.
    path = write_rows(tmp_path / "berita.jsonl", [*articles("berita"), *week, {"text": repeated["text"]}])
    run.set(sources__berita__path=str(path), pack__keep_in_use=True)
    assert "the text of berita+1 was added" in cli("run", "-c", run.file, status=2).stderr

    before = results(run)["heldout"][0]["sources"]["news"]["documents"]
    run.set(train__steps=44, train__mix={"berita": 3, "news": 1})
    assert f"{run.dir} trained on them" in cli("run", "-c", run.file, "--until", "eval").stderr
    assert results(run)["heldout"][-1]["sources"]["news"]["documents"] == before - 1
    read = {step: step_documents(run.config, step, None) for step in range(37, 45)}
    steps = [step for step, rows in read.items() for row in rows if row["text"] and "Catatan" in row["text"]]
    assert steps and min(steps) > 40


def test_a_continued_model_is_scored_beside_its_base_and_its_card_names_it(run, tmp_path, cli):
    base = with_context(run, tmp_path / "models--team--asas" / "snapshots" / "0a1b", 4 * CONTEXT)
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n# Asas")
    more = new_run(tmp_path / "more", run.dir, tmp_path).set(sources={}, model={"init_from": str(base)}, train__steps=2)
    assert "The base model scores better" in cli("run", "-c", more.set(train__lr=0.1).file).stderr
    ours, theirs = results(more)["heldout"]
    assert (theirs["model"]["name"], theirs["windows"]) == ("base", ours["windows"])
    assert theirs["total"]["loss"] == pytest.approx(results(run)["heldout"][0]["total"]["loss"])
    assert "base, bits/byte" in cli("eval", "-c", more.file).stdout
    card = (more.dir / "model" / "README.md").read_text()
    for fact in ('base_model: "team/asas"', "from team/asas", "weights too | apache-2.0 |", "Base, bits/byte"):
        assert fact in card
    assert str(tmp_path) not in card


def test_own_text_is_scored_by_language_though_its_rows_name_none(tmp_path):
    rows = [next(articles(source)) for source in ("news", "berita")]
    assert [passage.language for passage in file_passages([write_rows(tmp_path / "own.jsonl", rows)])] == ["en", "ms"]


def test_pairs_and_filled_gaps_are_compared_as_whole_sentences(run, tmp_path):
    good = ["Ibu saya telah membeli perahu kayu", "Pelajar universiti sedang menjual wang simpanan"] * 2
    rows = [{"correct": text, "wrong": " ".join(reversed(text.split()))} for text in good]
    gaps = [question("Ibu saya ____ perahu kayu ."), question("Ibu saya")]
    tasks = [write_rows(tmp_path / "pairs.jsonl", rows), write_rows(tmp_path / "gaps.jsonl", gaps)]
    pairs, filled = evaluate(models=[run.dir], tasks=tasks, prompt={"answer_with": "gap"})["tasks"]
    assert (pairs["shots"], pairs["score"]["accuracy"], pairs["score"]["commonest_accuracy"]) == (0, 1, 0.5)
    assert (filled["score"]["accuracy"], filled["unscored"][0]["reason"]) == (1, "no_gap")
    text = write_rows(tmp_path / "good.jsonl", [{"text": text} for text in good])
    (as_text,) = evaluate(models=[run.dir], texts=[text])["heldout"]
    assert pairs["answer_bits_per_byte"] == pytest.approx(as_text["total"]["bits_per_byte"], rel=1e-4)


def test_another_programs_results_are_not_overwritten(run, quiz, tmp_path, cli):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "results.json").write_text("{}")
    cli("eval", "--model", run.dir, "--task", quiz, "--out", tmp_path / "mine", status=2)
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["{}"]


def test_the_reports_heading_gives_the_figure_of_the_eval_stage(run, tmp_path):
    loss = results(run)["heldout"][0]["total"]["loss"]
    evaluate(run.config, models=[with_context(run, tmp_path / "short", 16)])
    page = write_report(run.config).read_text()
    assert f"<dd>{loss:.2f} on held-out text</dd>" in page and page.count(" on held-out text</dd>") == 1
    assert page.count("Models compared") == 1


def test_tasks_are_scored_during_training_as_eval_scores_them(run, quiz, tmp_path, cli):
    sentences = [{"correct": f"Ibu saya {verb}", "wrong": f"{verb} saya Ibu"} for verb in ("akan meminjam", "kayu")]
    pairs = write_rows(tmp_path / "pairs.jsonl", sentences)
    assert "eval.tasks" in cli("train", "-c", run.file, "--set", "train.tasks_every=2", status=2).stderr
    run.set(eval={"tasks": [str(quiz), str(pairs)], "shots": 0, "prompt": TERSE | {"answer_with": "text"}})
    run.set(train__steps=43, train__tasks_every=2, train__workers=2)
    assert "Step 42: quiz" in cli("train", "-c", run.file).stdout
    early, last = run.events("tasks")
    assert (early["step"], last["step"]) == (42, 43)
    for record in evaluate(run.config, heldout_tokens=0)["tasks"]:
        ours = last["scores"][record["task"]]
        assert ours["accuracy"] == record["score"]["accuracy"]
        assert ours["answer_bits_per_byte"] == pytest.approx(record["answer_bits_per_byte"], rel=1e-4)
    bits = f"{last['scores']['pairs']['answer_bits_per_byte']:.3f}"
    assert bits in cli("status", "-c", run.file).stdout and bits in write_report(run.config).read_text()
