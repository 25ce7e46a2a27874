"""The held-out sets of a language model: their tasks, their answers and their metrics."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from headrace.analysis.answers import Answer
from headrace.config import Config
from headrace.config.root import redaction
from headrace.core.schedule import Outcome
from headrace.core.types import Group, Metrics, Task
from headrace.diagnose.failure import RunError
from headrace.errors import InputError
from headrace.llm import metrics
from headrace.llm.accuracy import accuracy_metrics, graded, unscored
from headrace.llm.data.selection import Selection
from headrace.llm.early_stop import failed_rewards
from headrace.llm.sources import Source
from headrace.llm.tasks import Stream, demonstration_group, prompt_excerpt

_TOO_LONG = "the prompt is too long, and llm.skip_long_prompts left it out"
_CONDITIONS = (
    *("prompt_key", "answer_key", "system_prompt", "chat_template_args"),
    *("max_new_tokens", "max_turns", "stop", "env_config"),
)


class HeldOut:
    """The held-out sets, by name. Its methods take groups in the order of `tasks`."""

    def __init__(self, config: Config, sources: Mapping[str, Source]) -> None:
        self._settings, self._named = config.eval, config.set_names
        self._sources = {name: sources[of] for name, of in config.held_out_sources.items()}
        sets = {name: source.held_out[name] for name, source in self._sources.items()}
        self._prompts = {name: one.prompts for name, one in sets.items() if one.prompts}
        self._shown = {name: one.demonstrations for name, one in sets.items() if one.demonstrations}
        self._graded = [name for name in self._prompts if self._sources[name].llm.is_scored]
        self._sampled_rows, self._shown_rows = _rows(self._prompts), _rows(self._shown)
        self._conditions = {
            name: _conditions(config, of, self._temperature(name), sources[of].scoring.reward_names)
            for name, of in config.held_out_sources.items()
        }
        self.notes = [
            f"the {skipped} skipped in {prompts.dataset.source} count as wrong, in eval/unscored"
            for name, prompts in self._prompts.items()
            if (skipped := len(prompts.given) - len(prompts.rows)) and name in self._graded
        ]

    def tasks(self) -> list[Task]:
        """Every evaluation draws the same random numbers, so only the model changes the score."""
        if not self._sources:
            raise InputError("there are no held-out rows to evaluate; set eval.data")
        tasks = []
        for name, row in self._sampled_rows:
            sampling, key = (self._settings.samples, self._temperature(name)), (Stream.EVAL, row)
            payload = self._sources[name].builder.payload(self._prompts[name], row, *sampling, key)
            tasks.append(Task(self._about(name, row), payload))
        for name, row in self._shown_rows:
            group = demonstration_group(self._shown[name], row, self._sources[name].llm)
            tasks.append(
                Task(self._about(name, row), None, result=replace(group, needs_logprobs=True))
            )
        return tasks

    def answers(self, groups: Sequence[Group]) -> list[Answer]:
        """Return a line for every row with a reward, even one that was too long to be given."""
        results: dict[tuple[str, int], Answer] = {}
        for source in dict.fromkeys(self._sources.values()):  # each has its own first reward
            names = [name for name in self._graded if self._sources[name] is source]
            rows = [row for row in self._sampled_rows if row[0] in names]
            grades = graded(self._sampled(groups, names), self._settings.pass_reward)
            results |= zip(rows, grades, strict=True)
        return [
            self._answer(name, row, results.get((name, row)))
            for name in self._graded
            for row in self._prompts[name].given.tolist()
        ]

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        """Return the metrics of all the sets together, and then those of each named set."""
        answers, sampled = self.answers(groups), self._sampled(groups, self._graded)
        has_failed = sampled and all(group.outcome is Outcome.FAILED for group in sampled)
        if has_failed and not any(any(answer["scored"]) for answer in answers):
            raise RunError(failed_rewards(sampled))
        found = self._metrics(groups, answers, self._sources, "eval/")
        for name in self._named:
            own = [answer for answer in answers if answer["set"] == name]
            found |= self._metrics(groups, own, [name], f"eval/{name}/")
        return found

    def _temperature(self, name: str) -> float:
        return self._settings.temperature_for(self._sources[name].llm)

    def _about(self, name: str, row: int) -> dict[str, int | str]:
        return {f"{name} row" if self._named else "held-out row": row}

    def _sampled(self, groups: Sequence[Group], names: Collection[str]) -> list[Group]:
        return [g for (of, _), g in zip(self._sampled_rows, groups, strict=False) if of in names]

    def _metrics(
        self, groups: Sequence[Group], answers: list[Answer], names: Collection[str], prefix: str
    ) -> Metrics:
        sampled, later = self._sampled(groups, names), groups[len(self._sampled_rows) :]
        shown = [g for (of, _), g in zip(self._shown_rows, later, strict=True) if of in names]
        found = Metrics({f"{prefix}rows": len(sampled or shown)})
        found |= accuracy_metrics(answers, prefix) if answers else {}
        if judged := sum(said is not None for g in sampled for said in g.record.get("correct", ())):
            found[f"{prefix}judged"] = judged
        found |= metrics.reward_metrics(sampled, f"{prefix}reward_", f"{prefix}rewards/")
        found |= metrics.length_metrics(sampled, prefix) if sampled else {}
        return found | metrics.held_out_loss([*sampled, *shown], prefix)

    def _answer(self, name: str, index: int, result: Answer | None) -> Answer:
        row = self._prompts[name].dataset[index]
        if result is None:
            result = {"prompt": prompt_excerpt(row[self._sources[name].llm.prompt_key])}
            result |= unscored(self._settings.samples, _TOO_LONG)
        key = hashlib.sha256(ascii((sorted(row.items()), self._conditions[name])).encode())
        return {"set": name, "row": index, **result, "key": key.hexdigest()[:16]}


def _rows(sets: Mapping[str, Selection]) -> list[tuple[str, int]]:
    return [(name, row) for name, selection in sets.items() for row in selection.rows.tolist()]


def _conditions(config: Config, source: str, temperature: float, rewards: list[str]) -> str:
    """Describe the settings that change a row's result under the same weights, without secrets."""
    saved = redaction(config).settings
    own = next(one for one in saved["llm"]["data"] if one["name"] == source) if source else {}
    values = [(saved["llm"] | own).get(name) for name in _CONDITIONS]
    values += [saved["eval"]["env_config"], config.eval.pass_reward, temperature, rewards]
    return json.dumps(values, sort_keys=True, default=str)
