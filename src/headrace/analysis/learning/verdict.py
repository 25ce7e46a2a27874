"""The learning verdict: the checks, in the order of their causes, and what to say if none fires."""

from collections.abc import Callable, Collection
from pathlib import Path

from headrace.analysis.learning import hacking, held_out, progress, signal, stability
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
}
CHECKS[progress.no_progress] = tuple(CHECKS)


def find(run: RunRecords, known: Collection[Check] = ()) -> dict[Check, Finding]:
    """Run the checks, except those whose findings are `known`."""
    found: dict[Check, Finding] = {}
    for check, causes in CHECKS.items():
        is_explained = any(other in found or other in known for other in (check, *causes))
        if run.step and not is_explained and (finding := check(run)):
            found[check] = finding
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
    if (evaluated and evaluated.rose()) or (rise and not accuracy):
        return LearningVerdict("learning", "this run is learning", evidence, caveats=caveats)
    title = "it is not clear yet whether this run is learning"
    if rise:
        title = "the training reward has risen, but held-out accuracy is still within its noise"
    return LearningVerdict("unclear", title, evidence, caveats=caveats)


def _evidence(
    run: RunRecords, findings: list[Finding], evaluated: held_out.HeldOutChange | None
) -> list[str]:
    lines = [evaluated.describe()] if evaluated else []
    rise, counts = run.reward_rise(), run.start_lengths
    count = next((count for count in counts if run.change(REWARD, count) == rise), counts[-1])
    labels = {REWARD: "the training reward", CORRECT: "the share of correct completions"}
    for metric, label in labels.items():
        if (change := run.change(metric, count)).error >= 0:
            noise = "beyond" if change.rose() or change.fell() else "within"
            when = f"{run.early(metric, count)}, and {run.late}"
            lines.append(f"{label} went {change} ({when}), which is {noise} its noise")
    is_reported = any(finding.kind == "gradient_spike" for finding in findings)
    spikes = [] if is_reported else run.history.spikes
    for jump in [*spikes[:1], *run.history.jumps[:2]]:
        lines.append("; ".join([stability.describe_jump(jump), *run.rows_of(jump.step)]))
    return lines


def _caveats(run: RunRecords, findings: list[Finding], *, is_evaluated: bool) -> list[str]:
    caveats = []
    if run.is_llm and not hacking.can_be_judged(run):
        caveats.append(hacking.CANNOT_JUDGE)
    if run.is_llm and not is_evaluated and not run.setting("eval.every", 0):
        caveats.append("nothing was measured on held-out rows; set eval.data and eval.every")
    if not findings and (lost := stability.lost_entropy(run)):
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
