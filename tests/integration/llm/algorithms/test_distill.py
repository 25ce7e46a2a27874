"""On-policy distillation, against values worked by hand and through the loop."""

import asyncio
import math
import shutil

import pytest
import torch

import tiny
from headrace import InputError, Trainer
from headrace.config.llm import LLMConfig
from headrace.evaluate import run_tasks, score
from headrace.llm.algorithms import load_algorithm
from headrace.llm.algorithms.losses import LossInputs
from headrace.llm.types import SCORED_LOGPROBS, Completion, Trajectory, Turn
from headrace.workloads import workload_of


def algorithm(**settings):
    llm = LLMConfig(model="m", data="d", algorithm="distill", teacher="t", **settings)
    return load_algorithm(llm)


@pytest.fixture
def distill(config, model_folder):
    def make(llm=None, **settings):
        own = {"algorithm": "distill", "teacher": model_folder("qwen3"), "reward": []}
        return config(llm=own | {"group_size": 1} | (llm or {}), **settings)

    return make


@pytest.mark.parametrize(("advantage", "coef"), [(0, 1), (2, 0.5)])
def test_the_loss_is_the_reverse_kl_less_the_advantage(advantage, coef):
    student = torch.tensor([0.5, 0.1]).log().requires_grad_()
    arrays, old = {SCORED_LOGPROBS: torch.tensor([0.25, 0.4]).log()}, student.detach()
    advantages, sequences = torch.full([2], float(advantage)), torch.tensor([0, 0])
    inputs = LossInputs(student, old, advantages, sequences, 0.2, 0.2, old, arrays=arrays)
    losses, metrics = algorithm(distill_coef=coef).loss(inputs)
    losses.sum().backward()
    kl = [math.log(2), -math.log(4)]
    assert metrics["policy/teacher_kl"].tolist() == pytest.approx(kl)
    assert losses.tolist() == pytest.approx([coef * value - advantage for value in kl])
    assert student.grad.tolist() == pytest.approx(losses.tolist())


def test_its_expected_gradient_is_that_of_the_exact_kl():
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    teacher, student = torch.tensor([0.7, 0.2, 0.1]).log(), logits.log_softmax(0)
    (exact,) = torch.autograd.grad(student.exp() @ (student - teacher), logits, retain_graph=True)
    old, arrays = student.detach(), {SCORED_LOGPROBS: teacher}
    inputs = LossInputs(student, old, torch.zeros(3), torch.arange(3), 0.2, 0.2, old, arrays=arrays)
    (old.exp() @ algorithm().loss(inputs).losses).backward()
    torch.testing.assert_close(logits.grad, exact)


def test_rewards_give_advantages_and_an_episode_without_one_is_still_distilled():
    group = [Trajectory([Turn([1], Completion([2]))], reward=reward) for reward in (1, 0, None)]
    asyncio.run(algorithm(advantage="dr_grpo").score_group(group))
    assert [trajectory.advantage for trajectory in group] == [0.5, -0.5, 0]


def test_the_learners_loss_is_the_difference_of_two_plain_models(distill, model_folder):
    workload = workload_of(distill({"temperature": 0.7, "micro_batch_tokens": 20}))
    groups = run_tasks(workload.rollout_factory(), [workload.task(index) for index in range(4)])
    learner = workload.learner_factory()()
    learner.prepare(learner.score(groups))
    metrics = learner.train(lr=0).metrics
    turns = [group.payload[0].turns[0] for group in groups]
    student, teacher = (
        torch.cat([tiny.naive_logprobs(model, t.context, t.completion.tokens, 0.7) for t in turns])
        for model in map(tiny.load_model, [model_folder(), model_folder("qwen3")])
    )
    expected = pytest.approx((student - teacher).mean().item(), rel=1e-4)
    assert (metrics["policy/loss"], metrics["policy/teacher_kl"]) == (expected, expected)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_student_with_no_reward_comes_closer_to_a_runs_checkpoint(
    config, distill, data, tmp_path, lora_rank
):
    llm = {"algorithm": "sft", "completion_key": "answer", "lora_rank": lora_rank}
    tiny.fit(config(steps=8, llm=llm, learner={"lr": 1e-2}), tmp_path / "teacher")
    llm, evaluation = {"teacher": tmp_path / "teacher", "groups_per_step": 16}, {"samples": 4}
    settings = distill(llm, steps=16, eval=evaluation | {"every": 16, "data": data})
    metrics, groups = tiny.fit(settings, tmp_path / "run")
    assert metrics[-1]["eval/loss"] < metrics[0]["eval/loss"] / 2
    assert {group["ending"] for group in groups} == {"trained"}
    assert not {"reward/mean", "eval/accuracy"} & metrics[-1].keys()
    assert score(tmp_path / "run", [])[1]["eval/loss"] == pytest.approx(
        metrics[-1]["eval/loss"], abs=1e-3
    )


def test_a_teacher_with_other_tokens_is_refused_before_the_run(distill, model_folder, tmp_path):
    teacher = shutil.copytree(model_folder("qwen3"), tmp_path / "teacher")
    path = teacher / "tokenizer.json"
    path.write_text(path.read_text().replace('"a": 13', '"b": 13').replace('"b": 14', '"a": 14'))
    with pytest.raises(InputError, match=r"2 tokens differ: 'a' has the id 13 in the student, and"):
        Trainer(distill({"teacher": teacher}), tmp_path / "run")
    with pytest.raises(InputError, match=r"llm\.teacher: the folder .* does not exist"):
        Trainer(distill({"teacher": tmp_path / "nothing"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_resumed_student_keeps_its_teachers_checkpoint(config, distill, data, tmp_path):
    def train_teacher(steps):
        llm = {"algorithm": "sft", "completion_key": "answer"}
        settings = config(steps=steps, llm=llm, learner={"lr": 1e-2})
        with Trainer(settings, tmp_path / "teacher", resume=steps > 1) as trainer:
            trainer.fit()

    train_teacher(1)
    settings = distill({"teacher": tmp_path / "teacher"}, steps=1, eval={"every": 1, "data": data})
    metrics, _ = tiny.fit(settings, run := tmp_path / "run")
    train_teacher(8)
    assert score(run, [])[1]["eval/loss"] == pytest.approx(metrics[-1]["eval/loss"], abs=1e-3)
    shutil.rmtree(tmp_path / "teacher/checkpoints/step-1")
    with pytest.raises(InputError, match=r"step-1, which is gone; .* llm\.teacher=.*step-8"):
        Trainer(settings, run, resume=True)
    shutil.rmtree(tmp_path / "teacher")
    assert score(run, ["llm.reward=exact_match"])[1]["eval/accuracy"] == 0
