"""Naming the cause of a language model's large or non-finite gradient."""

import math
from statistics import median

import numpy as np
from numpy.typing import NDArray

from headrace.config.llm import LLMConfig
from headrace.config.objects import OBJECT
from headrace.llm.algorithms.grpo import ADVANTAGES
from headrace.llm.algorithms.losses import POLICY_LOSSES
from headrace.llm.learner.recording import RecordedTurn
from headrace.replay.result import Entry, Explanation, row_name

_LARGE = 10.0
"""An advantage is large at this many times the usual, and a derivative at this many advantages."""
_FAR_LOGPROB = 1.0


def advise(
    llm: LLMConfig,
    turns: list[RecordedTurn],
    groups: list[Entry],
    tokens: list[Entry],
    *,
    weights_are_finite: bool,
) -> Explanation:
    """`groups` and `tokens` have the largest share first."""
    if not weights_are_finite:
        return Explanation(
            "the weights were not finite before this update began",
            "lower learner.lr, and go on from a checkpoint of an earlier step",
        )
    if not tokens[0]["finite"]:
        return _nonfinite_tokens(llm, turns, tokens[0])
    if llm.algorithm == "grpo" and (advice := _large_token(llm, turns, groups, tokens[0])):
        return advice
    if not groups[0]["finite"]:
        return Explanation(
            "the loss's derivatives are finite, but the model's backward pass is not, for row "
            f"{row_name(groups[0])}",
            _precision_fix(llm),
        )
    if groups[0]["share"] > 0.5 and llm.algorithm != "grpo":
        whose = "its demonstration" if llm.algorithm == "sft" else "the teacher's view of it"
        return Explanation(
            f"row {row_name(groups[0])} carries {groups[0]['share']:.0%} of the gradient, as the "
            f"model is far from {whose}",
            "check that row, and correct or remove it if it is wrong. If other rows do the same, "
            "lower learner.lr or raise llm.groups_per_step",
        )
    if groups[0]["share"] > 0.5:
        return Explanation(
            f"row {row_name(groups[0])} carries {groups[0]['share']:.0%} of the gradient, though "
            "its advantages and the loss's derivatives are of an ordinary size",
            "check that row and its rewards, and correct or remove it if they are wrong. If other "
            "rows do the same, lower learner.lr or raise llm.groups_per_step",
        )
    return Explanation(
        "no group stands out, so it is the weights that have become sensitive",
        "lower learner.lr",
    )


def _nonfinite_tokens(llm: LLMConfig, turns: list[RecordedTurn], first: Entry) -> Explanation:
    sampler, logprobs, cut, uncut = np.isfinite(np.concatenate([t.values for t in turns], axis=1))

    def among(is_finite: NDArray[np.bool_]) -> str:
        return f"for {np.count_nonzero(~is_finite):,} of {len(is_finite):,} tokens"

    if not logprobs.all():
        cause = f"the model's forward pass gave a logprob that is not finite {among(logprobs)}"
        return Explanation(cause, _precision_fix(llm))
    if not sampler.all():
        cause = f"the engine reported a logprob that is not finite {among(sampler)}"
        return Explanation(cause, _precision_fix(llm))
    cause = (
        f"the derivative of {_loss_name(llm)} is not finite {among(cut & uncut)}, first in row "
        f"{row_name(first)}, though their logprobs and advantages are finite"
    )
    if llm.loss in POLICY_LOSSES:
        return Explanation(cause, _built_in_loss_fix(llm))
    return Explanation(
        cause,
        "make llm.loss safe for such tokens: clamp what goes into each exp, log, sqrt and "
        "division, also in the branch of a torch.where that is not taken",
    )


def _large_token(
    llm: LLMConfig, turns: list[RecordedTurn], groups: list[Entry], token: Entry
) -> Explanation | None:
    """Explain the token with the largest share by its advantage, the loss, or its staleness."""
    advantage, derivative, row = abs(token["advantage"]), abs(token["derivative"]), row_name(token)
    group = next(group for group in groups if group["id"] == token["group"])
    if derivative > _LARGE * max(advantage, 1 if llm.kl_coef else 0):
        cause = (
            f"the derivative of {_loss_name(llm)} reaches {derivative:.3g} in row {row}, where the "
            f"advantage is only {token['advantage']:.3g}"
        )
        own_fix = "bound the factor that llm.loss puts on a token, as the built-in losses do"
        return Explanation(cause, _built_in_loss_fix(llm) if llm.loss in POLICY_LOSSES else own_fix)
    usual = min(median([abs(turn.advantage) for turn in turns if turn.advantage] or [1]), 1)
    if advantage > _LARGE * usual and llm.advantage != "grpo":
        rewards = [reward for reward in group["rewards"] if reward is not None]
        is_own = llm.advantage not in ADVANTAGES
        return Explanation(
            f"row {row} has an advantage of {token['advantage']:.3g}, from rewards between "
            f"{min(rewards):.3g} and {max(rewards):.3g}",
            f"bound {'what llm.advantage returns' if is_own else 'the reward'}, or set "
            "llm.advantage=grpo, which divides by each group's standard deviation",
        )
    if abs(token["logprob"] - token["sampler_logprob"]) > _FAR_LOGPROB:
        return Explanation(
            f"the largest token's probability is {math.exp(min(token['logprob'], 0)):.2g}, and was "
            f"{math.exp(token['sampler_logprob']):.2g} when it was sampled",
            "lower learner.lr" + (", or rollout.max_staleness" if group["staleness"] else ""),
        )
    return None


def _loss_name(llm: LLMConfig) -> str:
    with_kl = " with its KL penalty" if llm.kl_coef else ""
    return f"llm.loss ({str(llm.loss).removeprefix(OBJECT)}){with_kl}"


def _built_in_loss_fix(llm: LLMConfig) -> str:
    if llm.kl_coef and llm.old_logprobs == "sampler":
        return "set llm.old_logprobs=recomputed, whose KL penalty has a bounded derivative"
    return (
        "lower llm.kl_coef" if llm.kl_coef else "lower llm.max_importance_weight or llm.clip_high"
    )


def _precision_fix(llm: LLMConfig) -> str:
    lower = "lower learner.lr, and go on from a checkpoint of an earlier step"
    return lower if llm.dtype == "float32" else f"set llm.dtype=float32, or {lower}"
