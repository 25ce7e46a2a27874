"""PPO's usual failures, each with the setting that causes it.

Many runs show one of these signs and learn all the same. So a sign is a finding only if nothing has
improved, and is otherwise a note once the return has stopped rising.
"""

from collections.abc import Iterator

from headrace.analysis.learning import held_out
from headrace.analysis.learning.finding import Finding
from headrace.analysis.learning.history import ENTROPY, EXPLAINED, REWARD
from headrace.analysis.learning.records import RunRecords
from headrace.analysis.learning.series import number
from headrace.analysis.learning.stability import lower_lr

_LEAST_LR = 1e-5  # below it, the learning rate explains everything
_LARGE_OBSERVATION, _LARGE_VALUE_LOSS = 30, 300
_LITTLE_EXPLAINED = 0.1
_LARGE_KL, _OFTEN_CLIPPED = 0.1, 0.3
_NARROW_CLIP, _LARGE_BONUS, _SHORT_GAMMA = 0.05, 0.1, 0.9


def wrong_setting(run: RunRecords) -> Finding | None:
    if run.is_llm or not run.has_had_time or run.has_improved or run.is_game:
        return None
    return next(_signs(run), None)


def no_progress_in_a_game(run: RunRecords) -> Finding | None:
    """The return against itself says nothing, so only evaluations can judge self-play."""
    change = held_out.reward_change(run.history)
    is_fair = run.setting("eval.opponent", "random") == "random"
    if not (run.is_game and change and is_fair and run.has_had_time) or run.has_improved:
        return None
    if change.last_step < run.late.first or run.history.evaluations["last"]["eval/episodes"] < 100:
        return None
    fix = "raise gym.entropy_coef or gym.past_versions, so that the policy meets more positions"
    summary = f"play against a random opponent has not improved in {run.step:,} steps"
    return next(_signs(run), Finding("no_progress", 1, summary, fix, [change.describe()]))


def caveats(run: RunRecords) -> Iterator[str]:
    if run.is_llm:
        return
    if run.is_game and not held_out.reward_change(run.history):
        yield "the return of self-play cannot show progress; set eval.every and eval.episodes=1000"
    elif not run.history.latest.get("episode/count"):
        yield (
            "no episode has ended, so there is no return to judge; if none ever does, add "
            "gymnasium.wrappers.TimeLimit to gym.wrappers"
        )
    elif run.has_had_time and not (run.is_game or run.is_improving):
        for sign in _signs(run):
            yield f"{sign.summary} ({sign.evidence[0]}); unless the task is solved, {sign.fix}"


def _signs(run: RunRecords) -> Iterator[Finding]:
    if run.setting("learner.lr", 0.0) < _LEAST_LR:
        return
    for kind, signs in ("badly_scaled", _bad_scales(run)), ("no_progress", _bad_updates(run)):
        for summary, seen, fix in signs:
            reward = [f"the reward went {run.change(REWARD)}"] if run.series(REWARD) else []
            yield Finding(kind, 1, summary, fix, [seen, *reward])


def _bad_scales(run: RunRecords) -> Iterator[tuple[str, str, str]]:
    rms = _late(run, "policy/observation_rms")
    if rms > _LARGE_OBSERVATION and not run.setting("gym.model", ""):
        yield (
            "the observations are far from the scale of 1 that the network expects",
            f"one feature is about {number(rms)} in size",
            "set gym.normalize_observations=true",
        )
    loss, explained = _late(run, "policy/value_loss"), _late(run, EXPLAINED)
    is_unfitted = loss > _LARGE_VALUE_LOSS and explained < 5 * _LITTLE_EXPLAINED
    if is_unfitted and not run.setting("gym.normalize_rewards", False):
        yield (
            "the returns are too large for the value network to fit",
            f"policy/value_loss is {number(loss)}, and {EXPLAINED} is {explained:.2f}",
            "set gym.normalize_rewards=true",
        )


def _bad_updates(run: RunRecords) -> Iterator[tuple[str, str, str]]:
    kl, clipped = _late(run, "policy/approx_kl"), _late(run, "policy/clipfrac")
    clip, bonus = run.setting("gym.clip", 0.2), run.setting("gym.entropy_coef", 0.0)
    if kl > _LARGE_KL:
        yield (
            "the updates are too large",
            f"each step moves the policy by {number(kl)} nats; about 0.01 is usual",
            f"{lower_lr(run)} or {_now(run, 'gym.epochs')}, or set gym.target_kl=0.02",
        )
    if clip < _NARROW_CLIP and clipped > _OFTEN_CLIPPED:
        yield (
            "the clip stops the updates almost at once",
            f"policy/clipfrac is {clipped:.2f}",
            f"raise {_now(run, 'gym.clip')}; 0.2 is usual",
        )
    updates = _late(run, "policy/updates")
    if run.setting("gym.target_kl", 0.0) and updates < min(2, run.setting("gym.epochs", 1)):
        yield (
            "the limit on the KL divergence ends most steps after one update",
            f"policy/updates is {updates:.1f}",
            f"raise {_now(run, 'gym.target_kl')}, or {lower_lr(run)}",
        )
    entropy, std = run.change(ENTROPY), run.change("policy/std")
    is_random = bonus >= _LARGE_BONUS and entropy.after > 0.9 * entropy.before
    if is_random or (bonus and std.after > 1.5 * std.before):
        yield (
            "the entropy bonus keeps the policy random",
            f"policy/std went {std}" if run.series("policy/std") else f"{ENTROPY} went {entropy}",
            f"lower {_now(run, 'gym.entropy_coef')}; 0 to 0.01 is usual",
        )
    gamma, length = run.setting("gym.gamma", 0.99), _late(run, "episode/length_mean")
    if gamma < _SHORT_GAMMA and length * (1 - gamma) > 3:
        yield (
            "the discount hides all but the next few rewards",
            f"it looks about {1 / (1 - gamma):.0f} ahead, in episodes of {length:,.0f} steps",
            f"raise {_now(run, 'gym.gamma')}; 0.99 is usual",
        )
    explained = _late(run, EXPLAINED)
    if explained < _LITTLE_EXPLAINED and length > 2 and not run.has_improved and not run.is_game:
        memory = "; if an observation does not show the whole state, set gym.recurrent=lstm"
        yield (
            "the value network predicts almost nothing, so the advantages are mostly noise",
            f"{EXPLAINED} is {explained:.2f}",
            f"raise {_now(run, 'gym.value_coef')} or {_now(run, 'gym.batch_size')}"
            + ("" if run.setting("gym.recurrent", "") else memory),
        )


def _late(run: RunRecords, metric: str) -> float:
    return run.series(metric).mean(run.late)


def _now(run: RunRecords, setting: str) -> str:
    return f"{setting} (now {run.setting(setting, 0.0):g})"
