"""How many completions are cut off, and how long they become if they are left to run on."""

from dataclasses import dataclass
from statistics import fmean, median

from headrace.analysis.intervals import wilson
from headrace.analysis.learning.finding import Finding
from headrace.config.llm import LLMConfig
from headrace.core import clock
from headrace.core.types import Group
from headrace.errors import InputError
from headrace.llm.engines.protocol import Engine
from headrace.llm.types import Request, Trajectory, Turn
from headrace.log import ignoring
from headrace.probe.llm.sampling import Sampled
from headrace.probe.llm.scoring import Scorer
from headrace.probe.report import ProbeReport, progress, quoted

_FOLLOWED = 16
_MULTIPLE, _LEAST_LIMIT = 4, 256
_LEAST_S = 30
_MANY, _MOST, _NEARLY_ALL = 0.25, 0.5, 0.85  # shares of the episodes that are cut off
_OFTEN_RIGHT = 0.2


@dataclass
class Continued:
    """A completion that reached `llm.max_new_tokens`, and what the model went on to write."""

    group: Group
    episode: Trajectory
    tokens: list[int]
    has_ended: bool = False
    is_out_of_time: bool = False


def extra_tokens(llm: LLMConfig) -> int:
    return max(_MULTIPLE * llm.max_new_tokens, _LEAST_LIMIT) - llm.max_new_tokens


def run_on(engine: Engine, sampled: Sampled, llm: LLMConfig, longest: int) -> list[Continued]:
    """Continue some cut-off completions, from as many rows as there are, for a limited time."""
    cut = [
        (group, episode, turn)
        for index in range(llm.group_size)
        for group in sampled.groups
        if (turn := _cut_turn(episode := group.payload[index], llm))
    ]
    continued: dict[int, Continued] = {}
    for number, (group, episode, turn) in enumerate(cut[:_FOLLOWED], start=1):
        prompt = turn.context + turn.completion.tokens
        if (room := min(extra_tokens(llm), longest - len(prompt))) > 0:
            seed = (*sampled.tasks[group.id].payload.request.seed, 0, 0, number)
            request = Request(prompt, 1, room, llm.temperature, seed, llm.top_p, llm.top_k)
            with ignoring(InputError, because="a completion may outgrow the engine's cache"):
                engine.submit(-number, request)  # the rollout worker's own ids count up from 0
                tokens = list(turn.completion.tokens)
                continued[-number] = Continued(group, episode, tokens, is_out_of_time=True)
    if continued:
        progress(f"letting {len(continued)} cut-off completions run on")
    deadline = clock.now() + max(_LEAST_S, 2 * sampled.batch_seconds)
    while engine.busy and clock.now() < deadline:
        for request_id, _, completion in engine.step():
            one = continued[request_id]
            one.tokens += completion.tokens
            one.has_ended, one.is_out_of_time = completion.finish_reason == "stop", False
    return list(continued.values())


def report_truncation(
    report: ProbeReport,
    sampled: Sampled,
    continued: list[Continued],
    scorer: Scorer,
    llm: LLMConfig,
) -> None:
    episodes = sampled.episodes
    lengths = [episode.length for episode in episodes]
    text = f"{fmean(lengths):.0f} tokens on average, and {max(lengths)} at most"
    found = {"mean": fmean(lengths), "max": max(lengths)}
    if llm.has_turns:
        found["turns_mean"] = fmean(len(episode.turns) for episode in episodes)
        text += f"; {found['turns_mean']:.1f} turns on average"
    report.add("length", text, length=found)

    cut = [episode for episode in episodes if episode.finish_reason == "length"]
    by_turn = sum(_cut_turn(episode, llm) is not None for episode in cut) / len(episodes)
    share = len(cut) / len(episodes)
    lines = [f"{by_turn:.1%} were cut off at llm.max_new_tokens={llm.max_new_tokens}"]
    ended = [len(one.tokens) for one in continued if one.has_ended]
    enough = None
    fix = "raise llm.max_new_tokens, ask for short answers in the prompt, or set llm.stop"
    if continued:
        lines.append(_how_they_ended(continued, ended))
        if ended and (left := by_turn * (1 - len(ended) / len(continued))) < by_turn / 2:
            enough = max(ended)
            lines.append(f"llm.max_new_tokens={enough} would leave about {left:.0%} cut off")
            fix = f"set llm.max_new_tokens={enough}"
    if share > by_turn:
        lines.append(
            f"{share - by_turn:.1%} ran out of llm.max_episode_tokens={llm.max_episode_tokens} "
            "or of llm.episode_timeout_s"
        )
        if llm.has_agent:
            lines[-1] += f", or met llm.max_turns={llm.max_turns} or the agent's own max_tokens"
        limit = "whichever limit they meet" if llm.has_agent else "llm.max_episode_tokens"
        fix = f"raise {limit}, or shorten the replies" if 2 * by_turn < share else fix
    found = {"rate": share, "continued": len(continued), "ended": len(ended)}
    report.add("truncation", "\n".join(lines), truncation=found | {"enough_tokens": enough})
    if share < _MANY or not llm.is_scored:
        return

    right_as_cut = fmean(map(sampled.is_correct, cut))
    # A limit may be meant to end the answer, as for a single letter.
    is_harmful = wilson(share, len(episodes))[0] >= _NEARLY_ALL and right_as_cut < _OFTEN_RIGHT
    is_starved = any(finding.kind == "too_hard" for finding in report.findings)
    is_harmful |= share >= _MOST and (is_starved or llm.mask_truncated)
    whole = [(c.group, scorer.text(c.tokens)) for c in continued if c.has_ended]
    is_first = True  # since it may be the cause of the other findings
    if not llm.has_turns and (scored := scorer.score(whole)):
        right = fmean(map(sampled.is_correct, scored))
        is_first = bool(right) or len(scored) < _FOLLOWED // 2
        is_harmful |= wilson(right, len(scored))[0] > right_as_cut + _OFTEN_RIGHT
        lines.append(
            f"{right_as_cut:.0%} were right as cut off, and {right:.0%} of those that ended"
        )
    if is_harmful:
        summary = f"{share:.0%} of the completions are cut off before they end"
        example = quoted(cut[0].last_text)
        finding = Finding("truncated", 0, summary, fix, lines, [example])
        report.findings.insert(0 if is_first else len(report.findings), finding)
    elif share >= _MOST:
        report.notes.append(
            "most completions are cut off, but the probe saw no sign that this hides right answers"
        )


def _how_they_ended(continued: list[Continued], ended: list[int]) -> str:
    text = f"of {len(continued)} that were left to run on, {len(ended)} ended"
    if ended:
        text += f", after a median of {median(ended):.0f} tokens"
    if going := [len(c.tokens) for c in continued if not (c.has_ended or c.is_out_of_time)]:
        text += f"; {len(going)} still had not after {min(going)} tokens"
    if late := sum(one.is_out_of_time for one in continued):
        text += f"; {late} had not when the probe's time for them ran out"
    return text


def _cut_turn(episode: Trajectory, llm: LLMConfig) -> Turn | None:
    """Return the first turn that `llm.max_new_tokens` cut off, and not the episode's own limit."""
    cut = (turn for turn in episode.turns if turn.completion.finish_reason == "length")
    return next((turn for turn in cut if len(turn.completion.tokens) == llm.max_new_tokens), None)
