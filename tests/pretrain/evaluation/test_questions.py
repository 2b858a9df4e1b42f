import pytest

from mallam.config.release import EvalConfig
from mallam.errors import UserError
from mallam.pretrain.evaluation.evaluator import majority
from mallam.pretrain.evaluation.tasks import (
    Question,
    build_prompts,
    choose_examples,
    parse_task,
    read_task,
    summarise,
    verdict,
    wilson_interval,
)

FRUIT = ["epal", "nanas", "betik"]


def marked(*marks):
    return {label: {"text": text, "answer": mark} for label, text, mark in zip("ABC", FRUIT, marks, strict=True)}


def task_of(*rows):
    return parse_task("quiz", enumerate(rows, start=1), "quiz.jsonl")


def numbered(count):
    return [{"question": f"Soalan {n}?", "choices": FRUIT, "answer": n % 3} for n in range(count)]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": marked(False, True, False)},
        {"choices": FRUIT, "answer": 1},
        {"choices": FRUIT, "answer": "1"},
        {"choices": FRUIT, "answer": "b"},
        {"choices": FRUIT, "answer": "nanas"},
        {"Options": dict(zip("ABC", FRUIT, strict=True)), "Answer": "B"},
        {"choices": {"text": FRUIT, "label": ["1", "2", "3"]}, "answerKey": "2"},
    ],
)
def test_the_usual_layouts_give_the_same_question(row):
    assert task_of({"question": "Apa?", **row}).questions == (Question(1, "Apa?", tuple(FRUIT), 1),)


def test_an_answer_that_is_a_choices_text_is_not_taken_for_a_letter():
    rows = [{"question": "Vowel?", "choices": ["e", "a", "x"], "answer": "a"}]
    assert task_of(*rows).questions[0].answer == 1


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"choices": marked(False, False, False)}, "no_right_answer"),
        ({"choices": FRUIT}, "no_right_answer"),
        ({"choices": FRUIT, "answer": "E"}, "no_right_answer"),
        ({"choices": FRUIT, "answer": -1}, "no_right_answer"),
        ({"choices": FRUIT, "answer": 3}, "no_right_answer"),
        ({"choices": marked(True, False, True)}, "several_right_answers"),
        ({"choices": FRUIT, "answer": ["A", "B"]}, "several_right_answers"),
        ({"choices": marked(True, False, False), "answer": "B"}, "several_right_answers"),
        ({"choices": marked("false", True, False)}, "malformed"),
        ({"choices": ["epal"], "answer": 0}, "malformed"),
        ({"choices": ["epal", None], "answer": 0}, "malformed"),
        ({"choices": "epal", "answer": 0}, "malformed"),
    ],
)
def test_a_faulty_row_is_rejected_with_its_line(row, reason):
    task = task_of(*numbered(1), {"question": "Apa?", **row})
    assert len(task.questions) == 1
    assert [(row.line, row.reason) for row in task.rejected] == [(2, reason)]


def test_answers_that_count_from_one_are_refused():
    with pytest.raises(UserError, match="count from 1"):
        task_of(*({**row, "answer": row["answer"] + 1} for row in numbered(9)))


def test_an_empty_task_and_a_broken_line_are_errors(tmp_path):
    path = tmp_path / "quiz.jsonl"
    path.write_text("")
    with pytest.raises(UserError, match="no question"):
        read_task(path)
    path.write_text('{"question": "Apa?", "choices": ["a", "b"], "answer": 0}\n\n{"question": \n')
    with pytest.raises(UserError, match=r"quiz\.jsonl, line 3"):
        read_task(path)


def test_lines_are_the_files_own_despite_a_bom_and_blank_lines(tmp_path):
    path = tmp_path / "quiz.jsonl"
    row = '{"question": "Apa?", "choices": ["x", "y"], "answer": %d}\r\n'
    path.write_bytes(("\ufeff" + row % 0 + "\r\n" + row % 7).encode())
    assert [row.line for row in read_task(path).rejected] == [3]


def test_an_example_is_never_the_question_nor_a_repeat_of_it():
    repeat = {"question": "soalan  0?", "choices": FRUIT[::-1], "answer": 2}
    task = task_of(*numbered(4), repeat, repeat)
    for seed in range(20):
        for question, examples in choose_examples(task, 3, seed).items():
            assert len({example.identity for example in examples} - {question.identity}) == 3
    with pytest.raises(UserError, match="4 distinct questions"):
        choose_examples(task, 4, 0)


def test_examples_follow_the_seed():
    task = task_of(*numbered(30))
    assert choose_examples(task, 3, 1) == choose_examples(task, 3, 1) != choose_examples(task, 3, 2)


def test_the_prompt_is_the_originals():
    task = task_of(numbered(1)[0], {**numbered(2)[1], "instruction": "Pilih."})
    prompt = build_prompts(task, 1, EvalConfig(), 0)[0]
    choices = "A. epal\nB. nanas\nC. betik\n"
    assert prompt.text == (
        f"Contoh soalan 1\nobjektif: Pilih.\nsoalan: Soalan 1?\n{choices}jawapan: B\n\n"
        f"objektif: Jawab soalan yang diberikan\nsoalan: Soalan 0?\n{choices}jawapan:"
    )
    assert prompt.answers == (" A", " B", " C")


def test_wilsons_interval_matches_published_values():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(0.0, 10) == pytest.approx((0.0, 0.2775), abs=1e-4)


def test_repeating_questions_does_not_narrow_the_interval():
    questions = task_of(*numbered(12)).questions
    assert summarise(questions * 5, [0] * 60)["interval"] == pytest.approx(summarise(questions, [0] * 12)["interval"])


def test_verdicts():
    assert verdict((0.10, 0.20), 0.25, 0.31) == "below chance"
    assert verdict((0.20, 0.29), 0.25, 0.31) == "within noise of guessing"
    assert verdict((0.26, 0.36), 0.25, 0.31) == "no better than one fixed answer"
    assert verdict((0.70, 0.80), 0.25, 0.31) == "above both baselines"


def test_the_vote_takes_the_commonest_letter_and_never_a_word():
    assert majority([" B.", "C\n", " (C)", "Ali", "E"], 4) == 2
    assert majority(["Ali", "", " a", "E."], 4) is None


def test_always_answering_c_on_tatabahasa_is_seen_for_what_it_is(shared_data):
    task = read_task(shared_data / "instructions" / "quiz-tatabahasa.jsonl")
    summary = summarise(task.questions, [2] * len(task.questions))
    assert [summary[key] for key in ("scored", "distinct", "chance", "commonest_answer")] == [349, 321, 0.25, "C"]
    assert summary["accuracy"] == summary["commonest_accuracy"] == pytest.approx(0.307, abs=1e-3)
    assert summary["verdict"] == "no better than one fixed answer"


def test_stray_spaces_do_not_decide_a_pair():
    task = task_of({"sen": " Ali\xa0makan ", "wrong_sen": "Makan Ali"}, {"correct": "Ya ", "wrong": "Ya"})
    assert [question.choices for question in task.questions] == [("Ali makan", "Makan Ali")]
    assert [row.reason for row in task.rejected] == ["malformed"]
