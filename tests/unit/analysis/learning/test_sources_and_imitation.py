"""The verdicts on a mix's sources, on SFT and on distillation."""

import json
import random

import pytest
import tomli_w

from headrace.analysis.profile import Cost, Profile, RunLayout
from headrace.analysis.verdict import speed_verdict
from made_up_runs import judge, ramp, write_run


def imitation_run(folder, algorithm, loss, held_out=None):
    rng, name = random.Random(0), "policy/loss" if algorithm == "sft" else "policy/teacher_kl"
    lines = [{"step": step, name: loss(step) + rng.gauss(0, 0.05)} for step in range(1, 61)]
    if held_out:
        lines = [{"step": 0}, *lines]
        for line in lines[::10]:
            line["eval/loss"] = held_out(line["step"])
    llm = {"model": "m", "algorithm": algorithm}
    (folder / "config.toml").write_text(tomli_w.dumps({"steps": 60, "llm": llm}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return judge(folder)


def falls(step):
    return ramp(step, 2, 0.5)


@pytest.mark.parametrize("algorithm", ["sft", "distill"])
@pytest.mark.parametrize(
    ("loss", "said"),
    [(falls, None), (lambda step: 2, "has not fallen"), (lambda s: ramp(s, 1, 3), "is rising")],
)
def test_a_loss_must_fall(tmp_path, algorithm, loss, said):
    verdict = imitation_run(tmp_path, algorithm, loss)
    assert verdict.state == ("problem" if said else "learning")
    assert [said in finding.summary for finding in verdict.findings] == [True] * bool(said)
    assert "hacked" not in str(verdict)


def test_a_held_out_loss_that_turns_up_gives_the_step_to_stop_at(tmp_path):
    (finding,) = imitation_run(tmp_path, "sft", falls, lambda s: 1 + abs(s - 20) / 50).findings
    assert "memorising" in finding.summary
    assert "stop near step 20" in finding.fix


def test_a_source_that_never_earns_a_reward_is_named_in_a_run_that_learns(tmp_path):
    def draw(step, rng):
        return {"reward": rng.random() < ramp(step, 0.2, 0.7)}

    def metrics(step):
        own = {"groups/count": 2, "groups/with_gradient": 0, "reward/mean": 0, "reward/std": 0}
        return {f"sources/sql/{name}": value for name, value in own.items()}

    llm = {"model": "m", "data": [{"name": name, "source": name} for name in ("math", "sql")]}
    path = write_run(tmp_path, draw, metrics=metrics, llm=llm) / "groups.jsonl"
    groups = [json.loads(line) | {"source": "math"} for line in path.read_text().splitlines()]
    for group in groups[::4]:
        group |= {"source": "sql", "rewards": [0] * 8}
    path.write_text("".join(json.dumps(group) + "\n" for group in groups))
    (finding,) = (verdict := judge(tmp_path)).findings
    assert (finding.kind, finding.summary[:18]) == ("too_hard", "in the source sql,")
    assert all(" of sql," in example for example in finding.examples)
    assert any(line.startswith("in sql, the reward went") for line in verdict.evidence)


def speed(learner, outcomes=("GRADIENT",), **layout):
    profile = Profile()
    profile.next_layout = RunLayout(steps=10, groups_per_step=4, **layout)
    profile.begin()
    for step in range(1, 11):
        for phase, seconds in learner.items():
            profile.add_phase(phase, step, seconds / 10, cpu=0)
    profile.add_usage("learner", {"states": learner})
    waited = learner.get("wait_for_generation_buffer", 1)
    states = {"generating": waited, "blocked": sum(learner.values()) - waited}
    profile.add_usage("rollout-0", {"states": states, "work_seconds": 1, "work_cpu": 1})
    for number, outcome in enumerate(outcomes * 20):
        source, seconds = ("sql", 0.9) if number % 4 == 0 else ("math", 0.1)
        profile.groups.append(Cost(seconds, seconds, outcome=outcome, source=source))
    return speed_verdict(profile)


def test_the_speed_verdict_names_the_teacher_and_the_costliest_source():
    verdict = speed({"wait_for_teacher": 6, "run_training": 3, "wait_for_generation_buffer": 1})
    assert verdict.title == "this run is limited by its teacher"
    assert "teacher.workers=1" in verdict.evidence
    assert "the source sql gave 25% of the groups, and took 75% of the time" in verdict.evidence


@pytest.mark.parametrize("is_on", [False, True])
def test_drawing_by_difficulty_is_advised_when_filtering_is_the_limit(is_on):
    learner, outcomes = {"run_training": 1, "wait_for_generation_buffer": 9}, ("ZERO_VARIANCE",) * 3
    layout = {"sample_full_batch": True, "draws_by_difficulty": is_on}
    verdict = speed(learner, (*outcomes, "GRADIENT"), **layout)
    assert verdict.bottleneck == "filtering"
    assert ("llm.draw_by_difficulty=true" in str(verdict)) != is_on
