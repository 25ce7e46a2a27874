"""Short runs, with every role in the calling process."""

import json
import statistics
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import tiny
from headrace import Config, InputError, RunError, Trainer
from headrace.telemetry.events import Phase


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def incidents(out):
    return [e["message"] for e in tiny.read_rows(out / "events.jsonl") if e["type"] == "incident"]


def test_the_run_directory(config, data, out):
    settings = config(steps=7, eval={"every": 3, "data": data}, checkpoint={"every": 2})
    metrics, groups = tiny.fit(settings, out)

    assert Config.load(out / "config.toml") == settings
    assert [line["step"] for line in metrics] == list(range(8))
    assert [line["step"] for line in metrics if "eval/reward_mean" in line] == [0, 3, 6, 7]
    for line in metrics[1:]:
        in_step = [group for group in groups if group["step"] == line["step"]]
        assert len(in_step) == 4
        rewards = [reward for group in in_step for reward in group["rewards"]]
        assert line["reward/mean"] == pytest.approx(statistics.fmean(rewards))
        assert line["async/staleness_max"] == max(group["staleness"] for group in in_step)
        phases = set(Phase) - {Phase.WAIT_FOR_TEACHER}
        assert 0 < sum(line[f"timing/{phase}"] for phase in phases) <= line["timing/step"]
    for group in groups:
        assert [sum(map(str.isdigit, text)) / 8 for text in group["completions"]] == group[
            "rewards"
        ]

    in_order = sorted(groups, key=lambda group: group["id"])
    epochs = [[group["row"] for group in in_order if group["epoch"] == n] for n in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0] != epochs[1]
    spans = {(e["role"], e["name"]) for e in tiny.read_rows(out / "events.jsonl") if "seconds" in e}
    assert {("learner", "run_training"), ("rollout-0", "generate")} <= spans
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-6", "step-7"]


def test_a_checkpoint_holds_the_model_the_optimizer_and_what_was_trained(config, out):
    with Trainer(config(steps=9), out) as trainer:
        trainer.step()
        trainer.step()
        folder = trainer.save()
    groups = tiny.read_rows(out / "groups.jsonl")
    manifest = json.loads((folder / "checkpoint.json").read_text())

    assert (manifest["format_version"], manifest["step"]) == (1, 2)
    done = set(range(manifest["tasks"]["next"])) - set(manifest["tasks"]["open"])
    assert done == {group["id"] for group in groups if group["ending"] != "unfinished"}
    assert Counter(group["ending"] for group in groups)["unfinished"] == 8
    suffixes = {file.suffix for file in folder.rglob("*") if file.is_file()}
    assert suffixes <= {".json", ".safetensors", ".toml", ".jinja"}
    model = tiny.load_model(folder / "model")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not torch.equal(model.lm_head.weight, tiny.load_model(config().llm.model).lm_head.weight)
    assert load_file(folder / "optimizer-0-0.safetensors")["model.norm.weight/step"] == 2


@pytest.mark.parametrize("full_batch", [True, False])
def test_zero_variance_groups_are_replaced_or_counted(config, out, full_batch):
    llm = {"reward": tiny.reward("flat_on_odd_rows"), "sample_full_batch": full_batch}
    metrics, groups = tiny.fit(config(llm=llm), out)

    flat = "filtered" if full_batch else "zero_variance"
    assert {(group["row"] % 2, group["ending"]) for group in groups} == {(0, "trained"), (1, flat)}
    for line in metrics:
        in_step = [group for group in groups if group["step"] == line["step"]]
        dropped = sum(group["ending"] == "filtered" for group in in_step)
        assert len(in_step) == 4 + dropped
        assert line["async/keep_rate"] == 4 / (4 + dropped)
        rewards = [reward for group in in_step for reward in group["rewards"]]
        assert line["reward/mean"] == pytest.approx(statistics.fmean(rewards))


def test_failed_rewards_are_left_out_and_counted(config, out):
    metrics, groups = tiny.fit(config(llm={"reward": tiny.reward("fails_sometimes")}), out)
    assert {group["ending"] for group in groups if group["row"] == 0} == {"failed"}
    assert any(None in group["rewards"] for group in groups if group["ending"] == "trained")
    failed = sum(group["rewards"].count(None) for group in groups)
    assert sum(line["reward/failed"] for line in metrics) == failed
    assert all(line["groups/trained"] == 4 for line in metrics)
    assert "returned None" in incidents(out)[0]


def test_stepping_past_the_planned_end_goes_on(config, out):
    with Trainer(config(steps=1), out) as trainer:
        assert [trainer.step()["step"] for _ in range(3)] == [1, 2, 3]
    with pytest.raises(RuntimeError, match="closed"):
        trainer.step()


def test_an_existing_run_is_never_overwritten(config, out):
    tiny.fit(config(steps=1), out)
    before = (out / "metrics.jsonl").read_bytes()
    with pytest.raises(InputError, match="already exists"):
        Trainer(config(), out)
    assert (out / "metrics.jsonl").read_bytes() == before


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_that_is_asked_for_is_never_replaced_by_the_cpu(config, out):
    with pytest.raises(InputError, match=r"learner\.gpus_per_worker asks for a GPU"):
        Trainer(config(learner={"gpus_per_worker": 1}), out)
    assert not out.exists()


def test_a_run_with_no_gradient_stops(config, out):
    with pytest.raises(RunError, match="all right") as raised:
        tiny.fit(config(llm={"reward": tiny.reward("one"), "no_gradient_steps": 1}), out)
    assert raised.value.failure.kind == "no_gradient"
