"""The cases with long prompts and many turns."""

import json
import random
import subprocess

import shop
from runs import HERE, NOISE, read_jsonl, run_headrace, run_trl, show_pair
from tables import heading, show

_FEW_SHOT_TOKENS = 1000
# The most that fit in 24 GB with room to spare. TRL accumulates the rest of a step's gradient.
_PEERS_ROWS_AT_ONCE = 4


def gsm8k(work, options, call):
    if not options.gsm8k:
        print("\nGSM8K is left out; name a JSONL file of its problems with --gsm8k.")
        return
    model, problems = work / "endless", read_jsonl(options.gsm8k)
    system = call("few_shot_prefix", model, problems, _FEW_SHOT_TOKENS)
    rows = _chats(system, [row["question"] for row in problems[::-1]], options)
    title = "GSM8K after a shared prefix of 1,000 tokens, with answers of 256"
    _compare(work, options, call, title, model, rows, ["llm.max_new_tokens=256"], {"tokens": 256})


def tools(work, options, call):
    model, rng = work / "caller", random.Random(0)
    where = "import trl.chat_template_utils as t; print(t.qwen2_5_chat_template, end='')"
    template = subprocess.check_output([options.peer, "-c", where], text=True)
    call("save_tool_caller", work / "original", template, model)
    questions = [f"Where is my order {rng.randrange(100)}?" for _ in range(1000)]
    named = json.dumps([f"{HERE}/shop.py:{tool.__name__}" for tool in shop.TOOLS])
    ours = [f"llm.tools={named}", "llm.max_turns=8", "llm.max_new_tokens=32"]
    rows, theirs = _chats(shop.SYSTEM, questions, options), {"tokens": 512, "turns": 8}
    _compare(work, options, call, "Eight turns with four tools", model, rows, ours, theirs)


def turns(work, options, call):
    columns = "turns", "generation, s", "prefix cache hit rate"
    heading("Generating 32 episodes of a random Qwen3, with replies of 16 tokens", *columns)
    model, seconds = call("save_random", "qwen3", work / "original", work / "qwen3"), []
    for count in (5, 20):
        settings = f"llm.model={model}", f"llm.env={HERE}/chatter.py:Env", "llm.reward=[]"
        sizes = f"llm.max_turns={count}", "llm.max_new_tokens=16", "rollout.max_staleness=0"
        # No group has a gradient, which spares the benchmark the training.
        out, still = work / f"turns-{count}", "llm.no_gradient_steps=0"
        run_headrace(out, *settings, *sizes, still, "steps=2")
        last = read_jsonl(out / "metrics.jsonl")[-1]
        seconds.append(last["timing/wait_for_generation_buffer"])
        show(last["completion/turns_mean"], seconds[-1], last["speed/prefix_cache_hit_rate"])
    print(f"\nTwenty turns take {seconds[1] / seconds[0]:.1f}x as long as five.")


def _chats(system, questions, options):
    begun = [{"role": "system", "content": system}]
    count = options.long_steps * options.long_groups
    return [{"prompt": [*begun, {"role": "user", "content": text}]} for text in questions[:count]]


def _compare(work, options, call, title, model, rows, ours, theirs):
    """The learning rate is too low to change what either model says."""
    out, groups = work / f"headrace-{model.name}-long", options.long_groups
    data = out.with_suffix(".jsonl")
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    sizes = f"steps={options.long_steps}", f"llm.groups_per_step={groups}", "learner.lr=1e-7"
    settings = f"llm.model={model}", f"llm.data={data}", NOISE, *sizes, *ours
    run = run_headrace(out, *settings, dtype=options.dtype)
    theirs |= {
        "groups": groups,
        "rows_at_once": _PEERS_ROWS_AT_ONCE,
        "lr": 1e-7,
        "dtype": run.dtype,
    }
    peer = run_trl(work / f"trl-{model.name}-long", options.peer, model, rows, "noise", **theirs)
    show_pair(f"{title}: {options.long_steps} x {groups} groups of 8", run, peer, call, model)
