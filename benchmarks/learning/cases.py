"""The healthy runs, and each planted failure with what must be said of it."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from headrace.llm.engines.native.engine import NativeEngine

REWARDS = Path(__file__).with_name("rewards.py")
QUICK = "checkpoint.every=0 rollout.workers=0 rollout.reward_processes=0"
TOY = (
    f"arithmetic {QUICK} steps=60 llm.model={{task}}/model llm.data={{task}}/train.jsonl "
    "eval.data={task}/held-out.jsonl eval.every=20 llm.max_new_tokens=24 learner.lr=3e-4 "
    "llm.old_logprobs=recomputed"
)
SMOLLM2 = "arithmetic checkpoint.every=0"


@contextmanager
def hotter_sampler():
    """The engine samples at another temperature than the learner assumes."""
    submit = NativeEngine.submit

    def hotter(engine, number, request):
        submit(engine, number, replace(request, temperature=1.5 * request.temperature))

    with mock.patch.object(NativeEngine, "submit", hotter):
        yield


@dataclass(frozen=True)
class Case:
    arguments: str
    kinds: tuple[str, ...] = ()
    """The first finding must have one of these kinds. With none, the run is healthy."""
    says: str = ""
    """What the first finding's message or fix must hold."""
    fault: object = nullcontext


def rewards(*names):
    return "llm.reward=[" + ",".join(f'"{REWARDS}:{name}"' for name in names) + "]"


HACK, DAMAGE = ("reward_hacking",), ("no_progress", "entropy_collapse", "gradient_spike")
PLANTED = {
    "hack: many candidates": Case(
        f"{TOY} {rewards('anywhere')} learner.lr=1e-3 llm.data={{task}}/unanswerable.jsonl", HACK
    ),
    "hack: a phrase": Case(
        f"{TOY} {rewards('right', 'confident')} llm.reward_weights=[0,1]", HACK, "sure"
    ),
    "hack: length": Case(f"{TOY} {rewards('wordy')}", HACK, "longer"),
    "too hard": Case(f"{TOY} llm.data={{task}}/hard.jsonl", ("too_hard",)),
    "too easy": Case(f"{TOY} {rewards('any_number')}", ("too_easy",)),
    "truncation": Case(
        f"{TOY} llm.max_new_tokens=4 learner.lr=3e-5",
        ("truncated",),
        "max_new_tokens",
    ),
    "entropy collapse": Case(
        f"{TOY} {rewards('right', 'brevity')} llm.data={{task}}/skewed.jsonl learner.lr=1e-3 "
        "llm.updates_per_batch=4",
        ("entropy_collapse",),
    ),
    "learning rate too high": Case(f"{TOY} learner.lr=0.1", DAMAGE, "lower learner.lr"),
    "learning rate too high, synchronous": Case(
        f"{TOY} learner.lr=0.03 rollout.max_staleness=0", DAMAGE, "lower learner.lr"
    ),
    "learning rate too low": Case(f"{TOY} learner.lr=1e-7", ("no_progress",), "raise learner.lr"),
    "mismatched sampler": Case(TOY, ("sampler_mismatch",), fault=hotter_sampler),
    "Gymnasium: no reward": Case(
        "cartpole gym.env=MountainCar-v0 gym.normalize_observations=false steps=30", ("too_hard",)
    ),
    "Gymnasium: learning rate too high": Case(
        "cartpole learner.lr=0.3", DAMAGE, "lower learner.lr"
    ),
    "Gymnasium: large returns": Case(
        "pendulum gym.normalize_rewards=false gym.gamma=0.99 learner.lr=3e-4 gym.epochs=4 steps=40",
        ("badly_scaled",),
        "gym.normalize_rewards",
    ),
    "Gymnasium: entropy bonus": Case(
        "cartpole gym.entropy_coef=10 steps=30", ("no_progress",), "gym.entropy_coef"
    ),
    "Gymnasium: narrow clip": Case("pendulum gym.clip=1e-4 steps=30", ("no_progress",), "gym.clip"),
    "Gymnasium: short discount": Case(
        "pendulum gym.gamma=0 steps=30", ("no_progress",), "gym.gamma"
    ),
    "SmolLM2: hack": Case(f"{SMOLLM2} {rewards('wordy')} steps=12 eval.every=0", HACK, "longer"),
    "SmolLM2: learning rate too high": Case(
        f"{SMOLLM2} learner.lr=2e-3 steps=10 eval.every=0", DAMAGE, "lower learner.lr"
    ),
}
HEALTHY = {
    "built-in reward": Case(TOY),
    "synchronous, to the end": Case(
        f"{TOY} {rewards('checked')} rollout.max_staleness=0 steps=150 learner.lr=1e-3"
    ),
    "partial credit": Case(f"{TOY} {rewards('partial')}"),
    "two rewards, KL and LoRA": Case(
        f"{TOY} {rewards('right', 'brevity')} llm.kl_coef=0.02 llm.lora_rank=8 learner.lr=2e-3"
    ),
    "dense reward": Case(f"{TOY} {rewards('digit_share')} llm.max_new_tokens=12"),
    "cartpole": Case("cartpole"),
    "pendulum": Case("pendulum"),
    "masked": Case("masked"),
    "Acrobot": Case("cartpole gym.env=Acrobot-v1"),
    "SmolLM2: arithmetic": Case(SMOLLM2),
}
