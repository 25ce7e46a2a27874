"""The held-out sets of a language model: their tasks, their answers and their metrics."""

import hashlib
import json
from collections.abc import Mapping, Sequence

from headrace.analysis.answers import Answer
from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.config.root import redaction
from headrace.core.schedule import Outcome
from headrace.core.types import Group, Metrics, Task
from headrace.diagnose.failure import RunError, shorten
from headrace.errors import InputError
from headrace.llm import metrics
from headrace.llm.accuracy import accuracy_metrics, graded, unscored
from headrace.llm.data.agent_rows import AgentRows
from headrace.llm.data.messages import shown
from headrace.llm.data.prompts import Prompts
from headrace.llm.early_stop import failed_rewards
from headrace.llm.limits import valid_text
from headrace.llm.tasks import Stream, TaskBuilder

_TOO_LONG = "the prompt is too long, and llm.skip_long_prompts left it out"
_PROMPT_CHARACTERS = 1000
_CONDITIONS = (
    *("prompt_key", "answer_key", "system_prompt", "chat_template_args"),
    *("max_new_tokens", "max_turns", "stop", "env_config"),
)


class HeldOut:
    """The sets of `eval.data`, by name. Its methods take groups in the order of `tasks`."""

    def __init__(
        self,
        config: Config,
        llm: LLMConfig,
        sets: Mapping[str, Prompts | AgentRows],
        builder: TaskBuilder,
        rewards: list[str],
    ) -> None:
        self._settings, self._llm, self._sets, self._builder = config.eval, llm, sets, builder
        sampled = llm.temperature if config.eval.samples > 1 else 0.0
        self._temperature = sampled if config.eval.temperature is None else config.eval.temperature
        self._rows = [
            (name, row) for name, prompts in sets.items() for row in prompts.rows.tolist()
        ]
        self._conditions = _conditions(config, self._temperature, rewards)
        self.notes = [
            f"the {skipped} skipped in {prompts.dataset.source} count as wrong, in eval/unscored"
            for prompts in sets.values()
            if (skipped := len(prompts.dataset) - len(prompts.rows))
        ]

    def tasks(self) -> list[Task]:
        """Every evaluation draws the same random numbers, so only the model changes the score."""
        if not self._sets:
            raise InputError("there are no held-out rows to evaluate; set eval.data")
        sampling, tasks = (self._settings.samples, self._temperature), []
        for name, row in self._rows:
            payload = self._builder.payload(self._sets[name], row, *sampling, (Stream.EVAL, row))
            label = f"{name} row" if self._settings.set_names else "held-out row"
            tasks.append(Task({label: row}, payload))
        return tasks

    def answers(self, groups: Sequence[Group]) -> list[Answer]:
        """Return a line for every row, including those that were too long to be given."""
        results = dict(zip(self._rows, graded(groups, self._settings.pass_reward), strict=True))
        return [
            self._answer(name, row, results.get((name, row)))
            for name, prompts in self._sets.items()
            for row in range(len(prompts.dataset))
        ]

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        """Return the metrics of all the sets together, and then those of each named set."""
        answers = self.answers(groups)
        has_failed = all(group.outcome is Outcome.FAILED for group in groups)
        if has_failed and not any(any(answer["scored"]) for answer in answers):
            raise RunError(failed_rewards(groups))
        found = _metrics(groups, answers, "eval/")
        for name in self._settings.set_names:
            own = [group for (of, _), group in zip(self._rows, groups, strict=True) if of == name]
            found |= _metrics(own, [a for a in answers if a["set"] == name], f"eval/{name}/")
        return found

    def _answer(self, name: str, index: int, result: Answer | None) -> Answer:
        row = self._sets[name].dataset[index]
        if result is None:
            prompt = row[self._llm.prompt_key]
            text = prompt if isinstance(prompt, str) else shown(prompt[-1])
            result = {"prompt": valid_text(shorten(text, _PROMPT_CHARACTERS))}
            result |= unscored(self._settings.samples, _TOO_LONG)
        key = hashlib.sha256(ascii((sorted(row.items()), self._conditions)).encode())
        return {"set": name, "row": index, **result, "key": key.hexdigest()[:16]}


def _conditions(config: Config, temperature: float, rewards: list[str]) -> str:
    """Describe the settings that change a row's result under the same weights, without secrets."""
    saved = redaction(config).settings
    values = [saved["llm"].get(name) for name in _CONDITIONS]
    values += [saved["eval"]["env_config"], config.eval.pass_reward, temperature, rewards]
    return json.dumps(values, sort_keys=True, default=str)


def _metrics(groups: Sequence[Group], answers: Sequence[Answer], prefix: str) -> Metrics:
    judged = sum(said is not None for group in groups for said in group.record.get("correct", ()))
    return {
        **accuracy_metrics(answers, prefix),
        **({f"{prefix}judged": judged} if judged else {}),
        **metrics.reward_metrics(groups, f"{prefix}reward_", f"{prefix}rewards/"),
        **metrics.length_metrics(groups, prefix),
    }
