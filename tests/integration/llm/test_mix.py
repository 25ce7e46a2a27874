"""Training on a mix of sources, and drawing by difficulty."""

from collections import Counter

import pytest

import tiny
import tiny_tasks
from headrace import RunError, Trainer
from headrace.evaluate import score

IN_PLACE = {"reward_processes": 0, "max_staleness": 0}


def questions(count, key="prompt"):
    return [{key: f"{key} {n}?", "n": n} for n in range(count)]


def test_each_source_has_its_own_keys_rewards_metrics_and_held_out_rows(config, tmp_path):
    def source(name, rows, **settings):
        return {"name": name, "source": tiny.write_rows(tmp_path / name, rows), **settings}

    mix = [
        source("digits", questions(8), weight=2),
        source("easy", questions(8, "q"), prompt_key="q", reward=tiny.reward("one")),
        source(
            "game",
            questions(4, "go"),
            prompt_key="go",
            env=f"{tiny_tasks.__file__}:Endless",
            reward=[],
            max_turns=2,
        ),
    ]
    settings = config(steps=3, llm={"data": mix}, eval={"every": 3, "holdout": 0.25})
    metrics, groups = tiny.fit(settings, tmp_path / "run")

    assert Counter(group["source"] for group in groups) == {"digits": 6, "easy": 3, "game": 3}
    assert {group["source"] for group in groups if "messages" in group} == {"game"}
    for line in metrics[1:]:
        for name in ("digits", "easy", "game"):
            own = [g["rewards"] for g in groups if (g["step"], g["source"]) == (line["step"], name)]
            assert line[f"sources/{name}/groups/count"] == len(own)
            if own:
                mean = sum(map(sum, own)) / 8 / len(own)
                assert line[f"sources/{name}/reward/mean"] == pytest.approx(mean)
    answers = tiny.read_rows(tmp_path / "run/evals/step-3.jsonl")
    assert Counter(answer["set"] for answer in answers) == {"digits": 2, "easy": 2, "game": 1}
    trained = {(group["source"], group["row"]) for group in groups}
    assert trained.isdisjoint((answer["set"], answer["row"]) for answer in answers)
    assert (metrics[-1]["eval/easy/accuracy"], metrics[-1]["eval/rows"]) == (1, 5)
    again = score(tmp_path / "run", [])[1]
    assert again["eval/digits/reward_mean"] == metrics[-1]["eval/digits/reward_mean"]


def test_one_sources_broken_reward_ends_the_run_and_is_named(config, data, tmp_path):
    mix = [{"name": "a", "source": data, "weight": 3}]
    mix += [{"name": "b", "source": data, "reward": tiny.reward("raises")}]
    with pytest.raises(RunError, match="groups of the source b"):
        tiny.fit(config(steps=20, llm={"data": mix}, rollout=IN_PLACE), tmp_path)


def test_drawing_by_difficulty_halves_the_wasted_tokens_and_resumes_exactly(config, tmp_path):
    def mostly_flat(completion, row, token_ids):
        return sum(token_ids) if row["n"] < 6 else row["n"] % 2

    def run(out, steps, **llm):
        llm |= {"data": questions(20), "reward": mostly_flat, "group_size": 2}
        with Trainer(config(steps=steps, llm=llm, rollout=IN_PLACE), out, resume=True) as trainer:
            trainer.fit()
        return tiny.read_rows(out / "groups.jsonl")

    def cost(groups):
        later = groups[40:]
        return sum(sum(g["lengths"]) for g in later) / sum(g["ending"] == "trained" for g in later)

    plain, drawn = run(tmp_path / "a", 20), run(tmp_path / "b", 20, draw_by_difficulty=True)
    assert cost(drawn) <= cost(plain) / 2
    run(tmp_path / "c", 13, draw_by_difficulty=True)
    assert run(tmp_path / "c", 20, draw_by_difficulty=True) == drawn
