"""Language models, as the loop sees them."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from headrace.config import Config
from headrace.diagnose.failure import Failure
from headrace.llm import verdicts
from headrace.llm.hub import ModelSource, hub_credentials
from headrace.llm.learner import GRPOLearner
from headrace.llm.prompts import Prompts
from headrace.llm.rollout import LLMRollout
from headrace.llm.task import CheckedTask
from headrace.llm.types import Problem, Request
from headrace.loop.protocol import Group, Learner, Metrics, Rollout, Task

# Separate random streams under the one seed.
_SHUFFLE, _TRAIN, _EVAL = range(3)


class LLMWorkload:
    def __init__(self, config: Config, task: CheckedTask) -> None:
        llm = config.llm
        self.groups_per_step = llm.groups_per_step
        self.replace_zero_variance = llm.sample_full_batch
        self.no_gradient_steps = llm.no_gradient_steps
        self.blank_record: dict[str, Any] = {"completions": [], "finish_reasons": []}
        self.environment = hub_credentials()
        self._config = config
        self._reward = task.reward
        # Workers get the reward in its portable form only.
        self._llm = llm.model_copy(update={"reward": ""})

        source = ModelSource(llm.model, llm.revision)
        model_config = source.config()
        tokenizer = source.tokenizer()
        context = getattr(model_config.get_text_config(), "max_position_embeddings", None)
        context = context if context and context > 0 else None
        self._stop_tokens = source.stop_tokens(model_config, tokenizer)
        self._train = Prompts(task.train, tokenizer, context, llm)
        self._held_out = Prompts(task.held_out, tokenizer, context, llm) if task.held_out else None
        self.notes = self._train.notes + (self._held_out.notes if self._held_out else [])
        if self._held_out and not config.eval.every:
            self.notes.append("eval.data is set, but nothing is evaluated until eval.every is too")
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def rollout_factory(self) -> Callable[[], Rollout]:
        return functools.partial(
            LLMRollout,
            self._llm,
            self._config.rollout,
            self._reward,
            self._stop_tokens,
            self._config.deadlines.warn_s,
        )

    def learner_factory(self) -> Callable[[], Learner]:
        return functools.partial(GRPOLearner, self._llm, self._config.learner)

    def task(self, index: int) -> Task:
        epoch, place = divmod(index, len(self._train.tokens))
        if epoch != self._epoch:
            rng = np.random.default_rng([self._config.seed, _SHUFFLE, epoch])
            self._epoch, self._order = epoch, rng.permutation(list(self._train.tokens))
        row, llm = int(self._order[place]), self._llm
        problem = self._problem(self._train, row, llm.group_size, llm.temperature, (_TRAIN, index))
        return Task({"row": row, "epoch": epoch}, problem)

    def eval_tasks(self) -> list[Task]:
        prompts, settings = self._held_out, self._config.eval
        assert prompts is not None
        # Every evaluation draws the same random numbers, so a change in score is the model's.
        return [
            Task(
                {"held-out row": row},
                self._problem(prompts, row, settings.samples, settings.temperature, (_EVAL, row)),
            )
            for row in prompts.tokens
        ]

    def summarise(self, groups: Sequence[Group], seconds: float) -> Metrics:
        tokens = sum(len(each.tokens) for group in groups for each in group.payload.completions)
        return {**_lengths(groups, "completion/"), "speed/tokens_per_s": tokens / seconds}

    def summarise_eval(self, groups: Sequence[Group]) -> Metrics:
        return _lengths(groups, "eval/")

    def explain_no_gradient(self, groups: Sequence[Group]) -> Failure:
        return verdicts.no_gradient(groups, self._llm)

    def explain_failures(self, groups: Sequence[Group]) -> Failure:
        return verdicts.failed_rewards(groups)

    def _problem(
        self, prompts: Prompts, row: int, samples: int, temperature: float, stream: tuple[int, int]
    ) -> Problem:
        seed = (self._config.seed, *stream)
        prompt = prompts.tokens[row].tolist()
        request = Request(prompt, samples, self._llm.max_new_tokens, temperature, seed)
        return Problem(request, prompts.dataset.rows[row], prompts.messages(row))


def _lengths(groups: Sequence[Group], prefix: str) -> Metrics:
    completions = [each for group in groups for each in group.payload.completions]
    lengths = [len(completion.tokens) for completion in completions]
    truncated = [completion.finish_reason == "length" for completion in completions]
    return {
        f"{prefix}length_mean": statistics.fmean(lengths),
        f"{prefix}length_max": max(lengths),
        f"{prefix}truncation_rate": statistics.fmean(truncated),
    }
