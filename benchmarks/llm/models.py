"""The benchmark steps that load a model. Each runs in a new process, to start from clean memory."""

import random
import time

import torch
import transformers
from safetensors.torch import load_file

from headrace import Config
from headrace.config.llm import EngineArgs
from headrace.llm.data.generated import sums
from headrace.llm.engines.native.engine import NativeEngine
from headrace.llm.engines.protocol import StopConditions
from headrace.llm.model.loading import ModelSource
from headrace.llm.rewards.builtin import BUILTINS
from headrace.llm.types import Request
from headrace.workloads import workload_of

PROMPT_TOKENS, NEW_TOKENS = 50, 64
CPU = torch.device("cpu")


def save_endless(name, folder):
    """Save a copy with an end token that it never samples, so completions have a fixed length."""
    source = ModelSource(name)
    model, tokenizer = source.model(torch.float32, CPU), source.tokenizer()
    tokenizer.eos_token = tokenizer.pad_token = "<jupyter_script>"
    for config in (model.config, model.generation_config):
        config.eos_token_id = config.pad_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def held_out_accuracy(folder):
    """Score greedy answers in plain transformers, so that neither trainer grades itself."""
    source, rows = ModelSource(str(folder)), sums("test")
    model, tokenizer = source.model(torch.float32, CPU), source.tokenizer()
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    output = model.generate(**inputs, max_new_tokens=32, do_sample=False, use_cache=True)
    texts = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    scores = [
        BUILTINS["last_number"].score("answer", *pair) for pair in zip(texts, rows, strict=True)
    ]
    return sum(scores) / len(scores)


def prompts(count):
    """Return random prompts, which share no prefix."""
    rng = random.Random(count)
    return [[rng.randrange(100, 40_000) for _ in range(PROMPT_TOKENS)] for _ in range(count)]


def native_speed(name, count):
    """Return tokens per second, with prefill included and for the decode steps alone."""
    source = ModelSource(name)
    engine = NativeEngine(
        lambda: source.model(torch.float32, CPU), StopConditions(frozenset()), EngineArgs()
    )
    for number, prompt in enumerate(prompts(count)):
        engine.submit(number, Request(prompt, 1, NEW_TOKENS, 1.0, (number,)))
    began = time.perf_counter()
    ended = engine.step()
    prefilled = time.perf_counter()
    while engine.busy:
        ended += engine.step()
    now = time.perf_counter()
    tokens = sum(len(completion.tokens) for _, _, completion in ended)
    return tokens / (now - began), (tokens - count) / (now - prefilled)


def transformers_speed(name, count):
    model = ModelSource(name).model(torch.float32, CPU)
    sampling = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0, eos_token_id=-1
    )
    batching = transformers.ContinuousBatchingConfig(
        max_memory_percent=0.1, max_batch_tokens=512, return_logprobs=True
    )
    began = time.perf_counter()
    results = model.generate_batch(prompts(count), sampling, batching, warmup=False)
    tokens = sum(len(result.generated_tokens) for result in results.values())
    return tokens / (time.perf_counter() - began)


def sft_learner(settings, *overrides):
    """Return a learner, and the groups of each of the run's steps."""
    workload = workload_of(config := Config.load(settings, overrides))
    size = workload.groups_per_step
    groups = [workload.task(index).result for index in range(config.steps * size)]
    return workload.learner_factory()(), [
        groups[at : at + size] for at in range(0, len(groups), size)
    ]


def sft_matrix_seconds(settings, *overrides):
    """Train the run's steps again under the profiler, and add up the linear layers' products."""
    learner, batches = sft_learner(settings, *overrides)
    with torch.profiler.profile() as profile:
        for batch in batches:
            learner.prepare(batch)
            learner.train(lr=0)
    names = "aten::mm", "aten::addmm_", "mkldnn::_linear_pointwise"
    products = [event for event in profile.key_averages() if event.key in names]
    return sum(event.self_cpu_time_total for event in products) / 1e6


def sft_gradient_distance(settings, saved):
    """Return the first step's loss, and its gradient's distance from a saved one, over its norm."""
    learner, batches = sft_learner(settings)
    learner.prepare(batches[0])
    loss, theirs = learner.accumulate_gradient()["loss"], load_file(saved)
    ours = {name: parameter.grad for name, parameter in learner.model.named_parameters()}
    distance = torch.nn.utils.get_total_norm([ours[name] - theirs[name] for name in ours])
    return loss, float(distance / torch.nn.utils.get_total_norm(theirs.values()))
