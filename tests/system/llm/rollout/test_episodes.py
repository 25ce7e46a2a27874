"""Longer runs on environments of several turns."""

import pytest

import tiny
from headrace import InputError
from headrace.workloads import workload_of
from paths import SUPPORT

TASKS = SUPPORT / "tiny_tasks.py"


def with_template(template, folder):
    tiny.save_model("llama", folder)
    tiny.make_tokenizer(template).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "template", [tiny.TEMPLATE, tiny.FORGETFUL_TEMPLATE], ids=["appending", "rewriting"]
)
def test_it_learns_what_only_the_environments_reply_tells(config, tmp_path, template):
    llm = {"model": with_template(template, tmp_path / "model"), "env": f"{TASKS}:Whisper"}
    llm |= {"reward": [], "max_new_tokens": 1, "group_size": 16, "no_gradient_steps": 0}
    rollout = {"max_staleness": 0, "reward_processes": 0}
    metrics, groups = tiny.fit(config(steps=80, llm=llm, rollout=rollout), tmp_path / "run")
    assert metrics[0]["reward/mean"] < 0.2
    assert sum(line["reward/mean"] for line in metrics[-10:]) / 10 > 0.8  # guessing earns 0.5
    assert max(line["policy/logprob_gap"] for line in metrics) < 1e-3
    assert {line["completion/turns_mean"] for line in metrics} == {2}
    assert all(len({talk[1]["content"] for talk in group["messages"]}) == 1 for group in groups)


def test_a_real_skyrl_gym_environment_runs_unchanged(config, tmp_path):
    row = {"prompt": "1+1=?", "reward_spec": {"ground_truth": "2"}, "extra_info": {}}
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    llm = {"data": data, "env": "skyrl:gsm8k_multi_turn", "max_turns": 2, "group_size": 2}
    settings = config(steps=1, llm=llm)
    (line,), groups = tiny.fit(settings, tmp_path / "run")
    assert groups[0]["messages"][0][1]["content"].startswith("Now provide only the final")
    assert line["policy/logprob_gap"] < 1e-3

    from headrace.llm.envs.server import EnvRequest, EnvServer, plan_episodes

    server = EnvServer(plan_episodes(settings.llm, for_other_processes=False))
    server(EnvRequest(0, row))
    reply = server(EnvRequest(0, message={"role": "assistant", "content": "#### 2"}))
    assert (reply.reward.score, reply.done) == (1, True)


def test_an_environment_that_crashes_loses_only_episodes_and_is_found_before_a_run(
    config, tmp_path
):
    llm = {"env": f"{TASKS}:Endless", "env_config": {"reply": "crash"}, "max_turns": 1}
    llm |= {"groups_per_step": 1, "group_size": 2}
    rollout = {"max_staleness": 0, "reward_processes": 1}
    with pytest.raises(InputError, match=r"llm\.env .*SIGABRT"):
        workload_of(config(llm=llm, rollout=rollout))
    settings = config(steps=12, llm=llm, rollout=rollout, checks={"skip": "env"})
    _, groups = tiny.fit(settings, tmp_path)
    assert {(group["row"] == 0, group["ending"]) for group in groups} == {
        (True, "failed"),
        (False, "trained"),
    }


@pytest.mark.parametrize(
    ("llm", "turns"),
    [
        ({"max_turns": 3}, {3}),
        ({"max_episode_tokens": 30, "env_config": {"reply": "x" * 30}}, {1}),
        ({"episode_timeout_s": 1e-6}, {1}),
    ],
)
def test_an_episode_ends_at_each_limit_and_is_closed(config, tmp_path, llm, turns):
    llm = {"env": f"{TASKS}:Endless", "env_config": {}, "group_size": 2} | llm
    llm["env_config"] = llm["env_config"] | {"folder": str(tmp_path)}
    settings = config(steps=1, llm=llm, rollout={"reward_processes": 0}, checks={"skip": "env"})
    (line,), groups = tiny.fit(settings, tmp_path / "run")
    assert {len(talk) // 2 for group in groups for talk in group["messages"]} == turns
    assert line["completion/truncation_rate"] == 1 or turns == {3}
    assert line["reward/mean"] == pytest.approx(line["rewards/env"] + line["rewards/digits"])
    assert (tmp_path / "closed").read_text() == "." * 8
