"""Episodes of models that call tools, and answer, in their own forms."""

import functools

import pytest
from support import templates
from support.groups import run_groups

from headrace.checkpoint.manifest import Checkpoint
from headrace.workloads import workload_of

AS_TAGS = "<tool_call><function=double><parameter=number>21</parameter></function></tool_call>"
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = THOUGHT + "<|channel|>final<|message|>42"
CALLS = {
    "qwen-tags": "Hm.\n</think>\n\n" + AS_TAGS,
    "nemo": '[TOOL_CALLS][{"name":"double","arguments":{"number":21}}]',
    "harmony": THOUGHT + '<|channel|>commentary to=functions.double json<|message|>{"number":21}',
}


@pytest.fixture
def config(config):
    return functools.partial(config, rollout={"reward_processes": 0})


def double(number: int) -> int:
    """Doubles a number."""
    return 2 * number


def parrot(tmp_path, name, text):
    # The model does not declare Harmony's stop tokens.
    stop = {"harmony": "<|return|>" if text == FINAL else "<|call|>"}.get(name, templates.END)
    return templates.make_parrot(tmp_path / "parrot", templates.WITH_CALLS[name], text, stop)


def episode(config, model, **llm):
    llm = {"reward": lambda completion, row: completion == "42"} | llm
    _, (group,) = run_groups(config, model=model, group_size=2, **llm)
    assert group.error is None
    return group.payload[0]


@pytest.mark.parametrize("name", CALLS)
def test_the_tool_runs_and_each_turn_extends_the_last(config, tmp_path, name):
    played = episode(config, parrot(tmp_path, name, CALLS[name]), tools=[double], max_turns=3)
    assert [m["content"] for m in played.messages if m["role"] == "tool"] == ["42"] * 3
    assert played.finish_reason == "stop"
    first, second, _ = played.turns
    sampled = first.context + first.completion.tokens
    # Nemo's template writes the id that the call was given, which the model did not sample.
    assert (second.context[: len(sampled)] == sampled) == (name != "nemo")


@pytest.mark.parametrize("name", ["nemo", "harmony"])
def test_a_malformed_call_is_answered_and_counted(config, tmp_path, name):
    played = episode(config, parrot(tmp_path, name, CALLS[name][:-16]), tools=[double])
    assert [turn.is_malformed for turn in played.turns] == [True, True]
    assert "example_tool" in played.messages[-1]["content"]


@pytest.mark.parametrize("role", [None, "user", "tool"])
def test_rewards_and_environments_get_harmonys_final_message(config, tmp_path, role):
    class Echo:
        def reset(self, row):
            pass

        def step(self, message):
            return {"role": role, "content": message["content"]}, 0, False

    played = episode(config, parrot(tmp_path, "harmony", FINAL), env=role and Echo)
    assert played.reward == 1
    if role:
        assert [m["content"] for m in played.messages[played.prompt_messages :]] == ["42"] * 4


def test_rewards_get_a_think_block_with_the_answer(config, tmp_path):
    text = "Hm.\n</think>\n\n42"
    assert episode(config, parrot(tmp_path, "qwen-tags", text), tools=[double]).last_text == text


def test_a_run_from_the_release_keeps_its_system_text(config, tmp_path):
    settings = config(llm={"model": parrot(tmp_path, "glm", AS_TAGS), "tools": [double]})
    new = workload_of(settings)

    def resumed(state):
        manifest = {"workload": state, "identity": new.identity()}
        return workload_of(settings, Checkpoint(tmp_path, manifest, resumes=True))

    old = resumed({key: value for key, value in new.state().items() if key != "legacy_calls"})
    runs = [new, resumed(new.state()), old, resumed(old.state())]
    assert ["You can use these tools" in str(run.notes) for run in runs] == [0, 0, 1, 1]
