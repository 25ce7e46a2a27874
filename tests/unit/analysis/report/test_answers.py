"""Pairing held-out answers from before and after training."""

from headrace.analysis.report.answers import read_answers
from report_runs import answer, write_lines


def answers_of(folder, files):
    for step, lines in files.items():
        write_lines(folder / f"evals/step-{step}.jsonl", lines)
    return read_answers(folder)


def counts(answers):
    return {each["name"]: each["count"] for each in answers["filters"] if each["count"]}


def test_rows_of_the_first_and_last_evaluation_are_paired_by_set_row_and_prompt(tmp_path):
    before = [answer(0, True), answer(0, False, set="hard"), answer(1, True)]
    after = [answer(1, False, prompt="edited"), answer(0, True, set="hard"), answer(0, False)]
    answers = answers_of(tmp_path, {0: before, 9: before, 10: after})
    assert (answers["steps"], answers["unpaired"]) == ([0, 10], 2)
    assert counts(answers) == {"Right to wrong": 1, "Wrong to right": 1}
    (row,) = answers["filters"][0]["rows"]
    assert (row["set"], row["prompt"]) == ("eval", "question 0")
    shown = [(each["text"], each["reason"]) for each in row["answers"]]
    assert shown == [("right 0", None), ("wrong 0", "no match")]


def test_every_row_is_counted_and_few_are_kept_but_all_of_a_rare_turn_to_wrong(tmp_path):
    before = [answer(row, row % 100 == 99, completions=["x" * 4000]) for row in range(1000)]
    after = [answer(row, row % 100 != 99) for row in range(1000)]
    turned_wrong, turned_right, *_ = answers_of(tmp_path, {0: before, 5: after})["filters"]
    assert (turned_wrong["count"], len(turned_wrong["rows"])) == (10, 10)
    assert (turned_right["count"], len(turned_right["rows"])) == (990, 100)
    assert int(turned_right["rows"][-1]["row"]) > 980
    assert len(turned_right["rows"][0]["answers"][0]["text"]) <= 3000


def test_a_row_with_several_samples_goes_by_the_majority_and_shows_one_of_it(tmp_path):
    files = {0: [answer(0, False, True, True)], 1: [answer(0, True, False, False)]}
    (row,) = answers_of(tmp_path, files)["filters"][0]["rows"]
    shown = [(each["text"], each["right"], each["samples"]) for each in row["answers"]]
    assert shown == [("right 0", 2, 3), ("wrong 0", 1, 3)]


def test_edited_lines_and_unreadable_files_are_passed_over(tmp_path):
    edited = [
        [],
        {"row": 1},
        answer(2, True, correct="yes"),
        answer(3, True, completions=7),
        answer(4, False, rewards=[float("nan")], reasons={}, messages=[[1]]),
    ]
    (tmp_path / "evals/step-7.jsonl").mkdir(parents=True)
    (tmp_path / "evals/step-8.jsonl").write_text('{"row": 0, "comple')
    files = {0: [answer(row, True) for row in range(5)], 5: edited, "5 copy": [answer(0, True)]}
    answers = answers_of(tmp_path, files)
    assert (answers["steps"], answers["unpaired"]) == ([0, 5], 4)
    assert answers["filters"][0]["rows"][0]["answers"][1]["reward"] is None


def test_a_single_evaluation_is_shown_alone(tmp_path):
    assert read_answers(tmp_path) is None
    answers = answers_of(tmp_path, {0: [answer(0, True), answer(1, False), answer(2, False)]})
    assert (answers["steps"], counts(answers)) == ([0], {"Wrong": 2, "Right": 1})
