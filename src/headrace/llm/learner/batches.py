"""Turning scored groups into the learner's minibatches and packed micro-batches."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np
import torch
from torch import Tensor

from headrace.llm.algorithms import Algorithm
from headrace.llm.model.packing import Ints, PrefixTree, common_prefix, pack, split_by_budget
from headrace.llm.types import Completion, Trajectory, Turn
from headrace.runtime.distributed import ProcessGroup

# A prefix gets its own forward pass only if that saves more tokens than this, the cost of a pass.
_PASS_OVERHEAD_TOKENS = 256
_SHORTEST_COMMON_PREFIX = 128  # of several groups; a micro-batch hardly notices a shorter one
# Smaller micro-batches repeat what their sequences share. Saving memory is worth this much of that.
_MOST_REPEATED = 0.2


@dataclass(frozen=True, eq=False)
class TrainSample:
    """A turn that the learner computes."""

    turn: Turn
    advantage: float = 0.0
    loss_weight: float = 1.0
    """The weight of each of its tokens in the minibatch's loss. It is 0 for a filler."""

    @property
    def inputs(self) -> list[int]:
        return self.turn.context + self.turn.completion.tokens[:-1]


Minibatch = list[list[TrainSample]]
"""The samples of one optimizer update, by group."""


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward pass. Every tensor has the shape `[sampled tokens]`."""

    samples: list[TrainSample]
    tree: PrefixTree
    follows_prefix: bool
    """Whether the tree leaves out the prefix of its `PrefixRun`."""
    nodes: Ints
    """The node of the tree that predicts each token."""
    tokens: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    loss_weights: Tensor
    sequences: Tensor
    staleness: Tensor
    """The age in versions of the completion's first token, which all its later tokens attend to."""
    arrays: dict[str, Tensor]

    def by_sample(self, values: Tensor) -> dict[TrainSample, Tensor]:
        lengths = [len(sample.turn.completion.tokens) for sample in self.samples]
        return dict(zip(self.samples, values.detach().split(lengths), strict=True))


@dataclass(frozen=True)
class PrefixRun:
    """Consecutive micro-batches, and the prefix, if any, that is computed once for all of them."""

    prefix: list[int]
    batches: list[MicroBatch]

    @property
    def size(self) -> int:
        """The number of tokens that it computes."""
        return len(self.prefix) + sum(len(batch.tree) for batch in self.batches)


Collate = Callable[[list[TrainSample], int], MicroBatch]
"""`collate`, with its keyword arguments bound."""


def is_trained(trajectory: Trajectory, algorithm: Algorithm) -> bool:
    return trajectory.advantage is not None and algorithm.needs_gradient(trajectory)


def train_samples(
    groups: Sequence[list[Trajectory]], algorithm: Algorithm, max_new_tokens: int
) -> Minibatch:
    """List the turns to train on. A trajectory with no gradient counts in the denominator only."""
    lengths = [t.length for t in chain(*groups) if t.advantage is not None]
    total_tokens = sum(lengths)

    def weight(trajectory: Trajectory) -> float:
        if algorithm.loss_average == "token":
            return 1 / total_tokens
        length = trajectory.length if algorithm.loss_average == "sequence" else max_new_tokens
        return 1 / len(lengths) / length

    return [
        [
            TrainSample(turn, trajectory.advantage or 0.0, weight(trajectory))
            for trajectory in group
            if is_trained(trajectory, algorithm)
            for turn in trajectory.turns
        ]
        for group in groups
    ]


def rank_share(groups: Minibatch, ranks: ProcessGroup) -> Minibatch:
    """Return this rank's samples. Shares are balanced by tokens, and split few groups."""
    if ranks.world_size == 1 or not any(groups):
        return groups
    costs = np.array(
        [
            len(sample.turn.completion.tokens) + len(sample.turn.context) / len(group)
            for group in groups
            for sample in group
        ]
    )
    owners = iter((costs.cumsum() - costs / 2) * ranks.world_size // costs.sum())
    return [[sample for sample in group if next(owners) == ranks.rank] for group in groups]


def micro_batches(groups: Minibatch, budget: int | None, collate: Collate) -> list[PrefixRun]:
    """Pack samples into micro-batches of `budget` tokens, or one sample each if that is None.

    The last run has no prefix.
    """
    if budget is None:
        return [PrefixRun([], [collate([sample], 0) for sample in chain(*groups)])]

    def packed(groups: Minibatch, prefix: int, room: int) -> list[MicroBatch]:
        samples = list(chain(*groups))
        packs = split_by_budget([[s.inputs[prefix:] for s in group] for group in groups], room)
        return [collate([samples[index] for index in indices], prefix) for indices in packs]

    runs, rest, groups = [], [], list(filter(None, groups))
    for prefix, together in _sharing_a_prefix(groups, budget):
        # Only a group that exceeds the budget by itself may need more than the prefix leaves.
        fits = all(_packs(group, 0, budget) == 1 for group in together) and prefix < budget
        room = budget - prefix if fits else room_beside(prefix, budget)
        runs.append(PrefixRun(together[0][0].turn.context[:prefix], packed(together, prefix, room)))
        groups = [group for group in groups if not any(group is other for other in together)]
    for group in groups:
        if prefix := _prefix_worth_sharing(group, budget):
            batches = packed([group], prefix, room_beside(prefix, budget))
            runs.append(PrefixRun(group[0].turn.context[:prefix], batches))
        else:
            rest.append(group)
    return [*runs, PrefixRun([], packed(rest, 0, budget))]


def smaller_if_cheap(
    groups: Minibatch, runs: list[PrefixRun], budget: int, collate: Collate
) -> list[PrefixRun]:
    """Pack `runs` again with a lower budget, unless that would compute many more tokens."""
    smaller = micro_batches(groups, budget, collate)
    most = (1 + _MOST_REPEATED) * sum(run.size for run in runs)
    return smaller if sum(run.size for run in smaller) <= most else runs


def room_beside(prefix: int, budget: int) -> int:
    """Return the token budget of a micro-batch while a prefix's activations are also held."""
    return max(budget - prefix, budget // 2, 1)


def pad_runs(runs: list[PrefixRun], ranks: ProcessGroup, collate: Collate) -> list[PrefixRun]:
    """Add fillers, because sharded ranks must all make the same passes in the same order."""
    *shared, unshared = runs
    spare = list(unshared.batches)  # where possible, real work takes the place of a filler
    filler = TrainSample(Turn([0], Completion([0], [0.0], [0])), loss_weight=0)

    def padded(batches: list[MicroBatch], count: int) -> list[MicroBatch]:
        missing = range(count - len(batches))
        return batches + [spare.pop() if spare else collate([filler], 0) for _ in missing]

    aligned = []
    counts_by_rank = ranks.gather([len(run.batches) for run in shared])
    for index, counts in enumerate(zip_longest(*counts_by_rank, fillvalue=0)):
        run = shared[index] if index < len(shared) else PrefixRun([0], [])
        aligned.append(PrefixRun(run.prefix, padded(run.batches, max(counts))))
    left, spare = spare, []
    return [*aligned, PrefixRun([], padded(left, max(ranks.gather(len(left)))))]


def collate(
    samples: list[TrainSample],
    prefix: int,
    *,
    version: int,
    array_names: Collection[str],
    device: torch.device,
) -> MicroBatch:
    """Pack samples, less their first `prefix` tokens, into one micro-batch."""
    tree = pack([sample.inputs[prefix:] for sample in samples])
    completions = [sample.turn.completion for sample in samples]
    lengths = [len(completion.tokens) for completion in completions]

    def joined(parts: list[Sequence[float]], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(list(chain(*parts)), dtype=dtype, device=device)

    def repeated(values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(np.repeat(values, lengths), dtype=dtype, device=device)

    return MicroBatch(
        samples=samples,
        tree=tree,
        follows_prefix=prefix > 0,
        nodes=np.concatenate([path[-n:] for path, n in zip(tree.paths, lengths, strict=True)]),
        tokens=joined([completion.tokens for completion in completions], torch.int64),
        sampler_logprobs=joined([completion.logprobs for completion in completions]),
        advantages=repeated([sample.advantage for sample in samples]),
        loss_weights=repeated([sample.loss_weight for sample in samples]),
        sequences=repeated(range(len(samples)), torch.int64),
        staleness=repeated([version - c.versions[0] for c in completions], torch.int64),
        arrays={name: joined([_array(s.turn, name) for s in samples]) for name in array_names},
    )


def _array(turn: Turn, name: str) -> Sequence[float]:
    length = len(turn.completion.tokens)
    if len(values := turn.arrays.get(name, [0.0] * length)) != length:
        raise ValueError(f"the array {name!r} has {len(values)} values for {length} tokens")
    return values


def _prefix_worth_sharing(group: list[TrainSample], budget: int) -> int:
    """Return the length of the prefix to compute in its own pass, or 0 for none."""
    prefix = len(_prompt(group))
    saved = prefix * (_packs(group, 0, budget) - 1)
    return prefix if saved > min(_PASS_OVERHEAD_TOKENS, budget // 8) else 0


def _sharing_a_prefix(groups: Minibatch, budget: int) -> Iterator[tuple[int, Minibatch]]:
    """Find the groups whose common prefix, such as a long system prompt, deserves its own pass.

    Yields its length, and those groups. Each of their micro-batches then repeats the rest of its
    group's prompt, so a group joins only if that still saves tokens.
    """
    prompts = [_prompt(group) for group in groups]
    order = sorted(range(len(groups)), key=prompts.__getitem__)

    @functools.cache
    def repeats(index: int) -> int:
        length = len(prompts[index])
        return _packs(groups[index], length, room_beside(length, budget))

    def saving(members: list[int]) -> tuple[int, int]:
        prefix = common_prefix([prompts[members[0]], prompts[members[-1]]])
        if prefix < _SHORTEST_COMMON_PREFIX:
            return -1, 0
        repeated = sum((repeats(at) - 1) * (len(prompts[at]) - prefix) for at in members)
        return (len(members) - 1) * prefix - repeated, prefix

    while order:
        count, best = 1, (0, 0)
        while count < len(order) and (found := saving(order[: count + 1])) > best:
            count, best = count + 1, found
        together, order = [groups[index] for index in sorted(order[:count])], order[count:]
        # One micro-batch shares the prefix without any help.
        if best[0] > _PASS_OVERHEAD_TOKENS and _packs(list(chain(*together)), 0, budget) > 1:
            yield best[1], together


def _prompt(group: list[TrainSample]) -> list[int]:
    """The context's last token predicts the completion's first, so it is left out."""
    contexts = [sample.turn.context[:-1] for sample in group]
    return contexts[0][: common_prefix(contexts)]


def _packs(group: list[TrainSample], prefix: int, budget: int) -> int:
    return len(split_by_budget([[sample.inputs[prefix:] for sample in group]], budget))
