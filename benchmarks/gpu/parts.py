"""The parts of `make gpu-check`. Each prints its figures, and fails if one of them is wrong.

Speeds are only reported.
"""

import contextlib
import functools
import gc
import itertools
import sys
from statistics import fmean

import torch
import transformers as tf
from gpu.setting import Setting
from tables import heading, show

import counting
import fake_graphs
import tiny
from decoding import assert_episodes_stay_right
from gradients import gradient_of
from headrace import Trainer
from headrace.diagnose.probes import size
from headrace.llm.model.learner_memory import ModelShapes, learner_bytes
from headrace.llm.types import Request
from headrace.runtime.devices import free_memory

ESTIMATE_TOLERANCE = 0.15
LARGEST_GAP = 0.05
LARGEST_GRADIENT_DISTANCE = 0.05
LEAST_RISE = 0.15


def require(holds, problem):
    if not holds:
        sys.exit(problem)


def release():
    gc.collect()
    torch.cuda.empty_cache()


def step(learner, groups, lr=1e-6):
    learner.prepare(groups)
    return learner.train(lr)


def model(setting):
    has_device = setting.on_cpu or torch.cuda.is_available()
    require(has_device, "torch sees no GPU; `headrace doctor` says why. DEVICE=cpu is a rehearsal")
    name = "the CPU, as a rehearsal" if setting.on_cpu else torch.cuda.get_device_name()
    print(f"On {name}, with torch {torch.__version__} and transformers {tf.__version__}.")
    print(f"A random Qwen3 of {setting.make_model() / 1e6:,.1f}M parameters, in bfloat16.")


def memory(setting):
    heading("Peak memory", "Tokens", "Checkpointing", "Measured", "Estimate", "Estimate is off by")
    shapes, errors = ModelShapes(counting.shapes(setting.shape)), []
    for tokens, recompute in itertools.product([512, 4000, 16_000], [False, True]):
        release()
        prompt = tokens // 8
        llm = {"max_new_tokens": tokens - prompt, "group_size": 2, "groups_per_step": 1}
        llm["gradient_checkpointing"] = recompute
        settings = setting.config(**llm).llm
        expected = learner_bytes(shapes, settings, prompt, 2, 1, on_cpu=setting.on_cpu).peak
        if expected * (1 + ESTIMATE_TOLERANCE) > free_memory(setting.device):
            show(f"{tokens:,}", recompute, "would not fit", size(expected), "")
            continue
        groups = setting.groups(1, 2, prompt, tokens - prompt)

        def work(learner, groups=groups):
            step(learner, setting.groups(1, 2, 8, 8))  # which makes the optimizer's state
            learner.prepare(setting.groups(1, 2, 8, 8))
            learner.accumulate_gradient()  # as an earlier micro-batch would
            step(learner, groups)

        peak = setting.peak_bytes(functools.partial(setting.learner, **llm), work)
        errors.append(expected / peak - 1)
        show(f"{tokens:,}", recompute, size(peak), size(expected), f"{errors[-1]:+.0%}")
    require(errors, "no size fits on this device")
    require(max(map(abs, errors)) <= ESTIMATE_TOLERANCE, "an estimate is off by more than 15%")


def learner(setting):
    count, prompt, new, side = (2, 32, 96, 512) if setting.on_cpu else (8, 128, 384, 8192)
    groups, shape = setting.groups(count, 8, prompt, new), setting.shape
    square = torch.randn(side, side, device=setting.device, dtype=torch.bfloat16)
    rate = 20 * side**3 / setting.seconds(lambda: [square @ square for _ in range(10)])

    ours = setting.learner(micro_batch_tokens=8 * (prompt + new))
    our_seconds = setting.seconds(functools.partial(step, ours, groups))
    computed = step(ours, groups).metrics["policy/computed_tokens"]
    # Six operations a parameter and token, and causal attention's products.
    attention = shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim
    a_token = 6 * ours.model.num_parameters() + 6 * attention * (prompt + new)
    del ours
    release()

    plain = tiny.load_model(setting.model, setting.device)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-6, fused=True)

    def plain_step():
        for group in groups:
            turns = [trajectory.turns[0] for trajectory in group.payload]
            rows = [turn.context + turn.completion.tokens for turn in turns]
            for first in (0, 4):  # all of a group's logits would not fit on a small GPU
                ids = torch.tensor(rows[first : first + 4], device=setting.device)
                advantages = torch.tensor(
                    [t.advantage for t in group.payload[first : first + 4]], device=ids.device
                )
                with torch.autocast(setting.device.type, torch.bfloat16):
                    logits = plain(ids[:, :-1], use_cache=False, logits_to_keep=new).logits
                chosen = logits.float().log_softmax(-1).gather(2, ids[:, -new:, None])
                (-(chosen * advantages[:, None, None]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    tokens = count * 8 * (prompt + new)
    title = f"Training: {count} groups of 8, with {prompt} + {new} tokens each"
    heading(title, "", "Tokens/s", f"Share of the matrix rate, {rate / 1e12:.3g} TFLOP/s")
    for name, seconds, work in [
        ("Headrace", our_seconds, computed),
        ("A plain transformers loop", setting.seconds(plain_step), tokens),
    ]:
        show(name, f"{tokens / seconds:,.0f}", f"{work * a_token / seconds / rate:.0%}")


def decode(setting):
    count, prompt, new = (2, 32, 32) if setting.on_cpu else (8, 128, 96)
    prompts, engine = setting.tokens(count, prompt), setting.engine()
    requests = [Request(ids, 8, new, 1.0, (n,)) for n, ids in enumerate(prompts)]
    ours = setting.seconds(lambda: tiny.generate(engine, requests), repeats=1)
    engine.sleep()
    plain = tiny.load_model(setting.model, setting.device, torch.bfloat16)
    ids = torch.tensor(prompts, device=setting.device).repeat_interleave(8, 0)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": new, "min_new_tokens": new}
    generate = functools.partial(plain.generate, ids, attention_mask=torch.ones_like(ids))
    theirs = setting.seconds(lambda: generate(**options), repeats=1)
    heading(f"Decoding: {count * 8} completions of {new} tokens", "", "Tokens/s")
    show("The built-in engine", f"{count * 8 * new / ours:,.0f}")
    show("transformers' generate", f"{count * 8 * new / theirs:,.0f}")
    require(not engine.notes, " ".join(engine.notes))


def kernels(setting):
    """The fused head and variable-length attention, each against the plain path."""
    count, prompt, new = (2, 32, 24) if setting.on_cpu else (4, 512, 256)
    groups, results = setting.groups(count, 8, prompt, new), {}
    heading("The learner's kernels", "", "Step, s", "Gradient's distance from the plain one's")
    for name in ("neither", "fused head", "variable-length attention"):
        with setting.with_only(name):
            subject = setting.learner()
            require(not subject.notes, " ".join(subject.notes))
            seconds = setting.seconds(functools.partial(step, subject, groups, lr=0), repeats=1)
            subject.accumulate_gradient()
        results[name] = gradient_of(subject.model)
        distance = float((results[name] - results["neither"]).norm() / results["neither"].norm())
        show(name, f"{seconds:.3f}", f"{distance:.4f}")
        require(distance < LARGEST_GRADIENT_DISTANCE, f"the gradient differs with the {name}")
        del subject
        release()


def graphs(setting):
    """Every kind of layer that decodes in a graph, through prefix reuse and preemption."""
    heading("CUDA graphs, on tiny models in float32", "Model", "Completions checked", "Falls back")
    for name in ("qwen3", "gemma2-softcap", "gpt-oss-sinks", "qwen3.5-hybrid"):
        folder = tiny.save_model(name, setting.folder / name)
        with fake_graphs.installed() if setting.on_cpu else contextlib.nullcontext():
            engine = tiny.make_engine(folder, device=setting.device, kv_cache_memory_bytes=1 << 18)
            ended = assert_episodes_stay_right(engine, tiny.load_model(folder, setting.device))
        problem = " ".join(engine.notes) or engine.decoder.problem
        show(name, len(ended), problem or "no")
        # In float32, routing to experts may wait for the host.
        require(not problem or name == "gpt-oss-sinks", f"{name} decodes without graphs")


def gap(setting):
    """The long prompt is over the token budget, so it takes the path of a shared prefix."""
    heading("Sampler and learner", "Prompt tokens", "policy/logprob_gap", "policy/computed_tokens")
    engine, subject = setting.engine(), setting.learner()
    for length in (100, 3000):
        prompt = setting.tokens(length)
        (completions,) = tiny.generate(engine, [Request(prompt, 8, 48, 1.0, (0,))])
        engine.sleep()
        group = tiny.as_group(prompt, completions, [1.0, -1.0] * 4)
        metrics = step(subject, [group], lr=0).metrics
        measured, computed = metrics["policy/logprob_gap"], metrics["policy/computed_tokens"]
        show(f"{length:,}", f"{measured:.4f}", f"{computed:,.0f}")
        require(measured < LARGEST_GAP, f"the gap is more than rounding explains, {LARGEST_GAP}")
        require(computed < length + 8 * 48, "the prompt was computed more than once")


def recovery(setting):
    groups, budget = setting.groups(8, 8, 64, 248), 16_384
    llm = {"max_new_tokens": 248, "groups_per_step": 8, "gradient_checkpointing": False}
    expected = step(setting.learner(micro_batch_tokens=1024, **llm), groups, lr=0).metrics
    release()
    subject, settings = setting.learner(micro_batch_tokens=budget, **llm), setting.config(**llm).llm
    step(subject, setting.groups(1, 2, 8, 8), lr=0)
    quarter = settings.model_copy(update={"micro_batch_tokens": budget // 4})
    shapes = ModelShapes(counting.shapes(setting.shape))
    held = learner_bytes(shapes, quarter, 64, 2, 1, on_cpu=setting.on_cpu)
    with setting.memory_limit(held.peak - held.resting):
        update = step(subject, groups, lr=0)
    norms = update.metrics["policy/grad_norm"], expected["policy/grad_norm"]
    heading("Recovery from running out of memory", "", "policy/grad_norm")
    show(f"From micro-batches of {budget:,} tokens, with room for a quarter", f"{norms[0]:.5f}")
    show("With micro-batches of 1,024 tokens", f"{norms[1]:.5f}")
    require("out_of_memory" in update.incidents, "memory did not run out")
    print(f"\nwarning: {update.incidents['out_of_memory']}")
    require(abs(norms[0] / norms[1] - 1) < 0.03, "the gradient changed")


def even_tokens(completion_ids, **_):
    return [fmean(token % 2 == 0 for token in ids) for ids in completion_ids]


def reward(setting, lora_rank=0):
    lr = (2e-4 if lora_rank else 1e-5) * (30 if setting.on_cpu else 1)
    config = setting.config(lr, reward=even_tokens, lora_rank=lora_rank, no_gradient_steps=0)
    with Trainer(config, setting.folder / f"rank-{lora_rank}") as trainer:
        every = [trainer.step() for _ in range(12)]
    first, last = every[0]["reward/mean"], every[-1]["reward/mean"]
    largest = max(line["policy/logprob_gap"] for line in every)
    title = "A toy task, " + (f"with LoRA of rank {lora_rank}" if lora_rank else "on every weight")
    heading(title, "Reward, step 1", "Step 12", "Largest policy/logprob_gap")
    show(first, last, f"{largest:.4f}")
    require(last > first + LEAST_RISE, "the reward did not rise")


def reward_lora(setting):
    reward(setting, lora_rank=16)


def ppo(setting):
    from gymnasium import spaces  # here, so that the other parts run where it is not installed

    import toy_envs
    from headrace import Config

    observed = spaces.Box(0, 255, (40, 40, 3), "uint8")
    arguments = {"observation_space": observed, "action_space": spaces.MultiDiscrete([2, 3])}
    gpus = {"gpus_per_worker": int(not setting.on_cpu)}
    config = Config(
        steps=1000,
        gym={"env": toy_envs.Echo, "env_config": arguments, "batch_size": 512},
        rollout={"workers": 0} | gpus,
        learner={"lr": 1e-3} | gpus,
    )
    with Trainer(config, setting.folder / "ppo") as trainer:
        every = [trainer.step() for _ in range(20)]
    first, last = every[0]["reward/mean"], every[-1]["reward/mean"]
    heading("PPO with a CNN", "Reward, step 1", "Step 20", "Environment steps/s")
    show(first, last, f"{every[-1]['speed/env_steps_per_s']:,.0f}")
    require(last > first + LEAST_RISE, "the reward did not rise")


if __name__ == "__main__":
    part, device, folder = sys.argv[1:]
    tf.logging.disable_progress_bar()
    torch.manual_seed(0)
    with counting.without_cpu_kernels():
        globals()[part](Setting(device, folder))
    require(not {"ray", "vllm"} & sys.modules.keys(), "it imported Ray or vLLM")
