"""Checking the user's data, reward and environment before a run, without loading torch."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from headrace.checks.check import Check, Checklist, plural
from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.config.mix import EPISODE_SETTINGS
from headrace.config.objects import listed
from headrace.config.root import overlaid
from headrace.config.rows import RowSource
from headrace.diagnose.failure import shorten
from headrace.llm.agents.dry_run import try_agent
from headrace.llm.agents.plan import AgentPlan, plan_agent
from headrace.llm.agents.types import AGENT
from headrace.llm.algorithms.grpo import load_advantage
from headrace.llm.data.agent_rows import stand_in_prompt
from headrace.llm.data.data_sets import is_data_set
from headrace.llm.data.dataset import Dataset
from headrace.llm.data.fields import answer_of
from headrace.llm.data.overlap import overlaps
from headrace.llm.data.reading import read_dataset
from headrace.llm.data.row_checks import Validator
from headrace.llm.data.rows import Keys
from headrace.llm.data.split import held_out_rows
from headrace.llm.dry_run import Schemas, try_episodes, try_reward
from headrace.llm.envs.server import EpisodePlan, plan_episodes
from headrace.llm.limits import valid_text
from headrace.llm.rewards.builtin import BUILTINS, ambiguous_number
from headrace.llm.rewards.judge_client import try_judge
from headrace.llm.rewards.loading import (
    ENV,
    RewardPlan,
    Sample,
    limited_rewards,
    own_limit,
    plan_rewards,
)
from headrace.llm.types import Row

_CHECKED_ROWS = 3
_PER_SOURCE = (
    *("prompt_key", "answer_key", "system_prompt", "reward", "reward_weights", "max_turns"),
    *("env_config", *EPISODE_SETTINGS),
)


@dataclass(frozen=True)
class ScoringSpec:
    """The run's rewards, and its environment, tools or agent, in a form to send to a worker."""

    rewards: RewardPlan
    episodes: EpisodePlan | None = None
    tools: Schemas = field(default_factory=list)
    """Those of `llm.tools`, or those that the agent offered the model in its preflight check."""
    agent: AgentPlan | None = None

    @property
    def has_turns(self) -> bool:
        return bool(self.episodes or self.agent)

    @property
    def reward_names(self) -> list[str]:
        names = list(self.rewards.specs)
        if self.agent:
            return [AGENT, *names]
        return [ENV, *names] if self.episodes and self.episodes.env else names


@dataclass(frozen=True)
class ValidatedInputs:
    """The user's data and scoring code, once they have passed their checks."""

    train: dict[str, Dataset]
    """By source, as in `Config.llm_sources`. It is empty if only `eval.data` is needed."""
    held_out: dict[str, Dataset]
    """The sets of `eval.data`, by name."""
    split: dict[str, NDArray[np.bool_]]
    """With `eval.holdout`, whether each row of each source is held out."""
    scoring: dict[str, ScoringSpec] = field(default_factory=dict)
    """By source. Sources that are scored alike share one, and so share their processes."""

    @functools.cached_property
    def overlaps(self) -> list[Check]:
        held_out = self.held_out.values()
        return [check for train in self.train.values() for check in overlaps(train, held_out)]


InputsFor = Callable[[bool], ValidatedInputs | None]
"""Returns the inputs, or None if they failed a check. Its argument asks for legacy data sets."""


def check_inputs(
    config: Config, checklist: Checklist, *, thorough: bool, resumes: bool
) -> InputsFor:
    """Check the data and the user's code now, unless that has to wait for the run's checkpoint.

    The checkpoint says whether the data sets are legacy ones. In a folder or on the hub, that
    decides the types that the reward is given, and so whether it passes its check.
    """
    read = functools.partial(_read_datasets, config, resumes)
    check = functools.partial(_check_inputs, config, checklist, read, thorough)
    sources = [llm.data for llm in config.llm_sources.values()]
    if any(map(is_data_set, [*sources, *config.eval.sources.values()])):
        return check
    inputs = check(False)

    def inputs_for(legacy: bool) -> ValidatedInputs | None:
        return replace(read(True), scoring=inputs.scoring) if inputs and legacy else inputs

    return inputs_for


def _check_inputs(
    config: Config,
    checklist: Checklist,
    read: Callable[[bool], ValidatedInputs],
    thorough: bool,
    legacy: bool,
) -> ValidatedInputs | None:
    data = None
    with checklist.attempt("data"):
        data = read(legacy)
        checklist.add([Check("data", "ok", _summary(data))])
    scoring = _check_sources(config, data or ValidatedInputs({}, {}, {}), checklist, thorough)
    return replace(data, scoring=scoring) if data and scoring else None


def _summary(data: ValidatedInputs) -> str:
    split = {name: int(is_held_out.sum()) for name, is_held_out in data.split.items()}
    counts = {name: len(rows) - split.get(name, 0) for name, rows in data.train.items()}
    summary = plural(sum(counts.values()), "training row")
    if any(counts):
        summary += f" ({', '.join(f'{count} of {name}' for name, count in counts.items())})"
    held_out = sum(map(len, data.held_out.values())) + sum(split.values())
    return summary + (f", and {held_out} held out" if held_out else "")


def check_on_worker(config: Config, llm: LLMConfig, checklist: Checklist) -> None:
    _check_sources(config, ValidatedInputs({}, {}, {}), checklist, thorough=False)
    if Path(llm.model).is_absolute() and not Path(llm.model, "config.json").is_file():
        fix = "put the model on a disk that every node mounts, or name one on the hub"
        checklist.add([Check("model", "fail", f"there is no model in {llm.model}", fix)])


def _check_sources(
    config: Config, data: ValidatedInputs, checklist: Checklist, thorough: bool
) -> dict[str, ScoringSpec] | None:
    """Check each way of scoring once, on rows of the sources that have it."""
    sources, alike = config.llm_sources, defaultdict[object, list[str]](list)
    for name, llm in sources.items():
        alike[_scoring_key(llm)].append(name)
    limited = [names for names in alike.values() if limited_rewards(sources[names[0]])]
    specs: dict[str, ScoringSpec] = {}
    for names in alike.values():
        llm, sets = sources[names[0]], config.held_out_sources.items()
        if limited and len(alike) > 1:  # the sources that the limit applies to divide it
            llm = llm.model_copy(update={"rate_limit": own_limit(llm)})
        held_out = [data.held_out[held] for held, of in sets if of in names and data.held_out]
        train = [data.train[name] for name in names if name in data.train]
        scored = held_out if llm.algorithm == "sft" and not data.split else train + held_out
        with checklist.about(f"in the source {' and '.join(names)}" if any(names) else None):
            spec = _check_scoring(
                config, llm, scored, held_out, len(limited) or 1, checklist, thorough
            )
        specs |= dict.fromkeys(names, spec) if spec else {}
    return specs if len(specs) == len(sources) else None


def _scoring_key(llm: LLMConfig) -> object:
    """Return what is equal for sources that are scored alike. Objects are compared by identity."""
    values = [listed(getattr(llm, name)) for name in _PER_SOURCE]
    plain = str | int | float
    return tuple(tuple(v if isinstance(v, plain) else id(v) for v in each) for each in values)


def _check_scoring(
    config: Config,
    llm: LLMConfig,
    datasets: list[Dataset],
    held_out: list[Dataset],
    sharing_the_limit: int,
    checklist: Checklist,
    thorough: bool,
) -> ScoringSpec | None:
    """`datasets` are those whose rows may be scored. The first gives the rows to try."""
    rows = [one[index] for one in datasets[:1] for index in range(min(len(one), _CHECKED_ROWS))]
    fields = {name for dataset in datasets for name in dataset.fields}
    sandboxed, scoring = config.rollout.reward_processes > 0, None
    with checklist.attempt("reward"):
        load_advantage(llm.advantage)
        workers = (max(config.rollout.workers, 1) + config.evaluators) * sharing_the_limit
        rewards = plan_rewards(llm, config.steps, for_other_processes=sandboxed, workers=workers)
        rewards = replace(rewards, fields=fields)
        samples = [_example_sample(n, row, llm) for n, row in enumerate(rows)]
        tried = [] if "reward" in checklist.skip else samples
        if rewards.specs.keys() - rewards.judges.keys():
            checklist.add([try_reward(rewards, tried, config, thorough=thorough)])
        checklist.add(try_judge(judge, tried[0]) for judge in rewards.judges.values() if tried)
        scoring = ScoringSpec(rewards)
    if not llm.has_turns:
        return scoring
    if llm.has_agent:
        with checklist.attempt("agent"):
            agent = plan_agent(llm, for_other_processes=sandboxed)
            row = rows[0] if rows and "agent" not in checklist.skip else None
            check, agent, tools = try_agent(agent, row, config.deadlines.start_s)
            checklist.add([check])
            return scoring and replace(scoring, agent=agent, tools=tools)
        return None
    with checklist.attempt("env"):
        episodes = plan_episodes(llm, for_other_processes=sandboxed)
        row = rows[0] if rows and "env" not in checklist.skip else None
        check, tools = try_episodes(episodes, row, config.deadlines.start_s)
        checklist.add([check])
        if config.eval.env_config and llm.env:
            arguments = overlaid(llm.env_config, config.eval.env_config)
            evaluated = llm.model_copy(update={"env_config": arguments})
            plan = plan_episodes(evaluated, for_other_processes=sandboxed)
            episodes = replace(episodes, for_evaluation=plan)
            row = held_out[0][0] if held_out and "env" not in checklist.skip else None
            check, _ = try_episodes(plan, row, config.deadlines.start_s)
            checklist.add([replace(check, found=f"with eval.env_config, {check.found}")])
        return scoring and ScoringSpec(scoring.rewards, episodes, tools)
    return None


def _read_datasets(config: Config, resumes: bool, legacy: bool) -> ValidatedInputs:
    assert config.llm is not None
    sources, share = config.llm_sources, config.eval.holdout

    def read(rows: RowSource, setting: str, llm: LLMConfig, *, trains: bool) -> Dataset:
        keys = Keys(llm.prompt_key, llm.answer_key, llm.needs_prompt)
        check = _answer_check(llm, resumes=resumes)
        if llm.algorithm == "sft":
            is_needed = trains or not llm.is_scored
            keys = Keys(*keys[:2], keys.needs_prompt or is_needed, llm.completion_key, is_needed)
            check = None if trains and not share else check
        return read_dataset(rows, setting, keys, check, legacy=legacy)

    held_out = {
        name: read(
            rows,
            f"eval.data.{name}" if config.set_names else "eval.data",
            sources[config.held_out_sources[name]],
            trains=False,
        )
        for name, rows in config.eval.sources.items()
    }
    train = {
        name: read(cast(RowSource, llm.data), f"llm.data.{name}".rstrip("."), llm, trains=True)
        for name, llm in config.llm.sources.items()
        if llm.data  # `headrace eval` needs no training rows
    }
    split = held_out_rows(train, share, config.eval.holdout_seed) if share else {}
    return ValidatedInputs(train, held_out, split)


def _answer_check(llm: LLMConfig, *, resumes: bool) -> Validator | None:
    """Return a function that says why the built-in rewards cannot use a row's answer.

    A resumed run cannot change its rows, and an earlier release accepted more of them.
    """
    used = {name: BUILTINS[name] for name in llm.rewards if name in list(BUILTINS)}

    def problem(answer: Any) -> str | None:
        for name, builtin in used.items():
            if builtin.expected(answer) is None:
                return f"{name} needs {builtin.needs} in {llm.answer_key!r}, not {answer!r:.60}"
            if name == "last_number" and not resumes and ambiguous_number(answer):
                shown = shorten(repr(answer), 80)
                return f"{name} would misread {shown}; write a plain decimal, or use math"
        return None

    return problem if used else None


def _example_sample(number: int, row: Row, llm: LLMConfig) -> Sample:
    """Make up a completion. The first is the row's answer, which a reward is likeliest to pay."""
    answer = valid_text(str(answer_of(row, llm.answer_key, 1)))
    text = [answer, "42", "The answer is 7."][number]
    prompt = row[llm.prompt_key] if llm.needs_prompt else stand_in_prompt(row, llm.prompt_key)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    reply = {"role": "assistant", "content": text}
    return Sample(text, row, [*messages, reply], "stop", list(range(number + 1, number + 5)))
