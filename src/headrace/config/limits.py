"""The limits on settings, which docs/limits.md lists.

They stop a slip of the keyboard before it fills the memory. Real jobs are far below them.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from headrace.errors import InputError, abridged

DEEPEST = 100
LARGEST_BYTES = 100_000_000
LARGEST_NUMBER = 2**63 - 1
"""The limit of any other whole number, since people write `sys.maxsize` for "no limit"."""
LARGEST_PRODUCT = 10_000_000
_FLOAT32 = 1e38
LARGEST: dict[str, float] = {
    "seed": 2**64 - 1,
    "rollout.workers": 10_000,
    "learner.workers": 10_000,
    "eval.workers": 10_000,
    "teacher.workers": 10_000,
    "rollout.gpus_per_worker": 10_000,
    "llm.engine_args.tensor_parallel_size": 10_000,
    "llm.engine_args.pipeline_parallel_size": 10_000,
    "llm.engine_args.data_parallel_size": 10_000,
    "rollout.reward_processes": 10_000,
    "llm.group_size": 100_000,
    "eval.samples": 100_000,
    "llm.lora_rank": 100_000,
    "llm.groups_per_step": 1_000_000,
    "llm.updates_per_batch": 1_000_000,
    "gym.epochs": 1_000_000,
    "gym.hidden": 1_000_000,
    "gym.past_versions": 1_000,
    "gym.envs_per_worker": 2_000_000,
    "llm.max_new_tokens": 10_000_000,
    "eval.episodes": 10_000_000,
    "gym.batch_size": 100_000_000,
    "learner.lr": _FLOAT32,
    "learner.weight_decay": _FLOAT32,
    "gym.entropy_coef": _FLOAT32,
    "gym.value_coef": _FLOAT32,
    "llm.clip_high": _FLOAT32,
    "llm.distill_coef": _FLOAT32,
    "llm.max_importance_weight": _FLOAT32,
    "llm.truncation_penalty": _FLOAT32,
    "llm.overlong_penalty": _FLOAT32,
}
MOST_LAYERS = 1_000
MOST_WEIGHTS = 10_000_000_000
_NUMBER_BYTES, _INDENT_BYTES = 24, 4  # in a config.toml


def past_limit(problem: str, limit: float, fix: str) -> str:
    return f"{problem}, and the limit is {limit:,} (docs/limits.md); {fix}"


def too_deep(what: str) -> InputError:
    return InputError(past_limit(f"{what} is nested too many levels deep", DEEPEST, "flatten it"))


def too_large(what: str) -> InputError:
    fix = "keep large data in a file of its own, and give its path"
    return InputError(past_limit(f"{what} takes too many bytes", LARGEST_BYTES, fix))


def require_small(settings: Mapping[Any, Any]) -> None:
    """Refuse settings that are too deep or too large to copy and save, or that contain a cycle."""
    left = LARGEST_BYTES

    def visit(value: Any, name: str, depth: int) -> None:
        nonlocal left
        if depth > DEEPEST:
            raise too_deep(abridged(name))
        left -= _INDENT_BYTES * depth
        left -= len(value) if isinstance(value, str | bytes) else _NUMBER_BYTES
        if left < 0:
            raise too_large(abridged(name))
        if isinstance(value, dict | BaseModel):
            for key, part in dict(value).items():
                visit(key, name, depth)
                visit(part, f"{name}.{key}" if depth < 2 else name, depth + 1)
        elif isinstance(value, list | tuple | set | frozenset):
            for part in value:
                visit(part, name, depth + 1)
        elif isinstance(value, int) and value.bit_length() > 10_000:  # Python refuses to print it
            raise InputError(past_limit(f"{abridged(name)} is huge", LARGEST_NUMBER, "lower it"))

    for key, value in settings.items():
        visit(value, str(key), 1)


def exceeded(values: Mapping[str, Any]) -> Iterator[str]:
    """Describe each limit that these valid settings, by their dotted names, are past."""
    for name, value in values.items():
        number = max(value, default=0) if name == "gym.hidden" else value
        is_count = isinstance(number, int) or name in LARGEST
        if is_count and number is not None and number > (most := LARGEST.get(name, LARGEST_NUMBER)):
            yield past_limit(f"{name} is {abridged(f'{number:,}', 40)}", most, "lower it")
    if len(hidden := values.get("gym.hidden", [])) > MOST_LAYERS:
        yield past_limit(f"gym.hidden has {len(hidden):,} layers", MOST_LAYERS, "use fewer")
    if (weights := sum(a * b for a, b in itertools.pairwise(hidden))) > MOST_WEIGHTS:
        yield past_limit(f"gym.hidden makes {weights:,} weights", MOST_WEIGHTS, "narrow the layers")
    for what, factors in _products(values).items():
        if (product := math.prod(factors.values())) > LARGEST_PRODUCT:
            problem = f"{' x '.join(factors)} makes {product:,} {what}"
            yield past_limit(problem, LARGEST_PRODUCT, "lower one of them")


def _products(values: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    def of(*names: str) -> dict[str, int]:
        return {name: max(values[name], 1) for name in names}

    if "gym.env" in values:
        return {"environments": of("gym.envs_per_worker", "rollout.workers")}
    ahead = min(values["rollout.max_staleness"] + 1, values["steps"])
    batch = of("llm.group_size", "llm.groups_per_step")
    return {"episodes at a time": batch | {"(rollout.max_staleness + 1)": ahead}}
