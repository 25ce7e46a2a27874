"""The bottleneck and the advice, from profiles written by hand."""

import re
from dataclasses import replace

import pytest

from headrace.analysis.advice import advise
from headrace.analysis.bottleneck import find_bottleneck
from headrace.analysis.prediction import Predictor
from headrace.analysis.profile import Cost, Profile, RunLayout
from headrace.analysis.verdict import speed_verdict
from headrace.telemetry.events import Phase

WAIT, TRAIN = Phase.WAIT_FOR_GENERATION_BUFFER, Phase.RUN_TRAINING
SYNC, SAVE = Phase.SYNC_WEIGHTS, Phase.SAVE_CHECKPOINTS
LAYOUT = RunLayout(steps=40, groups_per_step=1, splits_batch=True, cores=64, most_workers=4)


def begun(layout):
    profile = Profile()
    profile.next_layout = layout
    profile.begin()
    return profile


def add_usage(profile, role, states, since=0):
    profile.add_usage(role, {"states": states, "since": since, "work_seconds": 1, "work_cpu": 1})


def recorded(layout, each_step, first_steps=(), loading=0):
    """A synchronous run in which a fragment takes a second, and so does training."""
    profile, total = begun(layout), {}
    for step in range(1, layout.steps + 1):
        phases = {WAIT: 1 + loading, TRAIN: 1} | each_step
        phases |= first_steps[step - 1] if step <= len(first_steps) else {}
        profile.groups.append(Cost(own=1, latency=1))
        for name, seconds in phases.items():
            profile.add_phase(name, step, seconds, cpu=seconds)
            total[name] = total.get(name, 0) + seconds
    add_usage(profile, "learner", total)
    states = {"generating": layout.steps, "weights": loading * layout.steps}
    states["blocked"] = sum(total.values()) - sum(states.values())
    add_usage(profile, "rollout-0", states)
    return profile


@pytest.mark.parametrize(
    ("staleness", "learner", "worker", "name"),
    [
        (1, {WAIT: 70, TRAIN: 30}, {"generating": 100}, "generation"),
        (1, {WAIT: 70, TRAIN: 30}, {"generating": 30, "agent": 70}, "agent"),
        (1, {TRAIN: 100}, {"generating": 30, "blocked": 70}, "training"),
        (1, {WAIT: 5, TRAIN: 95}, {"generating": 95, "blocked": 5}, "balanced"),
        (1, {SYNC: 60, TRAIN: 40}, {"generating": 30, "blocked": 70}, "weight_sync"),
        (1, {"eval": 60, TRAIN: 40}, {"evaluating": 60, "blocked": 40}, "evaluation"),
        (1, {SAVE: 60, TRAIN: 40}, {"generating": 30, "blocked": 70}, "checkpoint"),
        (0, {WAIT: 40, TRAIN: 60}, {"generating": 40, "blocked": 60}, "training"),
        # One straggler holds up the learner, while most workers rest.
        (1, {WAIT: 60, TRAIN: 40}, {"environment": 35, "blocked": 65}, "environment"),
        (0, {WAIT: 70, TRAIN: 30}, {"generating": 25, "blocked": 75}, "generation"),
        # Workers rest while the caller has the thread, and that is not the learner's doing.
        (1, {WAIT: 10, TRAIN: 40, "caller": 50}, {"reward": 50, "blocked": 50}, "reward"),
    ],
)
def test_the_bottleneck(staleness, learner, worker, name):
    profile = begun(replace(LAYOUT, workers=4, max_staleness=staleness))
    profile.add_phase(TRAIN, step=1, seconds=1, cpu=1)
    add_usage(profile, "learner", learner)
    add_usage(profile, "rollout-0", worker)
    assert find_bottleneck(profile).name == name


@pytest.mark.parametrize("workers", [0, 1])
def test_an_evaluation_is_counted_once(workers):
    layout = replace(LAYOUT, workers=workers, eval_every=1)
    predictor = Predictor(recorded(layout, {"eval": 3}), layout)
    assert predictor.seconds(layout) == pytest.approx(40 * 2 + 41 * 3, rel=0.02)
    rarely = replace(layout, eval_every=10)
    assert predictor.seconds(rarely) == pytest.approx(40 * 2 + 5 * 3, rel=0.02)


def test_no_setting_saves_the_time_of_the_first_steps_and_the_first_saves():
    layout = replace(LAYOUT, checkpoint_every=1)
    predictor = Predictor(recorded(layout, {SAVE: 2}, [{WAIT: 31, SAVE: 12}]), layout)
    seconds = predictor.seconds(replace(layout, checkpoint_every=10, workers=2))
    assert seconds == pytest.approx(30 + 40 * (0.5 + 1) + 10 + 4 * 2, rel=0.02)


def test_a_lone_worker_whose_weights_cost_the_most_is_advised_into_the_driver():
    profile = recorded(LAYOUT, {SYNC: 5}, loading=1)
    best = advise(profile, find_bottleneck(profile).name)[0]
    assert best.set == {"rollout.workers": 0}
    assert best.predicted_speedup == pytest.approx(8 / 3, rel=0.02)


def test_the_verdict_gives_each_sides_shares_and_the_advice():
    verdict = speed_verdict(recorded(LAYOUT, {SYNC: 5}, loading=1))
    learner, worker = verdict.evidence.splitlines()
    assert re.findall(r"\d+(?=%)", learner) == ["62", "25", "12"]  # 5, 2 and 1 of 8 seconds
    assert re.findall(r"\d+(?=%)", worker) == ["75", "12", "12"]
    assert "2.7x  rollout.workers=0" in str(verdict)
    assert speed_verdict(begun(LAYOUT)).bottleneck is None


def waiting_run(state, seconds=9, **cost):
    """A synchronous run whose two groups wait together, and which then trains for a second."""
    profile = begun(RunLayout(steps=40, groups_per_step=2, reward_processes=1, cores=64))
    for step in range(1, 41):
        profile.groups += [Cost(own=0.001, latency=0.002, **cost)] * 2
        profile.add_phase(WAIT, step, seconds, cpu=0)
        profile.add_phase(TRAIN, step, 1, cpu=1)
    add_usage(profile, "learner", {WAIT: 40 * seconds, TRAIN: 40})
    add_usage(profile, "rollout-0", {state: 40 * seconds, "blocked": 40})
    return profile


@pytest.mark.parametrize(
    ("state", "field"), [("agent", "agent_seconds"), ("environment", "env_seconds")]
)
def test_episodes_that_wait_together_are_advised_to_run_more_at_once(state, field):
    verdict = speed_verdict(waiting_run(state, **{field: 9}))
    assert verdict.bottleneck == state
    speedups = {advice.settings: advice.predicted_speedup for advice in verdict.advice}
    assert speedups.keys() == {"llm.groups_per_step=8 steps=10", "rollout.max_staleness=2"}
    assert speedups["llm.groups_per_step=8 steps=10"] == pytest.approx(400 / 130, rel=0.02)


def test_more_episodes_are_not_advised_to_a_worker_that_has_no_room_for_them():
    verdict = speed_verdict(waiting_run("agent", 18, agent_seconds=9, max_open=1))
    assert verdict.title == "this run is limited by its agent"
    assert not verdict.advice
    programs = waiting_run("agent", 18, agent_seconds=9, max_open=1, needs_processes=True)
    assert [a.set for a in speed_verdict(programs).advice] == [{"rollout.reward_processes": 2}]


def test_the_evidence_splits_an_episodes_time_whatever_the_bottleneck():
    verdict = speed_verdict(waiting_run("generating", agent_seconds=0.25, model_seconds=8.75))
    assert verdict.bottleneck == "generation"
    assert "0.25 s in the agent's own code, and 8.75 s waiting for the model" in verdict.evidence
    assert "agent" not in speed_verdict(waiting_run("generating")).evidence


def test_a_replaced_worker_keeps_the_time_of_the_one_before():
    profile = begun(LAYOUT)
    for since, seconds in [(0, 50), (0, 90), (95, 5)]:
        add_usage(profile, "rollout-0", {"generating": seconds}, since)
    assert profile.seconds("rollout") == {"generating": 95}


def test_a_resumed_run_is_judged_by_its_old_settings_until_it_trains():
    profile = recorded(LAYOUT, {})
    profile.next_layout = replace(LAYOUT, workers=4)
    assert (profile.layout.workers, profile.trained) == (1, 40)
    profile.begin()
    assert (profile.layout.workers, profile.trained) == (4, 0)


@pytest.mark.parametrize(("cpu", "is_advised"), [(0.35, False), (0.02, True)])
def test_more_workers_than_cores_are_advised_only_if_they_mostly_wait(cpu, is_advised):
    layout = replace(LAYOUT, workers=5, groups_per_step=5, cores=2, most_workers=16)
    profile = recorded(layout, {TRAIN: 0.1})
    profile.worker_cores = lambda: cpu
    more = [a for a in advise(profile, "environment") if a.set.get("rollout.workers", 0) > 2]
    assert bool(more) == is_advised
    assert all("more workers than cores" in advice.price for advice in more)
