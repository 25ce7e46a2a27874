"""Replaying a language model's update, and dividing its gradient among groups and tokens.

The model runs forward on the recorded turns, and backward from the recorded derivatives of the
loss. It does so once for the whole update and once more group by group, which takes twice the time
of the update, and less memory than training.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.learner import batches
from headrace.llm.learner.batches import TrainSample
from headrace.llm.learner.optimizer import gradient_norm
from headrace.llm.learner.policy import PolicyModel, TokenBudget
from headrace.llm.learner.recording import RecordedTurn, read_update
from headrace.llm.model.loading import ModelSource
from headrace.llm.types import Completion, Turn
from headrace.replay.result import MOST_SHOWN, Attribution, Entry, KeptStep, largest_first
from headrace.replay.token_advice import advise
from headrace.runtime.devices import pick_device
from headrace.runtime.distributed import SINGLE

_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.1}
_TOKENS_BEFORE = 8


def replay_llm(kept: KeptStep) -> Attribution:
    about, turns = read_update(kept.folder)
    llm = LLMConfig.model_construct(**about["llm"])
    if llm.lora_rank:
        llm = llm.model_copy(update={"model": _base_model(kept, llm.model)})
    device = pick_device(about["on_gpu"] and torch.cuda.is_available(), "learner")
    policy = PolicyModel(llm, device, SINGLE, kept.folder, uncut=about["uncut"])
    gradient_of = functools.partial(_gradient, policy, TokenBudget(llm, policy, SINGLE))

    groups = kept.groups("id", "row", "prompt", "rewards", "completions", "staleness")
    for group, stored in zip(groups, kept.manifest["groups"], strict=True):
        group |= {"source": stored["source"]} if "source" in stored else {}
    by_group: list[list[RecordedTurn]] = [[] for _ in groups]
    for turn in turns:
        by_group[turn.place[0]].append(turn)
    total = gradient_of(by_group)
    squared = _dot(total, total)
    for group, own in zip(groups, by_group, strict=True):
        part = gradient_of([own])
        norm = math.sqrt(_dot(part, part))
        group["share"] = _dot(part, total) / squared if squared else 0.0
        group |= {"grad_norm": norm, "finite": math.isfinite(norm)}
        group["trained_tokens"] = sum(len(turn.tokens) for turn in own)
        del part  # before the next one takes as much memory

    saved = kept.folder / ("adapter" if llm.lora_rank else "model")
    tokens = list(_top_tokens(turns, groups, ModelSource(str(saved)).tokenizer()))
    groups = largest_first(groups)
    weights_are_finite = all(weight.isfinite().all() for weight in policy.model.parameters())
    return Attribution(
        grad_norm=gradient_norm(list(total.values()), SINGLE),
        tolerance=_TOLERANCE[policy.dtype],
        advice=advise(llm, turns, groups, tokens, weights_are_finite=weights_are_finite),
        groups=groups,
        tokens=tokens,
    )


def _base_model(kept: KeptStep, name: str) -> str:
    """Return the model under a kept adapter, whose folder may have moved since."""
    for candidate in filter(None, [name, kept.current_setting("llm.model")]):
        if not ModelSource(candidate).is_folder or Path(candidate).exists():
            return candidate
    raise InputError(
        f"the step holds only a LoRA adapter, and its base model {name} is missing; "
        f"set llm.model in {kept.run / 'config.toml'} to where that model is now"
    )


def _gradient(
    policy: PolicyModel, budget: TokenBudget, groups: Sequence[list[RecordedTurn]]
) -> dict[str, Tensor]:
    """Return the gradient that these groups' turns give, by parameter."""
    samples = [{_sample(turn): turn.values for turn in group} for group in groups]
    values = {sample: own for group in samples for sample, own in group.items()}
    collate = functools.partial(batches.collate, version=0, array_names=(), device=policy.device)

    def accumulate() -> None:
        limit = policy.packing(budget.tokens)
        runs = batches.micro_batches([list(group) for group in samples], limit, collate)
        for batch, outputs in policy.forward(runs, budget.tokens):
            recorded = np.concatenate([values[sample][2:] for sample in batch.samples], axis=1)
            cut, uncut = torch.from_numpy(recorded).to(policy.device)
            (outputs.logprobs * cut + outputs.uncut_logprobs * uncut).sum().backward()

    budget.retrying(accumulate)
    found = {name: p.grad for name, p in policy.model.named_parameters() if p.grad is not None}
    policy.model.zero_grad()
    return found


def _sample(turn: RecordedTurn) -> TrainSample:
    completion = Completion(turn.tokens, turn.values.sampler_logprobs.tolist(), versions=[0])
    return TrainSample(Turn(turn.context, completion))


def _dot(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    """Multiply in float64, where a huge gradient does not overflow, and a piece at a time."""
    return sum(
        float(a.double() @ b.double())
        for name in first.keys() & second.keys()
        for a, b in zip(*(g[name].flatten().split(1 << 20) for g in (first, second)), strict=True)
    )


def _top_tokens(turns: list[RecordedTurn], groups: list[Entry], tokenizer: Any) -> Iterator[Entry]:
    """Rank the tokens by the gradient of the loss at their own logit, |dL/dlogp| (1 - p)."""
    columns = zip(*(turn.values for turn in turns), strict=True)
    sampler, logprobs, cut, uncut = (np.concatenate(c, dtype=np.float64) for c in columns)
    with np.errstate(all="ignore"):
        derivatives = cut + uncut
        sizes = np.abs(derivatives * np.expm1(logprobs))
        shares = sizes / sizes.sum()
    is_finite = np.isfinite(sizes)
    ranked = np.argsort(-sizes, kind="stable") if is_finite.all() else np.flatnonzero(~is_finite)
    starts = np.cumsum([0, *(len(turn.tokens) for turn in turns)])
    for index in ranked[:MOST_SHOWN].tolist():
        owner = int(np.searchsorted(starts, index, side="right")) - 1
        turn, position = turns[owner], index - int(starts[owner])
        group = groups[turn.place[0]]
        yield {
            "share": shares[index],
            "finite": bool(is_finite[index]),
            "group": group["id"],
            **{key: group[key] for key in ("source", "row") if key in group},
            "completion": turn.place[1],
            "turn": turn.place[2],
            "position": position,
            "token": tokenizer.decode(turn.tokens[position : position + 1]),
            "before": tokenizer.decode(turn.tokens[:position][-_TOKENS_BEFORE:]),
            "advantage": turn.advantage,
            "logprob": logprobs[index],
            "sampler_logprob": sampler[index],
            "derivative": derivatives[index] / turn.loss_weight,
        }
