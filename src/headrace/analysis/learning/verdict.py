"""The learning verdict: the checks, in the order of their causes, and what to say if none fires."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from headrace.analysis.learning import (
    hacking,
    held_out,
    imitation,
    ppo,
    progress,
    signal,
    stability,
)
from headrace.analysis.learning.finding import Finding, LearningVerdict
from headrace.analysis.learning.history import CORRECT, REWARD, History
from headrace.analysis.learning.records import RunRecords
from headrace.analysis.settings import read_settings

Check = Callable[[RunRecords], Finding | None]

# Each check, with the earlier ones whose findings would explain its own.
CHECKS: dict[Check, tuple[Check, ...]] = {
    stability.sampler_mismatch: (),
    hacking.reward_hacking: (),
    stability.gradient_spike: (),
    signal.no_reward: (),
    stability.entropy_collapse: (signal.no_reward,),
    progress.getting_worse: (stability.sampler_mismatch, hacking.reward_hacking),
    stability.stale_samples: (stability.sampler_mismatch, progress.getting_worse),
    signal.truncated: (),
    signal.too_hard_or_easy: (
        hacking.reward_hacking,
        stability.entropy_collapse,
        progress.getting_worse,
    ),
    progress.overfitting: (hacking.reward_hacking, progress.getting_worse),
    ppo.wrong_setting: (
        *(stability.sampler_mismatch, signal.no_reward),
        *(stability.entropy_collapse, progress.getting_worse),
    ),
    ppo.no_progress_in_a_game: (stability.sampler_mismatch, stability.entropy_collapse),
}
CHECKS[progress.no_progress] = tuple(CHECKS)
_IMITATION_CHECKS: dict[Check, tuple[Check, ...]] = {
    stability.sampler_mismatch: (),
    hacking.reward_hacking: (),
    stability.gradient_spike: (),
    imitation.diverging: (stability.sampler_mismatch,),
    stability.stale_samples: (stability.sampler_mismatch, imitation.diverging),
    signal.truncated: (),
    imitation.overfitting: (imitation.diverging,),
}
_IMITATION_CHECKS[imitation.no_progress] = tuple(_IMITATION_CHECKS)
# The checks whose metrics are also kept for each source of a mix.
_BY_SOURCE = (
    *(hacking.reward_hacking, progress.getting_worse, signal.truncated, signal.too_hard_or_easy),
    *(progress.overfitting, imitation.overfitting),
)

Found = tuple[Check, str]
"""A check, and the source that it was run on, which is "" for the whole run."""


def find(run: RunRecords, known: Collection[Found] = ()) -> dict[Found, Finding]:
    """Run the checks, except those whose findings are `known`.

    A source's finding takes the place of the same one for the whole run, as it says more.
    """
    found: dict[Found, Finding] = {}
    for check, causes in (CHECKS if run.algorithm == "grpo" else _IMITATION_CHECKS).items():
        parts = run.sources if check in _BY_SOURCE else {}
        for source, part in [*parts.items(), ("", run)]:
            earlier = {other for other, of in [*found, *known] if not source or of in (source, "")}
            if part.step and earlier.isdisjoint([check, *causes]) and (finding := check(part)):
                summary = (
                    f"in the source {source}, {finding.summary}" if source else finding.summary
                )
                found[check, source] = replace(finding, summary=summary)
    return found


def learning_verdict(history: History, folder: Path) -> LearningVerdict:
    """Judge the run in `folder`, whose metrics `history` has been given."""
    if not history.step:
        return LearningVerdict("unclear", "there is no learning verdict", ["no step was trained"])
    has_failed = (folder / "failure.json").exists()
    run = RunRecords(history, folder, read_settings(folder), has_failed=has_failed)
    findings = list(find(run).values())
    accuracy, reward = held_out.accuracy_change(history), held_out.reward_change(history)
    # A reward that never reaches `eval.pass_reward`, or always does, makes accuracy meaningless.
    if accuracy and accuracy.before == accuracy.after in (0, 1) and not hacking.can_be_judged(run):
        accuracy = None
    evaluated, rise = accuracy or reward, run.reward_rise()
    evidence = _evidence(run, findings, evaluated)
    caveats = _caveats(run, findings, is_evaluated=bool(evaluated))
    if findings:
        title = f"learning is going wrong: {findings[0].kind.replace('_', ' ')}"
        return LearningVerdict("problem", title, evidence, findings, caveats)
    is_imitating = run.algorithm != "grpo" and imitation.is_learning(run)
    if (evaluated and evaluated.rose()) or (rise and not accuracy) or is_imitating:
        return LearningVerdict("learning", "this run is learning", evidence, caveats=caveats)
    title = "it is not clear yet whether this run is learning"
    if rise:
        title = "the training reward has risen, but held-out accuracy is still within its noise"
    return LearningVerdict("unclear", title, evidence, caveats=caveats)


def _evidence(
    run: RunRecords, findings: list[Finding], evaluated: held_out.HeldOutChange | None
) -> list[str]:
    lines = [evaluated.describe()] if evaluated else []
    lines += imitation.evidence(run) if run.algorithm != "grpo" else []
    rise, counts = run.reward_rise(), run.start_lengths
    count = next((count for count in counts if run.change(REWARD, count) == rise), counts[-1])
    labels = {REWARD: "the training reward", CORRECT: "the share of correct completions"}
    for metric, label in labels.items():
        if (change := run.change(metric, count)).error >= 0:
            noise = "beyond" if change.rose() or change.fell() else "within"
            when = f"{run.early(metric, count)}, and {run.late}"
            lines.append(f"{label} went {change} ({when}), which is {noise} its noise")
    lines += filter(None, (_source_evidence(name, part) for name, part in run.sources.items()))
    is_reported = any(finding.kind == "gradient_spike" for finding in findings)
    spikes = [] if is_reported else run.history.spikes
    for jump in [*spikes[:1], *run.history.jumps[:2]]:
        lines.append("; ".join([stability.describe_jump(jump), *run.rows_of(jump.step)]))
    return lines


def _source_evidence(name: str, part: RunRecords) -> str | None:
    seen = [accuracy.describe()] if (accuracy := held_out.accuracy_change(part.history)) else []
    if part.algorithm != "grpo":
        seen += imitation.evidence(part)[:1]
    elif (change := part.reward_rise() or part.change(REWARD, part.start_lengths[-1])).error >= 0:
        noise = "beyond" if change.rose() or change.fell() else "within"
        seen.append(f"the reward went {change}, which is {noise} its noise")
    return f"in {name}, {', and '.join(seen)}" if seen else None


def _caveats(run: RunRecords, findings: list[Finding], *, is_evaluated: bool) -> list[str]:
    caveats = [] if findings else list(ppo.caveats(run))
    is_rewarded = run.algorithm == "grpo" or run.series(REWARD)
    if run.is_llm and is_rewarded and not hacking.can_be_judged(run):
        caveats.append(hacking.CANNOT_JUDGE)
    if run.is_llm and not is_evaluated and not run.setting("eval.every", 0):
        caveats.append("nothing was measured on held-out rows; set eval.data and eval.every")
    if run.algorithm == "grpo" and not findings and (lost := stability.lost_entropy(run)):
        caveats.append(
            f"{lost[0]} went {lost[1]}, so the policy hardly explores; unless the task is really "
            f"solved, {stability.lower_lr(run)}"
        )
    if not findings and (share := signal.few_gradients(run)) is not None:
        right, wrong = signal.ties(run)
        if len(right) > len(wrong):
            caveats.append(
                f"only {share:.0%} of groups still give a gradient, as the model now gets most "
                "rows right; stop here, or use harder rows"
            )
    return caveats
