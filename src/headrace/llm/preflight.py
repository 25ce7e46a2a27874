"""Checking the user's data, reward and environment before a run, without loading torch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headrace.checks.check import Check, Checklist, plural
from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.diagnose.failure import shorten
from headrace.llm.agents.dry_run import try_agent
from headrace.llm.agents.plan import AgentPlan, plan_agent
from headrace.llm.agents.types import AGENT
from headrace.llm.algorithms.grpo import load_advantage
from headrace.llm.data.agent_rows import stand_in_prompt
from headrace.llm.data.data_sets import is_data_set
from headrace.llm.data.dataset import Dataset, Validator, read_dataset
from headrace.llm.data.overlap import overlaps
from headrace.llm.data.rows import Keys
from headrace.llm.dry_run import Schemas, try_episodes, try_reward
from headrace.llm.envs.server import EpisodePlan, plan_episodes
from headrace.llm.limits import valid_text
from headrace.llm.rewards.builtin import BUILTINS, ambiguous_number
from headrace.llm.rewards.judge_client import try_judge
from headrace.llm.rewards.loading import ENV, RewardPlan, Sample, plan_rewards
from headrace.llm.types import Row

_CHECKED_ROWS = 3
_Datasets = tuple[Dataset, dict[str, Dataset]]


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

    train: Dataset
    held_out: dict[str, Dataset]
    """The sets of `eval.data`, by name."""
    scoring: ScoringSpec

    @functools.cached_property
    def overlaps(self) -> list[Check]:
        return list(overlaps(self.train, self.held_out.values()))


InputsFor = Callable[[bool], ValidatedInputs | None]
"""Returns the inputs, or None if they failed a check. Its argument asks for legacy data sets."""


def check_inputs(
    config: Config, llm: LLMConfig, checklist: Checklist, *, thorough: bool, resumes: bool
) -> InputsFor:
    """Check the data and the user's code now, unless that has to wait for the run's checkpoint.

    The checkpoint says whether the data sets are legacy ones. In a folder or on the hub, that
    decides the types that the reward is given, and so whether it passes its check.
    """
    read = functools.partial(_read_datasets, config, llm, _answer_check(llm, resumes=resumes))
    check = functools.partial(_check_inputs, config, llm, checklist, read, thorough)
    if any(map(is_data_set, [llm.data, *config.eval.sources.values()])):
        return check
    inputs = check(False)

    def inputs_for(legacy: bool) -> ValidatedInputs | None:
        if inputs and legacy:
            return ValidatedInputs(*read(True), inputs.scoring)
        return inputs

    return inputs_for


def _check_inputs(
    config: Config,
    llm: LLMConfig,
    checklist: Checklist,
    read: Callable[[bool], _Datasets],
    thorough: bool,
    legacy: bool,
) -> ValidatedInputs | None:
    train = None
    held_out: dict[str, Dataset] = {}
    with checklist.attempt("data"):
        train, held_out = read(legacy)
        summary = plural(len(train), "training row")
        summary += f", and {sum(map(len, held_out.values()))} held out" if held_out else ""
        checklist.add([Check("data", "ok", summary)])
    rows = [train[index] for index in range(min(len(train), _CHECKED_ROWS))] if train else []
    fields = {name for dataset in (train, *held_out.values()) if dataset for name in dataset.fields}
    example = next((dataset[0] for dataset in held_out.values()), None)
    scoring = _check_scoring(config, llm, rows, example, fields, checklist, thorough)
    return ValidatedInputs(train, held_out, scoring) if train and scoring else None


def check_on_worker(config: Config, llm: LLMConfig, checklist: Checklist) -> None:
    _check_scoring(config, llm, [], None, set(), checklist, thorough=False)
    if Path(llm.model).is_absolute() and not Path(llm.model, "config.json").is_file():
        fix = "put the model on a disk that every node mounts, or name one on the hub"
        checklist.add([Check("model", "fail", f"there is no model in {llm.model}", fix)])


def _check_scoring(
    config: Config,
    llm: LLMConfig,
    rows: list[Row],
    held_out: Row | None,
    fields: set[str],
    checklist: Checklist,
    thorough: bool,
) -> ScoringSpec | None:
    sandboxed, scoring = config.rollout.reward_processes > 0, None
    with checklist.attempt("reward"):
        load_advantage(llm.advantage)
        workers = max(config.rollout.workers, 1) + config.evaluators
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
        if config.eval.env_config:
            evaluated = llm.model_copy(update={"env_config": config.eval_env_config})
            plan = plan_episodes(evaluated, for_other_processes=sandboxed)
            episodes = replace(episodes, for_evaluation=plan)
            row = held_out if "env" not in checklist.skip else None
            check, _ = try_episodes(plan, row, config.deadlines.start_s)
            checklist.add([replace(check, found=f"with eval.env_config, {check.found}")])
        return scoring and ScoringSpec(scoring.rewards, episodes, tools)
    return None


def _read_datasets(
    config: Config, llm: LLMConfig, check: Validator | None, legacy: bool
) -> _Datasets:
    keys = Keys(llm.prompt_key, llm.answer_key, llm.needs_prompt)
    read = functools.partial(read_dataset, keys=keys, check=check, legacy=legacy)
    held_out = {
        name: read(source, f"eval.data.{name}" if config.eval.set_names else "eval.data")
        for name, source in config.eval.sources.items()
    }
    if held_out and not llm.data:  # `headrace eval` needs no training rows
        return next(iter(held_out.values())), held_out
    return read(llm.data, "llm.data"), held_out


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
    answer = valid_text(str(row.get(llm.answer_key, 1)))
    text = [answer, "42", "The answer is 7."][number]
    prompt = row[llm.prompt_key] if llm.needs_prompt else stand_in_prompt(row, llm.prompt_key)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    reply = {"role": "assistant", "content": text}
    return Sample(text, row, [*messages, reply], "stop", list(range(number + 1, number + 5)))
