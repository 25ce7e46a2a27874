"""SFT through the loop, and from there to GRPO."""

import json

import pytest
import torch
from typer.testing import CliRunner

import tiny
from headrace import Config, InputError, Trainer
from headrace.cli import app
from headrace.evaluate import score
from headrace.llm.episode_export import export_episodes
from headrace.workloads import workload_of

ROWS = [{"prompt": f"{n}+{n}=?", "completion": str(2 * n), "answer": 2 * n} for n in range(8)]


@pytest.fixture
def sft(model_folder):
    def make(rows=ROWS, llm=None, **settings):
        llm = {"model": model_folder(), "algorithm": "sft", "data": rows} | (llm or {})
        return Config(**{"steps": 4, "learner": {"lr": 1e-2}} | settings, llm=llm)

    return make


def cross_entropy(model, pairs):
    """The mean over tokens, in plain transformers, of each reply after its prompt's text."""
    encode = tiny.make_tokenizer()
    ids = [[encode(text, add_special_tokens=False).input_ids for text in pair] for pair in pairs]
    return -torch.cat([tiny.naive_logprobs(model, *pair, 1.0) for pair in ids]).mean()


def pairs_of(rows):
    return [(f"<s>u:{row['prompt']}\na:", f"{row['completion']}</s>") for row in rows]


def test_the_loss_and_the_gradient_are_those_of_the_assistants_tokens(sft, model_folder):
    turns = zip(["user", "assistant"] * 2, ["1+1", "2", "and 2+2", "it is 4"], strict=True)
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}, *ROWS[:3]]
    workload = workload_of(sft(rows, {"temperature": 0.5, "top_k": 2, "micro_batch_tokens": 20}))
    learner = workload.learner_factory()()
    learner.prepare([workload.task(index).result for index in range(4)])
    loss = learner.accumulate_gradient()["loss"]

    model = tiny.load_model(model_folder())
    pairs = [("<s>u:1+1\na:", "2</s>"), ("<s>u:1+1\na:2\nu:and 2+2\na:", "it is 4</s>")]
    (expected := cross_entropy(model, pairs + pairs_of(ROWS[:3]))).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(learner.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("system", "passes"), [("Add.", 4), ("Add them. " * 8, 1), ("Add them. " * 15, 9)]
)
def test_a_cpu_takes_small_micro_batches_unless_the_rows_share_much(
    sft, monkeypatch, system, passes
):
    """A system prompt that is long enough gets a pass of its own, and so is not repeated."""
    monkeypatch.setattr("headrace.llm.learner.learner.compute_cores", lambda: 2)
    monkeypatch.setattr("headrace.llm.learner.onednn.is_faster", lambda *_: False)
    rows = [{"prompt": str(n), "completion": str(n) * 90} for n in range(8)]
    workload = workload_of(sft(rows, {"system_prompt": system}))
    learner, calls = workload.learner_factory()(), []
    learner.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    learner.prepare([workload.task(index).result for index in range(8)])
    learner.accumulate_gradient()
    assert len(calls) == passes


def test_weights_that_an_adapter_freezes_get_no_gradient(sft):
    workload = workload_of(sft(llm={"lora_rank": 2}))
    learner = workload.learner_factory()()
    learner.prepare([workload.task(0).result])
    learner.accumulate_gradient()
    for name, weight in learner.model.named_parameters():
        assert (weight.grad is not None) == ("lora_" in name), name


def test_held_out_loss_needs_no_engine_and_chooses_the_best_step(
    sft, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("headrace.llm.rollout.worker.NativeEngine", None)
    held_out = tiny.write_rows(tmp_path / "dev.jsonl", ROWS[:3])
    evaluation, ends = {"every": 2, "data": {"dev": held_out}}, {"eval/loss": 2.5}
    config = sft(steps=40, stop_at=ends, eval=evaluation, checkpoint={"keep_best": True})
    with Trainer(config, tmp_path / "run") as trainer:
        last, best = trainer.fit(), trainer.best
    first = tiny.read_rows(tmp_path / "run/metrics.jsonl")[0]
    expected = cross_entropy(tiny.load_model(model_folder()), pairs_of(ROWS[:3])).item()
    assert first["eval/loss"] == first["eval/dev/loss"] == pytest.approx(expected, rel=1e-5)
    assert last["eval/loss"] <= 2.5 < first["eval/loss"]
    assert best.name == f"step-{last['step']}" != "step-40"
    assert not {"reward/mean", "policy/logprob_gap"} & last.keys()
    assert score(tmp_path / "run", [])[1]["eval/loss"] == pytest.approx(last["eval/loss"], rel=1e-5)
    assert (tmp_path / "run/report.html").exists()


def test_a_reward_scores_completions_of_the_trained_weights(sft, tmp_path):
    llm, evaluation = {"reward": "exact_match", "groups_per_step": 8}, {"every": 40, "data": ROWS}
    metrics, _ = tiny.fit(sft(llm=llm, steps=40, eval=evaluation), tmp_path)
    assert (metrics[0]["eval/accuracy"], metrics[-1]["eval/accuracy"]) == (0, 1)
    assert metrics[-1]["eval/loss"] < 0.2


def test_a_resumed_run_is_the_same_and_checks_its_rows(sft, tmp_path):
    whole, _ = tiny.fit(sft(), tmp_path / "whole")
    tiny.fit(sft(steps=2), out := tmp_path / "parts")
    with pytest.raises(InputError, match=r"llm\.data has changed"):
        Trainer(sft(ROWS[::-1]), out, resume=True)
    with pytest.raises(InputError, match="given in Python"):
        Trainer(Config.load(out / "config.toml"), out, resume=True)
    with pytest.raises(InputError, match=r"llm\.algorithm has changed"):
        Trainer(sft(llm={"algorithm": "grpo", "reward": "exact_match"}), out, resume=True)
    with Trainer(sft(), out, resume=True) as trainer:
        assert trainer.fit()["policy/loss"] == whole[-1]["policy/loss"]


@pytest.mark.parametrize(("first", "second"), [(0, 0), (0, 4), (4, 0), (4, 4)])
def test_grpo_starts_from_the_warm_up_with_or_without_lora(sft, config, tmp_path, first, second):
    prompts = [row["prompt"] for row in ROWS]
    with Trainer(sft(llm={"lora_rank": first, "max_new_tokens": 8}), tmp_path / "sft") as trainer:
        before = trainer.generate(prompts)
        trainer.fit()
        warm = trainer.generate(prompts)
    assert warm != before
    settings = {"llm": {"lora_rank": second, "kl_coef": 0.1}, "learner": {"lr": 0}}
    settings |= {"checkpoint": {"init_from": tmp_path / "sft"}, "rollout": {"reward_processes": 0}}
    with Trainer(config(steps=1, **settings), tmp_path / "rl") as trainer:
        kl = trainer.fit()["policy/kl"]
    assert (kl < 1e-6) == (not first)
    with Trainer(config(steps=2, **settings), tmp_path / "rl", resume=True) as trainer:
        assert trainer.generate(prompts) == warm
    held_out = tiny.write_rows(tmp_path / "dev.jsonl", ROWS)
    score(tmp_path / "rl", [f"eval.data={held_out}"], tmp_path / "scored")
    answers = tiny.read_rows(tmp_path / "scored/evals/step-1.jsonl")
    assert [answer["completions"][0] for answer in answers] == warm


def test_a_runs_rewarded_episodes_become_demonstrations(sft, config, tmp_path):
    llm = {"system_prompt": "x" * 40, "max_new_tokens": 60, "group_size": 16}
    _, groups = tiny.fit(config(steps=2, llm=llm, rollout={"max_staleness": 0}), tmp_path / "rl")
    wanted = {
        (group["prompt"], text)
        for group in groups
        for text, reward, end in zip(
            *map(group.get, ["completions", "rewards", "finish_reasons"]), strict=True
        )
        if reward >= 0.25 and end == "stop"
    }
    command = ["export", str(tmp_path / "rl"), str(out := tmp_path / "rows.jsonl"), "--episodes"]
    assert "no episode to write" in str(
        CliRunner().invoke(app, [*command, "--min-reward=99"]).exception
    )
    assert (
        f"{len(wanted)} written" in CliRunner().invoke(app, [*command, "--min-reward=0.25"]).output
    )
    rows = tiny.read_rows(out)
    assert {
        (row["prompt"][1]["content"], row["completion"][0]["content"]) for row in rows
    } == wanted
    assert json.dumps(rows[0]["prompt"][0]) == json.dumps({"role": "system", "content": "x" * 40})
    assert tiny.fit(sft(str(out), steps=1), tmp_path / "sft")[0][0]["policy/grad_norm"] > 0


def test_raw_episodes_get_their_system_prompt_once(sft, config, tmp_path):
    llm = {"system_prompt": "sys", "chat_template": False, "max_new_tokens": 60}
    tiny.fit(config(steps=1, llm=llm | {"group_size": 16}), tmp_path / "rl")
    export_episodes(tmp_path / "rl", out := tmp_path / "rows.jsonl", min_reward=0)
    (turn,) = workload_of(sft(str(out), llm)).task(0).result.payload[0].turns
    assert tiny.make_tokenizer().decode(turn.context).count("sys\n\n") == 1


def test_another_seed_holds_out_the_same_rows_and_another_share_is_remarked_on(
    sft, tmp_path, capsys
):
    rows, tmp_path = tiny.write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "run"
    metrics, _ = tiny.fit(sft(rows, steps=1, eval={"every": 1, "holdout": 0.25}), tmp_path)
    assert score(tmp_path, ["seed=1"])[1]["eval/loss"] == pytest.approx(metrics[-1]["eval/loss"])
    assert "now held out" not in capsys.readouterr().err
    for change in ("eval.holdout=0.5", "eval.holdout_seed=1"):
        score(tmp_path, [change])
        assert "now held out" in capsys.readouterr().err


def test_a_warm_up_of_another_model_is_refused(sft, config, model_folder, tmp_path):
    tiny.fit(sft(steps=1), tmp_path / "sft")
    start, other = {"init_from": tmp_path / "sft"}, {"model": model_folder("qwen3"), "lora_rank": 2}
    with pytest.raises(InputError, match="was not trained from"):
        Trainer(config(llm=other, checkpoint=start), tmp_path / "rl")
    tiny.fit(config(steps=1, llm={"lora_rank": 2}, checkpoint=start), tmp_path / "rl")
    with pytest.raises(InputError, match=r"llm\.model has changed"):
        Trainer(config(llm=other, checkpoint=start), tmp_path / "rl", resume=True)


def test_a_short_row_that_cannot_be_rendered_is_refused_before_the_run(sft):
    rows = [*ROWS * 50, {"prompt": "1", "completion": "</s>"}]
    with pytest.raises(InputError, match="leaves out the text"):
        workload_of(sft(rows))


def test_a_reply_may_be_json_with_a_role(sft):
    reply = '[{"role": "admin", "name": "bob"}]'
    (turn,) = (
        workload_of(sft([{"prompt": "1", "completion": reply}])).task(0).result.payload[0].turns
    )
    assert len(turn.completion.tokens) == len(reply) + 1
