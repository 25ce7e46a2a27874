"""The benchmark steps that load a model. Each runs in a new process, to start from clean memory."""

import random
import timeit

import shop
import torch
import transformers
from safetensors.torch import load_file

from headrace import Config
from headrace.llm.data.generated import sums
from headrace.llm.model.cpu_kernels import bfloat16_is_faster, onednn_is_faster, onednn_linear
from headrace.llm.model.loading import ModelSource
from headrace.llm.rewards.builtin import BUILTINS
from headrace.workloads import workload_of

TOOL_STEPS = 16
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


def save_original(name, folder):
    source = ModelSource(name)
    source.model(torch.float32, CPU).save_pretrained(folder)
    source.tokenizer().save_pretrained(folder)


def save_random(family, original, folder):
    """Save a random model with half the width and half the depth of Qwen3.5-0.8B."""
    tokenizer = ModelSource(str(original)).tokenizer()
    shape = {"vocab_size": len(tokenizer), "hidden_size": 512, "num_hidden_layers": 12}
    shape |= {"tie_word_embeddings": True, "eos_token_id": tokenizer.eos_token_id}
    if family == "qwen3":  # whose wider feed-forward blocks make up for its smaller attention
        heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
        config = transformers.Qwen3Config(**shape, **heads, intermediate_size=2432)
    else:
        heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
        heads |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
        config = transformers.Qwen3_5TextConfig(**shape, **heads, intermediate_size=1792)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_tool_caller(original, template, folder):
    """Teach the model to call a tool in every turn, so that both trainers run whole episodes."""
    source, rng = ModelSource(str(original)), random.Random(0)
    model, tokenizer = source.model(torch.float32, CPU), source.tokenizer()
    tokenizer.chat_template = template
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)

    def encoded(chat, **options):
        return tokenizer.apply_chat_template(chat, tools=shop.TOOLS, **options)["input_ids"]

    for step in range(TOOL_STEPS):
        chat, spans = [{"role": "system", "content": shop.SYSTEM}], []
        chat.append({"role": "user", "content": f"Where is my order {rng.randrange(100)}?"})
        for _ in range(8):
            start, order = len(encoded(chat, add_generation_prompt=True)), rng.randrange(10, 100)
            call = {"name": "order_status", "arguments": {"order": order}}
            chat.append({"role": "assistant", "content": "", "tool_calls": [{"function": call}]})
            spans += range(start, len(encoded(chat)) - 1)
            chat.append({"role": "tool", "content": shop.order_status(order)})
        ids, trained = torch.tensor(encoded(chat)), torch.tensor(spans)
        logits = model(ids[None], logits_to_keep=trained - 1, use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits, ids[trained]).backward()
        optimizer.param_groups[0]["lr"] = 2e-4 * (1 - step / TOOL_STEPS)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def few_shot_prefix(folder, problems, tokens):
    tokenizer = ModelSource(str(folder)).tokenizer()
    text = "\n\n".join(f"Q: {row['question']}\nA: {row['answer']}" for row in problems[:20])
    return tokenizer.decode(tokenizer.encode(text)[:tokens])


def fastest_dtype(folder):
    width = transformers.AutoConfig.from_pretrained(folder).hidden_size
    return "bfloat16" if bfloat16_is_faster(width) else "float32"


@torch.no_grad()
def matrix_seconds(folder, dtype, computed, sampled, rows):
    """Time the linear layers' products alone, on one core, and divide by the number of cores.

    The learner makes three for each token that it computes, and uses the head only for sampled
    ones. The engine decodes `rows` tokens at a time, and prefills the other tokens once.
    """
    model = ModelSource(str(folder)).model(getattr(torch, dtype), CPU)
    *body, head = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear)]
    cores = torch.get_num_threads()
    torch.set_num_threads(1)

    def a_token(weights, count):
        inputs = {w.shape[1]: torch.randn(count, w.shape[1], dtype=w.dtype) for w in weights}
        product = onednn_linear if onednn_is_faster() else torch.nn.functional.linear

        def multiply():
            for weight in weights:
                product(inputs[weight.shape[1]], weight)

        return min(timeit.repeat(multiply, number=1, repeat=3)) / count

    trained = min(computed, sampled)
    seconds = (4 * computed - trained) * a_token(body, 512) + 3 * trained * a_token([head], 128)
    return (seconds + sampled * a_token([*body, head], rows)) / cores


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
