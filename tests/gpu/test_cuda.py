"""The CUDA checks. Every role is local, so they need no Ray."""

import gc

import pytest
import torch

import tiny
from headrace import Trainer
from headrace.llm.learner.learner import LLMLearner
from headrace.llm.types import Request

pytestmark = pytest.mark.gpu

PROMPTS = [[1, 5, 6], [1, *range(3, 40)] * 12]
GPU = {"gpus_per_worker": 1}


@pytest.fixture(autouse=True)
def cuda():
    assert torch.cuda.is_available(), "these tests need a CUDA device"


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_output_equals_transformers(model_folder, architecture):
    engine = tiny.make_engine(model_folder(architecture), device="cuda")
    model = tiny.load_model(model_folder(architecture), "cuda")
    assert ("a sequence at a time" in " ".join(engine.notes)) == (architecture in tiny.PLAIN)
    results = tiny.generate(engine, [Request(prompt, 1, 16, 0, (0,)) for prompt in PROMPTS])
    for prompt, (completion,) in zip(PROMPTS, results, strict=True):
        assert completion.tokens == tiny.greedy(model, prompt, 16)


@pytest.mark.parametrize("budget", [2048, 256, 1], ids=["packed", "shared prefix", "lone"])
@pytest.mark.parametrize(
    "architecture", ["llama", "qwen3", "gpt2", "mistral-sliding", "gpt-oss-sinks", "qwen3.5-hybrid"]
)
def test_the_gradient_equals_the_cpus(model_folder, data, architecture, budget):
    folder = model_folder(architecture)
    requests = [Request(prompt, 40, 40, 1.0, (0,)) for prompt in PROMPTS]
    results = tiny.generate(tiny.make_engine(folder), requests)
    groups = [tiny.as_group(*pair, [1.0, -1.0] * 20) for pair in zip(PROMPTS, results, strict=True)]
    gradients = []
    for learner in ({}, GPU):
        llm = {"dtype": "float32", "micro_batch_tokens": budget}
        config = tiny.make_config(folder, data, llm=llm, learner=learner)
        subject = LLMLearner(config.llm, config.learner)
        subject.prepare(groups)
        subject.accumulate_gradient()
        gradients.append(torch.cat([p.grad.flatten().cpu() for p in subject.model.parameters()]))
    assert (gradients[1] - gradients[0]).norm() < 1e-3 * gradients[0].norm()


def test_an_offloaded_optimizer_frees_the_gpu_and_makes_the_same_updates(model_folder, data):
    (completions,) = tiny.generate(
        tiny.make_engine(model_folder()), [Request(PROMPTS[0], 2, 8, 1.0, (0,))]
    )
    weights, held = [], []
    for offload in (False, True):
        llm = {"dtype": "float32", "offload_optimizer": offload}
        config = tiny.make_config(model_folder(), data, llm=llm, learner=GPU)
        subject = LLMLearner(config.llm, config.learner)
        for _ in range(3):
            subject.prepare([tiny.as_group(PROMPTS[0], completions, [1.0, -1.0])])
            subject.train(1e-3)
        weights.append(torch.cat([p.detach().flatten().cpu() for p in subject.model.parameters()]))
        held.append(torch.cuda.memory_allocated())
        del subject
        gc.collect()
    assert (weights[0] - weights[1]).abs().mean() < 1e-5
    assert held[1] < held[0]


@pytest.mark.parametrize(
    ("dtype", "rollout", "gap"), [("float32", GPU, 1e-3), ("auto", GPU, 0.1), ("auto", {}, 0.1)]
)
def test_it_learns_and_sampler_and_learner_agree(config, tmp_path, dtype, rollout, gap):
    settings = config(
        steps=20,
        llm={"dtype": dtype, "temperature": 0.7},
        rollout={"max_staleness": 0, **rollout},
        learner={"lr": 1e-2, **GPU},
    )
    torch.cuda.reset_peak_memory_stats()
    with Trainer(settings, tmp_path) as trainer:
        trainer.fit()
    metrics = tiny.read_rows(tmp_path / "metrics.jsonl")
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    assert max(line["policy/logprob_gap"] for line in metrics) < gap
    assert metrics[-1]["reward/mean"] > metrics[0]["reward/mean"] + 0.3
    assert (
        tiny.load_model(tmp_path / "checkpoints/step-20/model", dtype="auto").dtype == torch.float32
    )
