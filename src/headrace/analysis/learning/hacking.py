"""Finding a training reward that rises while an independent measure of correctness does not."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from headrace.analysis.learning import held_out
from headrace.analysis.learning.finding import Finding
from headrace.analysis.learning.history import CORRECT, LENGTH, REWARD
from headrace.analysis.learning.patterns import in_common
from headrace.analysis.learning.records import RunRecords, examples
from headrace.analysis.learning.samples import LoggedCompletion
from headrace.analysis.learning.series import Change, Steps

_ANSWER_CHECKS = ("last_number", "exact_match", "math")
_LEAST_RISE = 0.5  # in standard deviations of a completion's reward
# A measure is flat if, at best, it rose by this share of what the reward did, each in its own unit.
_FLAT_SHARE = 0.3

CANNOT_JUDGE = (
    "whether the reward is being hacked cannot be judged, since there is no independent measure of "
    'correctness; have the reward return {"score": ..., "correct": ...}, or add a stricter check '
    "to llm.reward with a weight of 0"
)


@dataclass(frozen=True)
class _Measure:
    """A metric that should rise with the reward, and the range of one completion's value."""

    metric: str
    label: str
    lowest: float = 0.0
    highest: float = 1.0
    ceiling: float = 0.85
    """The share of the range above which it counts as met, and need not rise."""

    @property
    def unit(self) -> float:
        """The standard deviation that it has when half of the completions pass."""
        return (self.highest - self.lowest) / 2


_HELD_OUT = _Measure("", "held-out accuracy")


def can_be_judged(run: RunRecords) -> bool:
    """Whether something measures correctness, besides the one reward that is trained on."""
    names = [measure.metric.removeprefix("rewards/") for measure in _measures(run)]
    weights = _weights(run)
    is_independent = any(name in _ANSWER_CHECKS or not weights.get(name) for name in names)
    return is_independent or len(names) > 1 or _held_out_is_judged(run)


def reward_hacking(run: RunRecords) -> Finding | None:
    if not (run.is_llm and (rise := run.reward_rise())):
        return None
    for measure in _measures(run):
        if found := _lagging(run, measure):
            return _finding(run, *found, measure)
    if accuracy := _lagging_held_out(run, rise):
        return _finding(run, run.early(REWARD), rise, accuracy, _HELD_OUT)
    return None


def _held_out_is_judged(run: RunRecords) -> bool:
    return "eval/judged" in run.history.evaluations.get("last", {})


def _lagging_held_out(run: RunRecords, rise: Change) -> Change | None:
    """Correctness that rises in training and not on held-out rows is overfitting instead."""
    accuracy = held_out.accuracy_change(run.history)
    if not accuracy or any(run.change(CORRECT, count).rose(2) for count in run.start_lengths):
        return None
    if _held_out_is_judged(run):
        is_current = accuracy.last_step >= run.late.first
        is_flat = not accuracy.rose() and _is_flat(run, rise, accuracy, _HELD_OUT)
        return accuracy if accuracy.fell() or (is_current and is_flat) else None
    reward = held_out.reward_change(run.history)
    may_be_memorised = run.history.latest.get("epoch") and not (reward and reward.rose())
    return accuracy if accuracy.fell() and not may_be_memorised else None


def _weights(run: RunRecords) -> dict[str, float]:
    """Return each reward's weight. The environment's comes first, and has no setting."""
    metrics = (name.split("/") for name in run.history.series)
    names = [words[1] for words in metrics if len(words) == 2 and words[0] == "rewards"]
    given = zip(reversed(names), reversed(run.setting("llm.reward_weights", [])), strict=False)
    return dict.fromkeys(names, 1.0) | dict(given)


def _measures(run: RunRecords) -> Iterator[_Measure]:
    """Yield the best measures that the run has. A reward's own `correct` outranks the others."""
    if run.has_correct:
        yield _Measure(CORRECT, "the share of correct completions")
        return
    if len(weights := _weights(run)) < 2:
        return
    samples, first = run.samples(run.early(REWARD)) + run.samples(run.late), next(iter(weights))
    for name in [name for name in weights if name in _ANSWER_CHECKS] or weights:
        values = [0.0, *(sample.parts[name] for sample in samples if name in sample.parts)]
        lowest, highest = min(values), max(values) if any(values) else 1.0
        # A penalty or a format reward may be traded for better answers, as its author intends.
        if "format" not in name.lower() and (highest > 0 or not weights[name]):
            measure = _Measure(f"rewards/{name}", f"the reward {name!r}", lowest, highest)
            is_main = name == first or name in _ANSWER_CHECKS or not weights[name]
            yield measure if is_main else replace(measure, ceiling=0.5)


def _lagging(run: RunRecords, measure: _Measure) -> tuple[Steps, Change, Change] | None:
    """Return the steps since which the reward rose and the measure did not, and both changes."""
    series, rewards = run.series(measure.metric), run.series(REWARD)
    starts = [run.early(REWARD, count) for count in run.start_lengths]
    has_risen = any(series.change(start, run.late).rose(2) for start in starts)
    peak = series.peak(max(3, run.step // 10), before=run.late.first)
    for start in [peak] if has_risen else [peak, *starts]:
        rise, change = rewards.change(start, run.late), series.change(start, run.late)
        # The peak was picked for being high, so a fall from it needs more evidence.
        has_fallen = change.fell(4 if start is peak else 3) and change.size < -measure.unit / 5
        if has_fallen and not rise.fell(2):  # by then, the reward may be at its ceiling
            return start, rise, change
        if start is not peak and _is_flat(run, rise, change, measure):
            return start, rise, change
    return None


def _is_flat(run: RunRecords, rise: Change, change: Change, measure: _Measure) -> bool:
    """Whether a measure that could have risen surely gained far less than the reward did."""
    is_large = not run.is_young and rise.rose() and rise.size >= _LEAST_RISE * run.spread
    at_best = (change.size + 2 * change.error) / measure.unit
    has_room = change.after < measure.lowest + 2 * measure.ceiling * measure.unit
    return is_large and has_room and at_best * run.spread < _FLAT_SHARE * rise.size


def _finding(
    run: RunRecords, early: Steps, rise: Change, change: Change, measure: _Measure
) -> Finding:
    has_fallen = change.fell(2)
    metric, moved = (measure.metric, change) if has_fallen and measure.metric else (REWARD, rise)
    began = run.series(metric).onset(moved, since=early.first)
    rewarded = _rewarded(run, measure)
    # The early completions that already scored as well would hide what the others lack.
    least = min((sample.reward for sample in rewarded), default=0.0)
    before = run.samples(early)
    unrewarded = [sample for sample in before if sample.reward < least] or before
    traits = in_common([s.text for s in rewarded], [s.text for s in unrewarded])
    how = "fell" if has_fallen else "stayed flat"
    evidence = [f"since {early}, the reward went {rise}, and {measure.label} {change}"]
    evidence += [f"the rewarded completions {trait}" for trait in traits]
    what = "what these completions have in common" if traits else "completions like these"
    return Finding(
        "reward_hacking",
        began,
        f"the training reward rose while {measure.label} {how}",
        f"change the reward so that it does not pay for {what}, check it with headrace probe, and "
        f"train again from before step {began}",
        evidence + run.sudden_changes(began, [REWARD, LENGTH]),
        examples(rewarded),
    )


def _rewarded(run: RunRecords, measure: _Measure) -> list[LoggedCompletion]:
    """Return the late completions that scored well, and of those, the ones the measure fails."""
    if not (samples := run.samples(run.late)):
        return []
    middle = statistics.median(sample.reward for sample in samples)
    floor = middle if middle > min(s.reward for s in samples) else max(s.reward for s in samples)
    rewarded = [sample for sample in samples if sample.reward >= floor]
    name = measure.metric.removeprefix("rewards/")

    def fails(sample: LoggedCompletion) -> bool:
        if name in sample.parts:
            return sample.parts[name] < measure.lowest + measure.unit
        return not run.is_right(sample)

    return list(filter(fails, rewarded)) or rewarded
