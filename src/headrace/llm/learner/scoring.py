"""Computing logprobs of given tokens, with no gradient: a teacher's, or for a held-out loss."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import torch

from headrace.config.llm import LLMConfig
from headrace.core.types import Group
from headrace.llm.learner import batches
from headrace.llm.learner.batches import TrainSample
from headrace.llm.learner.policy import PolicyModel, TokenBudget
from headrace.llm.teacher import Teacher
from headrace.llm.types import SCORED_LOGPROBS, Turn
from headrace.runtime.devices import pick_device
from headrace.runtime.distributed import SINGLE, ProcessGroup
from headrace.runtime.hooks import ThreadCountHook


class ModelScorer:
    """A `TokenScorer` on one model. With several ranks, all must make the same calls."""

    def __init__(self, policy: PolicyModel, budget: TokenBudget, ranks: ProcessGroup) -> None:
        self.policy, self._budget, self._ranks = policy, budget, ranks
        self._vocabulary = policy.model.config.get_text_config().vocab_size

    def score(self, groups: Sequence[Group]) -> list[Group]:
        turns = [[turn for episode in group.payload for turn in episode.turns] for group in groups]
        samples = [[TrainSample(self._in_vocabulary(turn)) for turn in own] for own in turns]
        places = {sample: place for place, sample in enumerate(chain(*samples))}
        share = batches.rank_share(samples, self._ranks)

        @torch.no_grad()
        def compute() -> dict[int, list[float]]:
            policy, tokens = self.policy, self._budget.tokens
            collate = functools.partial(
                batches.collate, version=0, array_names=(), device=policy.device
            )
            runs = batches.micro_batches(share, policy.packing(tokens), collate)
            return {
                places[sample]: logprobs.tolist()
                for batch, outputs in policy.forward(
                    batches.pad_runs(runs, self._ranks, collate), tokens
                )
                for sample, logprobs in batch.by_sample(outputs.logprobs.cpu()).items()
                if sample in places  # or it is a filler
            }

        found = dict(
            chain(*(own.items() for own in self._ranks.gather(self._budget.retrying(compute))))
        )
        for place, turn in enumerate(chain(*turns)):
            turn.arrays[SCORED_LOGPROBS] = found[place]
        return [replace(group, needs_logprobs=False) for group in groups]

    def _in_vocabulary(self, turn: Turn) -> Turn:
        """A student may pad its embedding further than its teacher, and sample an unused id."""
        last, completion = self._vocabulary - 1, turn.completion
        if max(chain(turn.context, completion.tokens)) <= last:
            return turn
        context, tokens = ([min(t, last) for t in ids] for ids in (turn.context, completion.tokens))
        return Turn(context, replace(completion, tokens=tokens))


def load_teacher(
    llm: LLMConfig, teacher: Teacher, device: torch.device, ranks: ProcessGroup
) -> ModelScorer:
    """The teacher has the student's temperature, and no top-k or top-p."""
    source = {"model": teacher.source.name, "revision": teacher.source.revision}
    plain = {"lora_rank": 0, "top_p": 1.0, "top_k": 0, "gradient_checkpointing": False}
    llm = llm.model_copy(update=source | plain)
    policy = PolicyModel(llm, device, ranks, teacher.adapter_in, frozen=True)
    return ModelScorer(policy, TokenBudget(llm, policy, ranks), ranks)


class TeacherWorker:
    """A worker that holds the teacher alone."""

    max_threads: int | None = None

    def __init__(self, llm: LLMConfig, teacher: Teacher, gpus: float) -> None:
        self.notes: list[str] = []
        self._scorer = load_teacher(llm, teacher, pick_device(gpus, "teacher"), SINGLE)
        self._threads = ThreadCountHook(self._scorer.policy.model)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        return self._scorer.score(groups)

    def set_threads(self, count: int) -> None:
        self._threads.count = count

    def close(self) -> None:
        """The model goes with the process."""
