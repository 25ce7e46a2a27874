"""Finding updates that go wrong: collapsed entropy, gradient spikes, and mismatched logprobs."""

import math
from statistics import fmean

from headrace.analysis.learning.finding import Finding
from headrace.analysis.learning.history import (
    CPU_BFLOAT16,
    ENTROPY,
    FRESH_GAP,
    REWARD,
    STALE_GAP,
    WITH_GRADIENT,
    Jump,
)
from headrace.analysis.learning.records import RunRecords, examples
from headrace.analysis.learning.series import Change, Steps, number

_COLLAPSED = 0.15  # of the entropy at the start
_SOLVED = 0.6  # of the completions are right
_STILL_EXPLORING = 0.3  # of the groups give a gradient
_HUGE_SPIKE = 30  # times the usual norm
# In nats a token. Rounding stays well under the first two.
_FLOAT32_GAP, _HALF_PRECISION_GAP, _STALE_GAP = 0.01, 0.1, 0.5


def lower_lr(run: RunRecords) -> str:
    return f"lower learner.lr (now {run.setting('learner.lr', 0.0):g})"


def lost_entropy(run: RunRecords) -> tuple[str, Change] | None:
    """Return the metric that shows that little entropy is left, and its change."""
    # A Gaussian's entropy passes zero while it still explores well, so its std is used instead.
    metric = "policy/std" if run.series("policy/std") else ENTROPY
    change = max((run.change(metric, count) for count in (1, 3)), key=lambda c: c.before)
    is_lost = run.has_settled and change.after < _COLLAPSED * change.before
    return (metric, change) if is_lost else None


def entropy_collapse(run: RunRecords) -> Finding | None:
    if not (lost := lost_entropy(run)) or _did_well(run):
        return None
    metric, change = lost
    series, samples = run.series(metric), run.samples(run.late)
    began = series.crossing(change.before / 2, upward=False)
    evidence = [f"{metric} went {change}", f"the reward went {run.change(REWARD)}"]
    if groups := run.groups(run.late):
        alike = fmean(len({sample.text for sample in group}) == 1 for group in groups)
        right = fmean(map(run.is_right, samples))
        evidence.append(f"in {alike:.0%} of groups all completions are the same")
        evidence.append(f"{right:.0%} of completions are right")
    explore = "llm.kl_coef, llm.clip_high or llm.temperature" if run.is_llm else "gym.entropy_coef"
    return Finding(
        "entropy_collapse",
        began,
        "entropy has collapsed, so the policy stopped exploring before it solved the task",
        f"{lower_lr(run)}, or raise {explore}, and train again from before step {began}",
        evidence + run.sudden_changes(began, [ENTROPY]),
        examples([sample for sample in samples if not run.is_right(sample)]),
    )


def _did_well(run: RunRecords) -> bool:
    """A policy is rightly sure of itself if it has solved its task, or is still improving."""
    if run.is_improving:
        return True
    if not (samples := run.samples(run.late)):  # an agent's best return is unknown
        return run.has_improved
    still_explores = run.series(WITH_GRADIENT).mean(run.late) >= _STILL_EXPLORING
    return (run.has_improved and still_explores) or fmean(map(run.is_right, samples)) >= _SOLVED


def gradient_spike(run: RunRecords) -> Finding | None:
    if not (spikes := [spike for spike in run.history.spikes if _matters(run, spike)]):
        return None
    first, step = spikes[0], spikes[0].step
    if math.isnan(first.value):
        summary = "the gradient was not finite, so an update was skipped"
    else:
        summary = (
            f"the gradient's norm was {number(first.value / first.usual)} times its usual size"
        )
    evidence = [] if math.isnan(first.value) else [describe_jump(first)]
    if later := [str(spike.step) for spike in spikes[1:]]:
        evidence.append(f"it happened again at step {', then '.join(later[:5])}")
    samples = run.samples(Steps(step, step))
    middle = fmean([sample.reward for sample in samples] or [0])
    outliers = sorted(samples, key=lambda sample: abs(sample.reward - middle))[-1:]
    look = f"look for an outlier in that step's {'rows' if run.algorithm == 'sft' else 'rewards'}"
    if (run.folder / "replay" / f"step-{step}").is_dir():
        look = f"run headrace replay on this run and step {step}, to see what carries the gradient"
    fix = f"{look}; if the data is sound, {lower_lr(run)}"
    if not run.setting("learner.max_grad_norm", 1.0):
        fix += ", and set learner.max_grad_norm=1"
    return Finding(
        "gradient_spike", step, summary, fix, evidence + run.rows_of(step), examples(outliers)
    )


def _matters(run: RunRecords, spike: Jump) -> bool:
    """Healthy runs have small spikes too, so one counts only if the reward then falls."""
    if not spike.value < _HUGE_SPIKE * spike.usual:
        return True
    before, after = Steps(spike.step - 10, spike.step - 1), Steps(spike.step + 1, spike.step + 10)
    change = run.series(REWARD).change(before, after)
    return change.fell() and change.size < -run.spread / 2


def describe_jump(jump: Jump) -> str:
    value, usual = number(jump.value), number(jump.usual)
    return f"{jump.metric} was {value} at step {jump.step}, against about {usual} before"


def sampler_mismatch(run: RunRecords) -> Finding | None:
    """Find logprobs that differ although the sampler and the learner have the same weights."""
    gaps = run.series(FRESH_GAP)
    on_gpu = any(run.setting(f"{role}.gpus_per_worker", 0) for role in ("rollout", "learner"))
    dtype = run.setting("llm.dtype", "float32")
    is_half = dtype == "bfloat16" or (
        dtype == "auto" and (on_gpu or CPU_BFLOAT16 in run.history.latest)
    )
    limit = _HALF_PRECISION_GAP if is_half else _FLOAT32_GAP
    gap = max((g for g in (gaps.mean(run.whole), gaps.mean(run.late)) if g > limit), default=None)
    if gap is None:
        return None
    began = gaps.crossing(limit, upward=True)
    fix = "take dropout and batch normalisation out of gym.model"
    if run.is_llm:
        fix = "take quantisation and sampling options out of llm.engine_args"
        fix += ", or set llm.dtype=float32" if is_half else ", or try the other llm.engine"
    return Finding(
        "sampler_mismatch",
        began,
        f"the sampler's and the learner's logprobs differ by {number(gap)} nats on equal weights",
        fix,
        [f"rounding explains at most {limit:g}; a larger gap biases every update"],
        examples(run.samples(Steps(began, began)))[:1],
    )


def stale_samples(run: RunRecords) -> Finding | None:
    """Find a learner that is so far ahead of its samples that it cannot use them."""
    gaps = run.series(STALE_GAP)
    if not (run.has_settled and (gap := gaps.mean(run.late)) > _STALE_GAP):
        return None
    staleness = run.setting("rollout.max_staleness", 1)
    return Finding(
        "sampler_mismatch",
        gaps.crossing(_STALE_GAP, upward=True),
        f"the sampler's and the learner's logprobs differ by {number(gap)} nats on stale groups",
        f"lower rollout.max_staleness (now {staleness}), or {lower_lr(run)}",
        [f"a gap above {_STALE_GAP:g} means that the groups come from a very different policy"],
    )
