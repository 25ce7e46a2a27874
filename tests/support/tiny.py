"""Tiny models and tasks, made on the spot."""

import json
import string
import subprocess
import sys
from pathlib import Path

import psutil
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, processors

from headrace import Config, Trainer
from headrace.config.llm import EngineArgs
from headrace.config.root import to_toml
from headrace.core.schedule import Outcome
from headrace.core.types import Group
from headrace.llm.engines.native.engine import NativeEngine
from headrace.llm.engines.protocol import StopConditions
from headrace.llm.learner.learner import LLMLearner
from headrace.llm.model.loading import ModelSource
from headrace.llm.types import Trajectory, Turn

BOS, EOS = 1, 2
VOCABULARY = ["<unk>", "<s>", "</s>", *string.digits, *string.ascii_lowercase, *" +=?:\n"]
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% if enable_thinking is false %}no{% endif %}{% endif %}"
)
# Like a reasoning model's template, it drops what the model said in earlier turns.
FORGETFUL_TEMPLATE = TEMPLATE.replace("m.content", "'' if m.role == 'assistant' else m.content")

_IDS = {
    "vocab_size": len(VOCABULARY),
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
_SIZE = _IDS | {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
_LLAMA = _SIZE | {
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_MIXED = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 8,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}

PACKED = {
    "llama": lambda: tf.LlamaConfig(**_LLAMA, tie_word_embeddings=True),
    "qwen2": lambda: tf.Qwen2Config(**_LLAMA),
    "qwen3": lambda: tf.Qwen3Config(**_LLAMA, head_dim=16),
    "qwen3-moe": lambda: tf.Qwen3MoeConfig(
        **_LLAMA, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "gpt2": lambda: tf.GPT2Config(
        **_IDS, n_embd=32, n_layer=2, n_head=4, n_positions=512, initializer_range=0.2
    ),
    "mistral-sliding": lambda: tf.MistralConfig(**_LLAMA, sliding_window=5),
    "gemma3-sliding": lambda: tf.Gemma3TextConfig(**_LLAMA, **_MIXED, final_logit_softcapping=3.0),
    "granite": lambda: tf.GraniteConfig(**_LLAMA, logits_scaling=2.0),
    "gemma2-softcap": lambda: tf.Gemma2Config(
        **_LLAMA, **_MIXED, attn_logit_softcapping=0.5, query_pre_attn_scalar=8
    ),
    "gpt-oss-sinks": lambda: tf.GptOssConfig(
        **_LLAMA | {"max_position_embeddings": 131_072},
        **_MIXED,
        num_local_experts=4,
        num_experts_per_tok=2,
    ),
    "qwen3.5-hybrid": lambda: tf.Qwen3_5TextConfig(**_LLAMA, **_HYBRID),
    "qwen3-next-hybrid": lambda: tf.Qwen3NextConfig(
        **_LLAMA | _HYBRID | {"layer_types": ["full_attention", "linear_attention"]},
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    ),
}
PLAIN = {
    "bloom-alibi": lambda: tf.BloomConfig(**_SIZE, n_head=4),
    "mamba": lambda: tf.MambaConfig(**_SIZE, state_size=4),
    "bert-deep-head": lambda: tf.BertConfig(
        **_SIZE, num_attention_heads=4, intermediate_size=64, is_decoder=True
    ),
}
ARCHITECTURES = PACKED | PLAIN
SPECIAL = {
    # vLLM's kernels do not support smaller attention heads.
    "wide-llama": lambda: tf.LlamaConfig(
        **_LLAMA | {"hidden_size": 128, "initializer_range": 0.1}, tie_word_embeddings=True
    ),
    # Small enough to keep in the repository.
    "least-llama": lambda: tf.LlamaConfig(
        **_LLAMA | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    ),
    # For prompts of real English, at a token a letter.
    "long-llama": lambda: tf.LlamaConfig(**_LLAMA | {"max_position_embeddings": 4096}),
}


def make_tokenizer(template=TEMPLATE):
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def save_model(architecture, folder):
    torch.manual_seed(0)
    tf.AutoModelForCausalLM.from_config((ARCHITECTURES | SPECIAL)[architecture]()).save_pretrained(
        folder
    )
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def load_model(folder, device="cpu", dtype=torch.float32):
    """Load a model with plain transformers, and none of Headrace's optimisations."""
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()


def perturbed(folder):
    model = load_model(folder).requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 20
    return model


def assert_same_update(actual, expected, folder):
    """Two state dicts have moved alike from the model in `folder`, to within 1% of the distance.

    Single weights cannot be compared: Adam turns a gradient that is only rounding into a real step.
    """
    assert actual.keys() == expected.keys()
    start, actual, expected = (
        torch.cat([weights[name].flatten() for name in expected])
        for weights in (load_model(folder).state_dict(), actual, expected)
    )
    assert torch.dist(actual, expected) < 0.01 * torch.dist(start, expected)


def make_engine(folder, *, stop=(EOS,), strings=(), device="cpu", dtype=torch.float32, **args):
    stopping = StopConditions(frozenset(stop), strings, make_tokenizer())
    source = ModelSource(folder)
    return NativeEngine(
        lambda: source.model(dtype, torch.device(device)), stopping, EngineArgs(**args)
    )


def finish(engine):
    """Run the engine until it is idle, and return each request's completions in order."""
    ended = []
    while engine.busy:
        ended += engine.step()
    results = {}
    for request, _, completion in sorted(ended, key=lambda finished: finished[:2]):
        results.setdefault(request, []).append(completion)
    return results


def generate(engine, requests):
    for number, request in enumerate(requests):
        engine.submit(number, request)
    return list(finish(engine).values())


def greedy(model, prompt, tokens):
    ids = torch.tensor([prompt], device=model.device)
    mask = torch.ones_like(ids)
    output = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False)
    return output[0, len(prompt) :].tolist()


def naive_logprobs(model, prompt, tokens, temperature):
    ids = torch.tensor([prompt + tokens], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]


def as_group(prompt, completions, advantages):
    trajectories = [
        Trajectory([Turn(prompt, completion)], advantage=advantage)
        for completion, advantage in zip(completions, advantages, strict=True)
    ]
    return Group(0, Outcome.GRADIENT, oldest_version=0, rewards=[], payload=trajectories)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def reward(name):
    return f"{Path(__file__).with_name('tiny_rewards.py')}:{name}"


def make_config(model, data, **changes):
    """Return a config with every role in this process. A section's changes are merged into it."""
    settings = {
        "steps": 4,
        "llm": {"model": model, "data": data, "reward": reward("digits"), "max_new_tokens": 8},
        "rollout": {"workers": 0, "reward_processes": 1},
        "learner": {"lr": 3e-3},
        "checks": {"skip": ["reward"]},  # some rewards here fail or stall on purpose
    }
    for name, value in changes.items():
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    return Config(**settings)


def make_learner(model, data, learner=None, **llm):
    config = make_config(model, data, llm=llm, learner=learner or {})
    return LLMLearner(config.llm, config.learner)


def fit(config, out):
    """Train to the end, and return the rows of `metrics.jsonl` and of `groups.jsonl`."""
    with Trainer(config, out) as trainer:
        trainer.fit()
    return read_rows(out / "metrics.jsonl"), read_rows(out / "groups.jsonl")


def command(folder, config, *overrides):
    """The installed command, set to train `config` into `folder/run`."""
    (folder / "run.toml").write_text(to_toml(config))
    program = Path(sys.executable).with_name("headrace")
    return [program, "train", folder / "run.toml", *overrides, "--out", folder / "run"]


def run_command(folder, config, *overrides, **options):
    return subprocess.run(
        command(folder, config, *overrides), capture_output=True, text=True, check=False, **options
    )


def incidents(out, name):
    return [e["message"] for e in read_rows(out / "events.jsonl") if e["name"] == name]


def actor_named(out, name):
    """Return the actor's newest process, which is the one that writes to its newest log."""
    log = max(out.glob(f"logs/{name}.*.log"), key=lambda path: int(path.suffixes[0][1:]))
    for watchdog in psutil.process_iter(["cmdline"]):
        words = watchdog.info["cmdline"] or []
        if "headrace.watchdog.process" in words and str(log) in words:
            return psutil.Process(int(words[words.index(name) + 1]))
    raise LookupError(name)
