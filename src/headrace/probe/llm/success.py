"""How often the model is right before training, and how many of its groups give a gradient."""

from statistics import fmean

from headrace.analysis.intervals import pass_at, wilson
from headrace.analysis.learning.finding import Finding
from headrace.checks.check import plural
from headrace.config.llm import LLMConfig
from headrace.core.schedule import Outcome
from headrace.probe.llm.sampling import Sampled
from headrace.probe.report import ProbeReport, quoted, share_and_interval

_FEW_GRADIENTS = 0.1
_SURELY_FEW = 0.25  # for a finding, the share's interval must also end below this
_NEARLY_ALWAYS = 0.95


def report_success(report: ProbeReport, sampled: Sampled, llm: LLMConfig) -> None:
    groups, k = sampled.groups, llm.group_size
    rows = len({sampled.tasks[group.id].about["row"] for group in groups})
    text = f"{plural(len(groups), 'group')} of {k}, on {plural(rows, 'row')}"
    text += f", at temperature {llm.temperature:g}"
    report.add("sampled", text, groups=len(groups), rows=rows, group_size=k)
    if not llm.is_scored:
        return
    right = [sum(map(sampled.is_correct, group.payload)) for group in groups]
    for tries in (1, k):
        text, values = share_and_interval(fmean(pass_at(tries, k, n) for n in right), len(groups))
        report.add(f"pass@{tries}", text, **{f"pass@{tries}": values})
    if llm.algorithm != "grpo":  # then every group gives a gradient
        return
    share = len(sampled.with_gradient) / len(groups)
    text, values = share_and_interval(share, len(groups))
    report.add("gradient", f"{text} of the groups give one", groups_with_gradient=values)

    evidence = [
        f"{len(sampled.with_gradient)} of {len(groups)} groups gave a gradient; in "
        f"{right.count(0)} no completion was correct, and in {right.count(k)} all were"
    ]
    is_stated = any("correct" in group.record for group in groups)
    if is_stated and sampled.pass_rate >= _NEARLY_ALWAYS:
        report.findings.append(_too_easy(sampled, evidence))
    elif share >= _FEW_GRADIENTS:
        if not is_stated and sampled.pass_rate in (0, 1):
            report.notes.append(
                f"the reward varies, but {'every' if sampled.pass_rate else 'no'} completion got "
                f"eval.pass_reward={sampled.pass_reward:g}; if that is not what a right answer "
                'earns, change it, or have the reward return "correct"'
            )
    elif wilson(share, len(groups))[1] < _SURELY_FEW:
        report.findings.append(_why_no_gradient(sampled, evidence, llm))
    else:
        report.doubt = f"{evidence[0]}; that is too few to judge, so probe on a faster machine"


def _why_no_gradient(sampled: Sampled, evidence: list[str], llm: LLMConfig) -> Finding:
    flat = [group for group in sampled.groups if group.outcome is Outcome.ZERO_VARIANCE]
    if sampled.pass_rate > 0.5:
        return _too_easy(sampled, evidence)
    summary = "hardly any group gives a gradient, because its completions all score the same"
    fix = (
        "check that the reward accepts a right answer; if it does, warm the model up on "
        "demonstrations with llm.algorithm=sft (docs/sft.md), or use easier rows, a stronger "
        "model, a reward with partial credit or a larger llm.group_size"
    )
    if all(len({episode.last_text for episode in group.payload}) == 1 for group in flat):
        fix = (
            "a group's completions are identical, so raise llm.temperature, llm.top_p or llm.top_k"
        )
    elif llm.mask_truncated and any(len(set(group.rewards) - {None}) > 1 for group in flat):
        summary = "hardly any group gives a gradient, because cut-off completions are masked"
        fix = "raise llm.max_new_tokens, or set llm.mask_truncated=false"
    return Finding("too_hard", 0, summary, fix, evidence, _example(sampled, correct=False))


def _too_easy(sampled: Sampled, evidence: list[str]) -> Finding:
    summary = f"the model is already right {sampled.pass_rate:.0%} of the time"
    fix = "check that the reward refuses a wrong answer; if it does, use harder rows"
    return Finding("too_easy", 0, summary, fix, evidence, _example(sampled, correct=True))


def _example(sampled: Sampled, *, correct: bool) -> list[str]:
    return [
        f"row {sampled.tasks[group.id].about['row']}: {quoted(t.last_text)} scored {t.reward:g}"
        for group in sampled.groups
        for t in group.payload
        if t.reward is not None and sampled.is_correct(t) == correct
    ][:1]
