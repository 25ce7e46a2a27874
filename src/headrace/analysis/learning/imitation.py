"""Judging SFT and distillation, which learn by lowering a loss and not by raising a reward."""

from headrace.analysis.learning.finding import Finding
from headrace.analysis.learning.history import HELD_OUT_LOSS, LOSS, TEACHER_KL
from headrace.analysis.learning.records import RunRecords
from headrace.analysis.learning.series import Change, number
from headrace.analysis.learning.stability import lower_lr

_CLEARLY = 0.05  # of the loss
_SLIGHTLY = 0.01


def loss_name(run: RunRecords) -> str:
    return "the KL from the teacher" if run.series(TEACHER_KL) else "the training loss"


def training_loss(run: RunRecords) -> Change:
    """Return the clearest change since the start. A loss may make most of its fall in one step."""
    metric = TEACHER_KL if run.series(TEACHER_KL) else LOSS
    changes = [run.change(metric, count) for count in (1, *run.start_lengths)]
    return next((change for change in changes if change.fell()), changes[1])


def held_out_loss(run: RunRecords, since: str = "first") -> tuple[Change, str] | None:
    """Return the change from the `first` or the `best` evaluation to the last, and its wording.

    Every evaluation has the same rows, so a change counts once it is a set share of the loss.
    """
    before, after = (run.history.losses.get(which) for which in (since, "last"))
    if not (before and after) or before is after:
        return None
    start, end = before[HELD_OUT_LOSS], after[HELD_OUT_LOSS]
    change = Change(start, end, _CLEARLY * abs(start) / 3)
    steps = f"between steps {before['step']:.0f} and {after['step']:.0f}"
    return change, f"held-out loss went {change} {steps}"


def is_learning(run: RunRecords) -> bool:
    if held_out := held_out_loss(run):
        return held_out[0].size < -_SLIGHTLY * abs(held_out[0].before)
    return training_loss(run).fell()


def evidence(run: RunRecords) -> list[str]:
    lines = [held_out[1]] if (held_out := held_out_loss(run)) else []
    if (change := training_loss(run)).error >= 0:
        noise = "beyond" if change.rose() or change.fell() else "within"
        lines.append(f"{loss_name(run)} went {change} (by {run.late}), which is {noise} its noise")
    return lines


def diverging(run: RunRecords) -> Finding | None:
    change = training_loss(run)
    if not (run.has_settled and change.rose() and change.size > _CLEARLY * abs(change.before)):
        return None
    began = run.series(TEACHER_KL if run.series(TEACHER_KL) else LOSS).onset(change)
    fix = f"{lower_lr(run)}, or set learner.warmup_steps, and train again from before step {began}"
    return Finding("no_progress", began, f"{loss_name(run)} is rising", fix, evidence(run))


def overfitting(run: RunRecords) -> Finding | None:
    """A loss near zero moves by large shares, so a rise must also matter beside its start."""
    if run.algorithm != "sft" or not (found := held_out_loss(run, since="best")):
        return None
    start, best = (run.history.losses[which] for which in ("first", "best"))
    if not (found[0].rose() and found[0].size > _SLIGHTLY * start[HELD_OUT_LOSS]):
        return None
    passes = run.history.latest.get("epoch", 0) + 1
    seen = [found[1], *evidence(run)[1:], f"the training rows are in their epoch {passes:g}"]
    if best is start:
        summary = "held-out loss is higher than before training"
        fix = f"check that the held-out rows are like the training rows, and {lower_lr(run)}"
    else:
        summary = "the model is memorising its rows: held-out loss has begun to rise"
        fix = f"stop near step {best['step']:.0f}, set checkpoint.keep_best=true, or add rows"
    return Finding("no_progress", max(int(best["step"]), 1), summary, fix, seen)


def no_progress(run: RunRecords) -> Finding | None:
    change = training_loss(run)
    if not run.has_had_time or is_learning(run) or run.has_improved or not change.error >= 0:
        return None
    if not held_out_loss(run) and change.fell(1):  # it may be learning, under much noise
        return None
    fix = f"raise learner.lr (now {run.setting('learner.lr', 0.0):g}), or train for more steps"
    if abs(change.before) < _SLIGHTLY:
        source = "teacher" if run.algorithm == "distill" else "demonstrations"
        fix = f"check that the {source} can teach the model anything, as it was only "
        fix += f"{number(change.before)} at the start"
    summary = f"{loss_name(run)} has not fallen in {run.step:,} steps"
    return Finding("no_progress", 1, summary, fix, evidence(run))
