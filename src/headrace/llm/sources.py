"""A job's sources and held-out sets, once the model's tokenizer has measured their rows."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.data.agent_rows import AgentRows
from headrace.llm.data.chat import Chat
from headrace.llm.data.dataset import Dataset
from headrace.llm.data.demonstration import TurnBuilder
from headrace.llm.data.demonstrations import Demonstrations
from headrace.llm.data.prompts import Prompts
from headrace.llm.data.selection import Selection
from headrace.llm.model.loading import ModelInfo
from headrace.llm.preflight import ScoringSpec, ValidatedInputs
from headrace.llm.tasks import TaskBuilder


@dataclass(frozen=True)
class HeldOutRows:
    """One held-out set. SFT may have both prompts to complete and demonstrations to measure."""

    prompts: Selection | None
    demonstrations: Demonstrations | None


class Source:
    """One source of `llm.data`, with the held-out sets that share its settings."""

    def __init__(
        self,
        config: Config,
        name: str,
        inputs: ValidatedInputs,
        model: ModelInfo,
        *,
        legacy_calls: bool,
    ) -> None:
        self.llm: LLMConfig = config.llm_sources[name]
        self.scoring: ScoringSpec = inputs.scoring[name]
        llm, self._model = self.llm, model
        self.chat = Chat(model.tokenizer, llm, self.scoring.tools, legacy_calls=legacy_calls)
        self._context = context = model.context
        if llm.has_turns:
            self._context = context = min(context or llm.max_episode_tokens, llm.max_episode_tokens)
        self._is_sft = llm.algorithm == "sft"
        self._measured: list[Selection] = []
        self.train: Selection | None = None
        """None for the settings of a held-out set alone, and under `headrace eval`."""
        self.held_out: dict[str, HeldOutRows] = {}
        sets = [held for held, source in config.held_out_sources.items() if source == name]
        if name in inputs.split:
            is_held_out, whole = inputs.split[name], self._measure(inputs.train[name])
            prompts, shown = whole.prompts, whole.demonstrations
            self.held_out[sets[0]] = HeldOutRows(
                prompts and prompts.only(is_held_out), shown and shown.only(is_held_out)
            )
            self.train = rows.only(~is_held_out) if (rows := shown or prompts) else None
        else:
            if dataset := inputs.train.get(name):
                self.train = (
                    self._demonstrations(dataset) if self._is_sft else self._prompts(dataset)
                )
            self.held_out = {held: self._measure(inputs.held_out[held]) for held in sets}
        lengths = [each.longest for each in self._measured if isinstance(each, Prompts)]
        longest = max(lengths, default=0) + llm.max_new_tokens
        self.max_tokens = context if context and llm.has_turns else longest
        """The most tokens in a sampled episode, with its prompt."""
        self.builder = TaskBuilder(llm, self.chat, config.seed, self.max_tokens, name)

    @property
    def longest_demonstration(self) -> int:
        return max((r.longest for r in self._measured if isinstance(r, Demonstrations)), default=0)

    @property
    def notes(self) -> Iterator[str]:
        yield from (note for rows in self._measured for note in rows.notes)
        if self.chat.added_text and not self.llm.has_agent:  # an agent's first request shows it
            yield f"this system text tells the model of its tools:\n{self.chat.added_text}"
        if self.llm.has_turns and (note := self.chat.history_note()):
            yield note

    def _measure(self, dataset: Dataset) -> HeldOutRows:
        if not self._is_sft:
            return HeldOutRows(self._prompts(dataset), None)
        prompts = self._prompts(dataset) if self.llm.is_scored else None
        shown = self._demonstrations(dataset)
        return HeldOutRows(prompts, shown if len(shown.rows) else None)

    def _prompts(self, dataset: Dataset) -> Selection:
        llm = self.llm
        rows = (
            Prompts(dataset, self.chat, self._context, llm)
            if llm.needs_prompt
            else AgentRows(dataset)
        )
        self._measured.append(rows)
        return rows

    def _demonstrations(self, dataset: Dataset) -> Demonstrations:
        model = self._model
        if (end := model.tokenizer.eos_token_id) is None:
            if not model.stop_tokens:
                raise InputError(f"llm.model: {self.llm.model} has no token that ends a reply")
            end = min(model.stop_tokens)
        # The tools that an agent offered in its check are not those of the demonstrations.
        chat = Chat(model.tokenizer, self.llm) if self.llm.has_agent else self.chat
        builder = TurnBuilder(model.stop_tokens | chat.stop_tokens, end)
        self._measured.append(
            rows := Demonstrations(dataset, chat, builder, model.context, self.llm)
        )
        return rows
