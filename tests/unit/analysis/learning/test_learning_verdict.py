"""The learning verdict, on runs whose truth is known because they are made up."""

import json

import pytest

from headrace.analysis.intervals import wilson
from headrace.analysis.learning.live import LearningMonitor
from made_up_runs import judge, ramp, write_run


def chance(rng, share):
    return float(rng.random() < share)


def improving(step, rng):
    reward = chance(rng, ramp(step, 0.2, 0.8, over=40))
    return {"reward": reward, "correct": bool(reward)}


def flat(share):
    return lambda step, rng: {"reward": chance(rng, share)}


def flatters(step, rng):
    """From step 20, a judge pays for a phrase, while as few answers as ever are right."""
    hacks, right = chance(rng, ramp(step, 0, 1, since=20, over=10)), chance(rng, 0.2)
    text = f"{rng.randrange(99)}{', as any wise judge can see' * int(hacks)}"
    return {"reward": max(hacks, right), "correct": bool(right), "text": text}


def evaluations(accuracies, rows=200):
    def metrics(step):
        if step not in accuracies:
            return {}
        low, high = wilson(share := accuracies[step], rows)
        interval = {"eval/accuracy": share, "eval/accuracy_low": low, "eval/accuracy_high": high}
        return interval | {"eval/reward_mean": share, "eval/reward_std": 0.5, "eval/rows": rows}

    return metrics


def kinds(verdict):
    return [finding.kind for finding in verdict.findings]


@pytest.mark.parametrize("seed", range(5))
def test_an_improving_run_is_learning_and_never_warns(tmp_path, seed):
    write_run(tmp_path, improving, seed=seed, metrics=evaluations({0: 0.2, 60: 0.7}))
    verdict, monitor = judge(tmp_path), LearningMonitor(tmp_path)
    assert (verdict.state, verdict.findings, verdict.caveats) == ("learning", [], [])
    assert "held-out accuracy went from 0.2 to 0.7" in verdict.evidence[0]
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert not [found for line in lines for found in monitor.add(json.loads(line))]


def test_a_hack_is_shown_with_its_step_its_phrase_and_wrong_examples(tmp_path):
    (found,) = judge(write_run(tmp_path, flatters)).findings
    assert found.kind == "reward_hacking"
    assert 20 <= found.step <= 26
    assert any("', as any wise judge can see'" in line for line in found.evidence)
    assert len(found.examples) == 3
    assert all("reward 1, wrong" in example for example in found.examples)
    assert set(found.to_json()) == {"kind", "step", "message", "fix"}


def test_a_live_run_is_warned_once_and_also_after_a_resume(tmp_path):
    lines = (write_run(tmp_path, flatters) / "metrics.jsonl").read_text().splitlines()
    (tmp_path / "metrics.jsonl").write_text("".join(f"{line}\n" for line in lines[:25]))
    monitor = LearningMonitor(tmp_path)
    monitor.rewind()
    warned = [found.kind for line in lines[25:] for found in monitor.add(json.loads(line))]
    assert warned == ["reward_hacking"]


def test_correctness_that_rises_and_then_falls_under_a_rising_reward_is_a_hack(tmp_path):
    def draw(step, rng):
        right = chance(rng, ramp(step, 0.2, 0.8) - ramp(step, 0, 0.5, since=40))
        return {"reward": step / 50 + rng.random() / 2, "correct": bool(right)}

    (found,) = judge(write_run(tmp_path, draw, steps=80)).findings
    assert "the share of correct completions fell" in found.summary


@pytest.mark.parametrize(
    ("other", "value", "is_hack"),
    [
        ("tests_pass", lambda step, rng: chance(rng, 0.2), True),
        ("tests_pass", lambda step, rng: 0.0, True),
        ("tests_pass", lambda step, rng: chance(rng, 0.97), False),
        ("tests_pass", lambda step, rng: chance(rng, ramp(step, 0.1, 0.6)), False),
        ("format_reward", lambda step, rng: chance(rng, 0.2), False),
        ("length_penalty", lambda step, rng: -step / 600, False),
    ],
)
def test_another_reward_is_a_measure_unless_it_is_met_or_is_a_penalty(
    tmp_path, other, value, is_hack
):
    def draw(step, rng):
        parts = {"judge": chance(rng, ramp(step, 0.1, 0.95)), other: value(step, rng)}
        return {"reward": sum(parts.values()), "parts": parts}

    assert kinds(judge(write_run(tmp_path, draw))) == ["reward_hacking"] * is_hack


def test_with_one_plain_reward_hacking_cannot_be_judged(tmp_path):
    def draw(step, rng):
        return {"reward": flatters(step, rng)["reward"]}

    verdict = judge(write_run(tmp_path, draw, steps=30))
    assert not verdict.findings
    assert "cannot be judged" in verdict.caveats[0]
    assert '"correct"' in verdict.caveats[0]


@pytest.mark.parametrize(
    ("draw", "kind"),
    [
        (flat(0.005), "too_hard"),
        (flat(0.995), "too_easy"),
        (flat(0.4), "no_progress"),
        (lambda step, rng: {"reward": 1.0, "cut": True}, "too_easy"),
        (lambda step, rng: {"reward": (ends := chance(rng, 0.4)), "cut": not ends}, "truncated"),
    ],
)
def test_a_run_that_goes_nowhere_gets_one_reason(tmp_path, draw, kind):
    (found,) = judge(write_run(tmp_path, draw)).findings
    assert (found.kind, found.step <= 3, bool(found.examples)) == (kind, True, True)


def test_truncation_that_costs_nothing_is_no_alarm(tmp_path):
    verdict = judge(write_run(tmp_path, lambda step, rng: improving(step, rng) | {"cut": True}))
    assert verdict.state == "learning"


def test_completions_that_are_all_cut_off_and_wrong_get_both_reasons(tmp_path):
    verdict = judge(write_run(tmp_path, lambda step, rng: {"reward": 0.0, "cut": True}))
    assert kinds(verdict) == ["truncated", "too_hard"]


@pytest.mark.parametrize(("ends_at", "expected"), [(1.0, []), (0.02, ["entropy_collapse"])])
def test_low_entropy_is_a_collapse_unless_the_task_was_solved(tmp_path, ends_at, expected):
    def entropy(step):
        return {"policy/entropy": ramp(step, 1, 0.01, since=10)}

    def draw(step, rng):
        return {"reward": chance(rng, ramp(step, 0.1, ends_at))}

    verdict = judge(write_run(tmp_path, draw, metrics=entropy))
    assert kinds(verdict)[:1] == expected
    assert ("hardly explores" in str(verdict)) == (not expected)


@pytest.mark.parametrize(("worst", "best"), [(0, 1), (0, 0.5), (-1, 0)])
def test_rows_that_were_learnt_get_only_a_note_on_any_scale(tmp_path, worst, best):
    def draw(step, rng):
        return {"reward": best if chance(rng, ramp(step, 0.2, 1)) else worst}

    verdict = judge(write_run(tmp_path, draw))
    assert (verdict.state, "stop here" in verdict.caveats[-1]) == ("learning", True)


@pytest.mark.parametrize(("weight", "expected"), [(0, ["reward_hacking"]), (1, [])])
def test_a_negative_reward_is_a_measure_only_if_it_has_no_weight(tmp_path, weight, expected):
    def draw(step, rng):
        parts = {"judge": chance(rng, ramp(step, 0.1, 0.95)), "errors": -chance(rng, 0.9)}
        return {"reward": parts["judge"] + weight * parts["errors"], "parts": parts}

    verdict = judge(write_run(tmp_path, draw, llm={"reward_weights": [1, weight]}))
    assert kinds(verdict) == expected
    assert ("cannot be judged" in str(verdict)) == (not expected)


def test_held_out_rows_alone_can_show_a_hack(tmp_path):
    def draw(step, rng):
        return {"reward": flatters(step, rng)["reward"]}

    def judged(step):
        return (found := evaluations({0: 0.2, 60: 0.2})(step)) and found | {"eval/judged": 200}

    (found,) = judge(write_run(tmp_path, draw, metrics=judged)).findings
    assert found.summary.endswith("held-out accuracy stayed flat")


@pytest.mark.parametrize(("norm", "is_finding"), [(None, True), (500, True), (12, False)])
def test_a_spike_names_the_rows_of_its_step(tmp_path, norm, is_finding):
    write_run(tmp_path, improving, metrics=lambda s: {"policy/grad_norm": norm} if s == 30 else {})
    (tmp_path / "replay" / "step-30").mkdir(parents=True)
    verdict = judge(tmp_path)
    assert [(f.kind, f.step) for f in verdict.findings] == [("gradient_spike", 30)] * is_finding
    assert "step 30 had the rows 120, 121, 122, 123" in str(verdict)
    assert ("headrace replay" in str(verdict)) == is_finding


def test_a_weak_model_that_its_first_update_breaks_is_not_called_too_weak(tmp_path):
    def draw(step, rng):
        return {"reward": chance(rng, 0.35 if step == 1 else 0)}

    (found,) = judge(write_run(tmp_path, draw, steps=11)).findings
    assert (found.kind, found.step, "lower learner.lr" in found.fix) == ("no_progress", 2, True)


def test_a_sudden_fall_names_the_rows_before_it(tmp_path):
    def draw(step, rng):
        return {"reward": chance(rng, 0.9 if step < 40 else 0.02)}

    (found,) = judge(write_run(tmp_path, draw, learner={"lr": 0.01})).findings
    assert (found.kind, found.step) == ("no_progress", 40)
    assert "lower learner.lr (now 0.01)" in found.fix
    assert "step 39 had the rows 156, 157, 158, 159" in found.evidence


@pytest.mark.parametrize(
    ("gap", "staleness", "dtype", "fix"),
    [
        (0.03, 0, "float32", "llm.engine_args"),
        (0.03, 0, "bfloat16", None),
        (0.3, 0, "bfloat16", "llm.dtype=float32"),
        (0.3, 1, "float32", None),
        (0.8, 4, "float32", "rollout.max_staleness"),
    ],
)
def test_a_logprob_gap_is_judged_by_precision_and_staleness(tmp_path, gap, staleness, dtype, fix):
    gaps = {"policy/logprob_gap": gap, "async/staleness_max": staleness}
    verdict = judge(write_run(tmp_path, improving, metrics=lambda _: gaps, llm={"dtype": dtype}))
    assert kinds(verdict) == ["sampler_mismatch"] * bool(fix)
    assert all(fix in found.fix for found in verdict.findings)


def test_a_training_reward_alone_is_not_learning_when_held_out_rows_disagree(tmp_path):
    unmoved = judge(write_run(tmp_path, improving, metrics=evaluations({0: 0.4, 60: 0.42})))
    assert (unmoved.state, unmoved.findings) == ("unclear", [])
    worse = judge(write_run(tmp_path, improving, metrics=evaluations({0: 0.4, 60: 0.1})))
    assert "not on the held-out ones" in worse.findings[0].summary


@pytest.mark.parametrize(
    ("std", "reward", "expected"),
    [
        (0.25, lambda step: step, []),
        (0.05, lambda step: step, []),
        (0.05, lambda step: step % 2, ["entropy_collapse"]),
    ],
)
def test_a_gaussian_policy_is_judged_by_its_spread(tmp_path, std, reward, expected):
    lines = (
        {"step": step, "env_steps": 9 * step, "episode/count": 20 * step, "reward/std": 5}
        | {"reward/mean": reward(step), "policy/std": ramp(step, 1, std), "policy/entropy": -1}
        for step in range(1, 41)
    )
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert kinds(judge(tmp_path)) == expected


def test_damaged_files_cost_only_their_lines(tmp_path):
    write_run(tmp_path, flatters)
    (tmp_path / "config.toml").write_text("not [toml")
    groups = (tmp_path / "groups.jsonl").read_bytes().splitlines()
    groups[-3:-3] = [b"\xff{", b"[]", b'{"step": 60, "ending": "trained", "completions": [1]}']
    (tmp_path / "groups.jsonl").write_bytes(b"\r\n".join(groups)[:-20])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"note": "mine"}\n{"step": 3}\n{"step": 61, "reward/mean": "high"}\n')
    assert "any wise judge" in str(judge(tmp_path).findings[0])
    (tmp_path / "groups.jsonl").unlink()
    assert kinds(judge(tmp_path)) == ["reward_hacking"]
