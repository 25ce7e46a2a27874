"""Finding a run that gets worse, memorises its rows, or goes nowhere."""

from headrace.analysis.learning import held_out
from headrace.analysis.learning.finding import Finding
from headrace.analysis.learning.history import (
    CORRECT,
    ENTROPY,
    GROUPS,
    LENGTH,
    REWARD,
    STALE_GAP,
    TRUNCATION,
    WITH_GRADIENT,
)
from headrace.analysis.learning.records import RunRecords, examples
from headrace.analysis.learning.series import Change, Steps, number
from headrace.analysis.learning.stability import lower_lr

_BY_CHANCE = 0.02
_HUGE_MOVE = 1.0  # nats, between one version of the policy and the next
_FLAT = 0.05  # the most that held-out accuracy may have gained, if it is to be called flat


def getting_worse(run: RunRecords) -> Finding | None:
    if not run.has_settled:
        return None
    fall, signs = _fall(run), [] if run.reward_rise(errors=1.5) else _signs_of_damage(run)
    if not (fall or signs):
        return None
    rewards = run.series(REWARD)
    evidence = [f"the reward went {run.change(REWARD, count=1)}"]
    if fall:
        start, change = fall
        began = rewards.onset(change, since=start.first)
        evidence = [f"the reward went {change} ({start}, and {run.late})"]
    else:
        began = min(step for step, _ in signs)
    steadier = "llm.kl_coef" if run.is_llm else "gym.target_kl"
    return Finding(
        "no_progress",
        began,
        "the updates are making the policy worse" if fall else "the updates are too large",
        f"{lower_lr(run)}, or set learner.warmup_steps or {steadier}, and train again from before "
        f"step {began}",
        [*evidence, *(sign for _, sign in signs), *run.sudden_changes(began, [REWARD, LENGTH])],
        examples([sample for sample in run.samples(run.late) if not run.is_right(sample)]),
    )


def _fall(run: RunRecords) -> tuple[Steps, Change] | None:
    """Find a fall from the start, or one from the peak that lost most of what had been gained."""
    rewards, least = run.series(REWARD), run.spread / 4
    for count in [1, *run.start_lengths]:
        if (change := run.change(REWARD, count)).fell(3.5) and change.size < -least:
            return run.early(REWARD, count), change
    peak = rewards.peak(max(3, run.step // 10), before=run.late.first)
    change, start = rewards.change(peak, run.late), rewards.mean(run.early(REWARD))
    has_lost_most = change.after < (start + change.before) / 2
    return (peak, change) if change.fell(4) and change.size < -2 * least and has_lost_most else None


def _signs_of_damage(run: RunRecords) -> list[tuple[int, str]]:
    """A reward that began near its floor cannot fall, so other metrics must show the damage."""
    signs = []
    if (accuracy := held_out.accuracy_change(run.history)) and accuracy.fell():
        signs.append((_left_the_start(run, accuracy.last_step), accuracy.describe()))
    entropy = run.change(ENTROPY, count=1)
    if run.is_llm and entropy.after > max(2.5 * entropy.before, entropy.before + 1):
        signs.append((run.series(ENTROPY).onset(entropy), f"{ENTROPY} went {entropy}"))
    cut = run.series(TRUNCATION).change(Steps(1, 1), Steps(2, 5))
    if cut.size > 0.5:  # lengths that the reward draws out grow far more slowly
        signs.append((2, f"in the first few steps, {TRUNCATION} went {cut}"))
    for metric in (STALE_GAP, "policy/approx_kl"):
        series = run.series(metric)
        if (move := series.mean(steps := series.peak(1, before=run.step + 1))) > _HUGE_MOVE:
            signs.append((steps.first, f"at {steps}, the policy had moved by {number(move)} nats"))
    return signs + _lost_every_gradient(run)


def _lost_every_gradient(run: RunRecords) -> list[tuple[int, str]]:
    """Find rewards that were earned only until the first updates, which chance does not explain."""
    shares = run.series(WITH_GRADIENT)
    for last in (1, 2, 3):
        early, rest = Steps(1, last), Steps(last + 1, run.step)
        if shares.mean(rest) == 0 and run.series(REWARD).change(early, rest).size < 0:
            groups = shares.mean(early) * run.series(GROUPS).mean(early) * last
            if (last / run.step) ** groups < _BY_CHANCE:
                return [
                    (last + 1, f"{groups:.0f} groups gave a gradient in {early}, and none since")
                ]
    return []


def _left_the_start(run: RunRecords, latest: int) -> int:
    """Estimate the step at which the policy changed, from its entropy."""
    return min(run.series(ENTROPY).onset(run.change(ENTROPY, count=1), since=2), latest)


def overfitting(run: RunRecords) -> Finding | None:
    history = run.history
    if not ((rise := run.reward_rise()) and (accuracy := held_out.accuracy_change(history))):
        return None
    # Accuracy that is stuck at either end, or beside a rising held-out reward, shows nothing.
    reward, epochs = held_out.reward_change(history), history.latest.get("epoch", 0)
    has_room = 0 < accuracy.after < 0.9 or run.has_correct
    is_flat = has_room and accuracy.highest < _FLAT + 0.1 * rise.size / (run.spread or 1)
    is_memorised = epochs >= 2 and is_flat and rise.size > run.spread
    is_current = accuracy.last_step >= run.late.first
    if not (accuracy.fell() or (is_memorised and is_current and not (reward and reward.rose()))):
        from_best = held_out.accuracy_change(history, since="best")
        if not (from_best and from_best.fell(3.5)):
            return None
        accuracy = from_best
    correct = [f"{CORRECT} went {run.change(CORRECT)}"] if run.has_correct else []
    passes = f"the training rows have been seen {epochs + 1:g} times" if epochs else None
    return Finding(
        "no_progress",
        max(accuracy.first_step, run.series(REWARD).onset(rise)),
        "the model improves on its training rows, and not on the held-out ones",
        "train on more rows that are like the held-out ones, check that the prompts do not give "
        "the answer away, and set checkpoint.best_metric=eval/accuracy to keep the best step",
        [f"the reward went {rise}", *correct, accuracy.describe(), *filter(None, [passes])],
    )


def no_progress(run: RunRecords) -> Finding | None:
    """Find a run that has had time to improve, and shows no sign of it."""
    if not run.has_had_time or run.has_improved:
        return None
    reward = run.change(REWARD, run.start_lengths[-1])
    if not reward.error >= 0:  # no episode has ended in time to be compared
        return None
    noise = number(2 * reward.error)
    evidence = [f"the reward went {reward}, which is within its noise of {noise}"]
    if evaluated := held_out.accuracy_change(run.history) or held_out.reward_change(run.history):
        evidence.append(evaluated.describe())
    changes = {name: run.change(name, count=3) for name in (ENTROPY, LENGTH)}
    moved = [
        n for n, c in changes.items() if (c.rose() or c.fell()) and abs(c.size) > abs(c.before) / 4
    ]
    shown = next(iter(moved), ENTROPY)
    lr, kl = run.setting("learner.lr", 0.0), run.series("policy/approx_kl").mean(run.whole)
    if run.reward_rise(errors=1 if moved else 1.5):  # it may be learning, under much noise
        return None
    if moved or kl > 0.002:
        evidence.append(f"the policy does change: {shown} went {changes[shown]}")
        batch = "llm.groups_per_step" if run.is_llm else "gym.batch_size"
        fix = (
            f"check that the reward favours better behaviour, then {lower_lr(run)} or raise {batch}"
        )
    else:
        evidence.append(f"the policy has hardly changed: {shown} went {changes[shown]}")
        fix = f"raise learner.lr (now {lr:g}), or train for more steps"
    summary = f"nothing has improved in {run.step:,} steps"
    return Finding("no_progress", 1, summary, fix, evidence, examples(run.samples(run.late)))
