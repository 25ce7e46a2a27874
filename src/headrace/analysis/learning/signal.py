"""Finding a task that gives too little to learn from: too hard, too easy, or cut off."""

from statistics import fmean

from headrace.analysis.intervals import wilson
from headrace.analysis.learning.finding import Finding
from headrace.analysis.learning.history import GROUPS, LENGTH, REWARD, SPREAD, TRUNCATION
from headrace.analysis.learning.history import WITH_GRADIENT as GRADIENTS
from headrace.analysis.learning.records import RunRecords, examples
from headrace.analysis.learning.samples import LoggedCompletion
from headrace.analysis.learning.series import Steps, number

# Few groups give a gradient if under the first share do, and surely under the second.
_FEW, _SURELY_FEW = 0.2, 0.35
_MUCH_TRUNCATION, _NEARLY_ALL = 0.3, 0.85
_RECENT_STEPS, _FEWEST_EPISODES = 10, 20


def truncated(run: RunRecords) -> Finding | None:
    rate = run.change(TRUNCATION, count=1)
    if not (run.has_settled and rate.after > _MUCH_TRUNCATION):
        return None
    # Many models learn to finish in time, if some of their completions already do.
    may_learn = run.is_young and rate.after < _NEARLY_ALL
    if may_learn or (run.has_improved and rate.after < rate.before / 2):
        return None
    samples = run.samples(run.late)
    cut, ended = ([s for s in samples if s.is_cut is wanted] for wanted in (True, False))
    if not (run.setting("llm.mask_truncated", False) or _costs_reward(run, cut, ended)):
        return None
    limit = run.setting("llm.max_new_tokens", 0)
    began = run.series(TRUNCATION).crossing(_MUCH_TRUNCATION, upward=True)
    evidence = [f"{rate.before:.0%} were cut off at the start"] if rate.before >= 0 else []
    if cut and ended:
        scores = (number(fmean(sample.reward for sample in part)) for part in (cut, ended))
        evidence.append("those that are cut off score {}, and the others {}".format(*scores))
    episodes = ", llm.max_turns or llm.max_episode_tokens" if _has_turns(run) else ""
    return Finding(
        "truncated",
        began,
        f"{rate.after:.0%} of completions are cut off before they end",
        f"raise llm.max_new_tokens (now {limit}){episodes}; headrace probe measures the length "
        "that they need. If they ramble, set llm.stop or llm.truncation_penalty",
        evidence + run.sudden_changes(began, [LENGTH]),
        examples(cut),
    )


def _has_turns(run: RunRecords) -> bool:
    return "completion/turns_mean" in run.history.latest


def _costs_reward(
    run: RunRecords, cut: list[LoggedCompletion], ended: list[LoggedCompletion]
) -> bool:
    """Whether the cut-off completions fail, and either score clearly worse or may be why."""
    if not cut or fmean(map(run.is_right, cut)) > 0.5:
        return False
    loss = fmean(s.reward for s in ended) - fmean(s.reward for s in cut) if ended else 0.0
    noise = 3 * (1 / len(cut) + 1 / (len(ended) or 1)) ** 0.5
    all_fail_alike = len({sample.reward for sample in cut}) == 1
    is_stuck = not (run.has_improved or run.is_young)
    return loss > run.spread * max(0.25, noise) or (loss >= 0 and (all_fail_alike or is_stuck))


def few_gradients(run: RunRecords) -> float | None:
    """Return the share of the recent groups that gave a gradient, if it is surely small."""
    for count in (max(run.step // 2, _RECENT_STEPS), _RECENT_STEPS) if run.is_llm else ():
        steps = Steps(max(run.step - count, 0) + 1, run.step)
        share, each = (run.series(name).mean(steps) for name in (GRADIENTS, GROUPS))
        groups = round(each * min(count, run.step)) if each > 0 else 0
        if share < _FEW and groups and wilson(share, groups)[1] < _SURELY_FEW:
            return share
    return None


def ties(run: RunRecords) -> tuple[list[LoggedCompletion], list[LoggedCompletion]]:
    """Return one completion of each late group with equal rewards: the right, and the wrong."""
    tied = [group[0] for group in run.groups(run.late) if len({s.reward for s in group}) == 1]
    return [s for s in tied if run.is_right(s)], [s for s in tied if not run.is_right(s)]


def too_hard_or_easy(run: RunRecords) -> Finding | None:
    if not run.has_settled or (share := few_gradients(run)) is None:
        return None
    right, wrong = ties(run)
    is_easy = len(right) > len(wrong)
    if not (right or wrong) or (_has_learnt_them(run) if is_easy else run.is_improving):
        return None
    began = run.series(GRADIENTS).crossing(_SURELY_FEW, upward=False)
    counts = f"{len(wrong)} were all wrong and {len(right)} all right"
    evidence = [f"of {len(run.groups(run.late))} groups from {run.late}, {counts}"]
    evidence += run.sudden_changes(began, [REWARD])
    few = f"only {share:.0%} of groups give a gradient" if share else "no group gives a gradient"
    if is_easy:
        summary = f"{few}, because the model already gets the prompts right"
        fix = "use harder rows; if these completions are not right, make the reward stricter"
        return Finding("too_easy", began, summary, fix, evidence, examples(right))
    summary = f"{few}, because the model gets most prompts wrong every time"
    fix = (
        "check that the reward accepts a right answer; if it does, add easier rows, give partial "
        "credit, warm the model up with llm.algorithm=sft, or raise llm.group_size"
    )
    return Finding("too_hard", began, summary, fix, evidence, examples(wrong))


def _has_learnt_them(run: RunRecords) -> bool:
    """Whether rows that are easy now were a fair test at the start."""
    was_easy = run.change(GRADIENTS).before < _SURELY_FEW
    first = run.samples(run.early(REWARD))
    was_easy = was_easy and 2 * sum(map(run.is_right, first)) > len(first)
    return bool(run.reward_rise(errors=2)) and not was_easy


def no_reward(run: RunRecords) -> Finding | None:
    """Find an agent whose episodes have all had the same return."""
    episodes = 0 if run.is_game else run.history.latest.get("episode/count", 0)
    if not ((run.has_had_time or run.has_ended) and episodes >= _FEWEST_EPISODES) or run.series(
        SPREAD
    ).mean(run.whole):
        return None
    return Finding(
        "too_hard",
        1,
        "every episode has had the same return, so no action has done better than another",
        "shape the reward, start episodes nearer the goal, or raise gym.entropy_coef to explore",
        [f"all {episodes:,.0f} episodes returned {number(run.history.latest.get(REWARD, 0))}"],
    )
