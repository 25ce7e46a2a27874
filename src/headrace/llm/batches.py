"""From scored groups to the learner's micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from headrace.llm.packing import Tree, pack, split_by_budget
from headrace.llm.types import Completion, Scored


@dataclass(frozen=True)
class Episode:
    prompt: list[int]
    completion: Completion
    advantage: float

    @property
    def inputs(self) -> list[int]:
        return self.prompt + self.completion.tokens[:-1]


@dataclass(frozen=True)
class MicroBatch:
    """Each tensor has an entry for every trained token."""

    tree: Tree
    nodes: Tensor
    """The node that predicts it."""
    tokens: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    ages: Tensor
    """Versions since the oldest token of its completion, whose keys it attended to, was sampled."""


def trained_episodes(group: Scored) -> list[Episode]:
    pairs = zip(group.completions, group.advantages, strict=True)
    return [Episode(group.prompt, each, advantage) for each, advantage in pairs if advantage]


def loss_tokens(groups: Sequence[Scored]) -> int:
    """The loss's one denominator. Tokens with no advantage count, though they are not computed."""
    return sum(
        len(completion.tokens)
        for group in groups
        for completion, advantage in zip(group.completions, group.advantages, strict=True)
        if advantage is not None
    )


def micro_batches(
    groups: Sequence[Sequence[Episode]], budget: int | None, version: int, device: torch.device
) -> list[MicroBatch]:
    """With no budget, each episode is a micro-batch of its own."""
    episodes = list(chain(*groups))
    if budget is None:
        packs = [[index] for index in range(len(episodes))]
    else:
        packs = split_by_budget([[each.inputs for each in group] for group in groups], budget)
    return [_assemble([episodes[index] for index in each], version, device) for each in packs]


def _assemble(episodes: list[Episode], version: int, device: torch.device) -> MicroBatch:
    tree = pack([episode.inputs for episode in episodes])
    completions = [episode.completion for episode in episodes]
    lengths = [len(completion.tokens) for completion in completions]

    def tensor(values: object, dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    nodes = [path[-length:] for path, length in zip(tree.paths, lengths, strict=True)]
    return MicroBatch(
        tree,
        tensor(np.concatenate(nodes), torch.int64),
        tensor([token for each in completions for token in each.tokens], torch.int64),
        tensor([value for each in completions for value in each.logprobs], torch.float32),
        tensor(np.repeat([episode.advantage for episode in episodes], lengths), torch.float32),
        tensor(
            np.repeat([version - each.versions[0] for each in completions], lengths), torch.int64
        ),
    )
