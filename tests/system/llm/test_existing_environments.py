"""Training on reasoning-gym's tasks and on an OpenEnv server, each from one setting."""

from collections import Counter
from contextlib import closing

from fake_openenv import FakeOpenEnv
from headrace import Config
from headrace.llm.data.reading import read_dataset
from headrace.llm.data.rows import Keys
from tiny import fit, run_command


def one_line(model, **llm):
    llm = {"model": model, "group_size": 3, "groups_per_step": 2, "max_new_tokens": 4} | llm
    return Config(steps=1, llm=llm, rollout={"workers": 0, "reward_processes": 1})


def test_rows_do_not_depend_on_string_hashes(monkeypatch):
    identities = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        source = "reasoning-gym:ransom_note,isomorphic_strings?size=10"
        identities.add(read_dataset(source, "llm.data", Keys("prompt", "answer")).identity)
    assert len(identities) == 1


def test_a_task_is_scored_by_its_own_scorer(model_folder, tmp_path):
    config = one_line(model_folder("llama"), data="reasoning-gym:countdown?size=2")
    (step,), _ = fit(config, tmp_path)
    assert step["reward/mean"] >= 0.01  # this scorer pays that much for any answer


def test_episodes_take_turns_on_a_server_with_one_session(model_folder, tmp_path):
    with closing(FakeOpenEnv()) as server:
        config = one_line(model_folder("llama"), env=f"openenv:{server.url}")
        ended = run_command(tmp_path, config, "checks.skip=env", "rollout.max_staleness=0")
    assert ended.returncode == 0, ended.stderr
    assert server.refusals
    assert list(Counter(reset["seed"] for reset in server.resets).values()) == [3, 3]
    assert len(server.actions) == 12
    assert (ended.stdout + ended.stderr).count("raise max_concurrent_envs") == 1
